"""S3, by moto, and enough of the Hugging Face Hub. Both are on loopback and count what they do."""

import contextlib
import hashlib
import json
import logging
import threading
from types import SimpleNamespace
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

from tests.data.audio.server import Handler, serving

REPOSITORY = "datasets/someone/speech"


class _HubHandler(Handler):
    def do_GET(self):
        url = urlsplit(self.path)
        path = unquote(url.path)
        if self.headers.get("Authorization") != "Bearer hf_dummy":
            self._respond(401, b"", {})
        elif path.startswith(f"/{REPOSITORY}/resolve/main/"):
            self.path = path.partition("/resolve/main")[2]
            super().do_GET()
        elif path.startswith(f"/api/{REPOSITORY}/tree/main"):
            is_deep = parse_qs(url.query).get("recursive", [""])[0].lower() == "true"
            self._list(self.server.folder / path.partition("/tree/main")[2].strip("/"), is_deep)
        else:
            self._respond(200, json.dumps({"id": "someone/speech"}).encode(), {})

    def _list(self, folder, is_deep):
        self.server.listings += 1
        if not folder.is_dir():
            return self._respond(404, b"", {"X-Error-Code": "EntryNotFound"})
        entries = [
            {
                "type": "file" if path.is_file() else "directory",
                "path": path.relative_to(self.server.folder).as_posix(),
                "size": path.stat().st_size,
                "oid": hashlib.sha1(path.read_bytes() if path.is_file() else b"").hexdigest(),
            }
            for path in sorted(folder.glob("**/*" if is_deep else "*"))
        ]
        return self._respond(200, json.dumps(entries).encode(), {})


@contextlib.contextmanager
def hub(folder):
    """Serves a folder as a private repository. `served` has each download's name and size."""
    from huggingface_hub import constants, hf_hub_url

    with (
        serving(folder, handler=_HubHandler) as server,
        # Every default of the client, so that a request that misses `options` stays here too.
        mock.patch.multiple(
            constants,
            ENDPOINT=server.url,
            HUGGINGFACE_CO_URL_TEMPLATE=server.url + "/{repo_id}/resolve/{revision}/{filename}",
            HF_HUB_DISABLE_TELEMETRY=True,
        ),
    ):
        assert hf_hub_url("a/b", "c", endpoint=server.url).startswith(server.url)
        server.listings, server.root = 0, f"hf://{REPOSITORY}"
        server.options = {"endpoint": server.url, "token": "hf_dummy"}
        yield server


@contextlib.contextmanager
def s3(folder):
    """Serves a copy of a folder as a bucket. `served` is as above, and `count` counts requests."""
    import s3fs
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    app, store = create_backend_app("s3"), SimpleNamespace(served=[], count=0)

    def counted(environ, start_response):
        body = b"".join(app(environ, start_response))
        store.count += 1
        if environ["REQUEST_METHOD"] == "GET" and not environ["QUERY_STRING"]:
            store.served.append((environ["PATH_INFO"].rpartition("/")[2], len(body)))
        return [body]

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, counted, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    store.root = f"s3://bucket{server.server_port}"
    endpoint = f"http://127.0.0.1:{server.server_port}"
    store.options = {"key": "dummy", "secret": "dummy-secret", "endpoint_url": endpoint}
    with mock.patch.dict("os.environ", AWS_EC2_METADATA_DISABLED="true"):
        store.system = s3fs.S3FileSystem(**store.options)
        store.system.mkdir(store.root)
        files = (path for path in folder.rglob("*") if path.is_file())
        store.system.pipe({f"{store.root}/{p.relative_to(folder)}": p.read_bytes() for p in files})
        try:
            yield store
        finally:
            server.shutdown()
            server.server_close()
