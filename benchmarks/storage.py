"""What an epoch fetches over S3 and hf://, as a multiple of the shards' size.

    python -m benchmarks.storage

The servers are the tests': moto and a mock of the Hub, both on loopback. A first start includes
reading the corpus; tars with no index have to be looked through for that.
"""

import os
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import lengthwise as lw
from tests.data.audio.clouds import hub, s3
from tests.data.audio.synthetic import write_corpus

UTTERANCES = 400


def write_layouts(folder: Path) -> Path:
    manifest, _ = write_corpus(folder / "in", UTTERANCES, rate=16000, seconds=(2, 8))
    served = folder / "served"
    lw.data.pack(lw.Corpus.read(manifest), served / "packed", shard_seconds=250)
    shutil.copytree(served / "packed", served / "tars", ignore=shutil.ignore_patterns("index*"))
    return served


def start(server: Any, layout: str) -> tuple[int, int, int]:
    """The bytes fetched to set up and in an epoch, and that epoch's downloads."""
    split = {"path": f"{server.root}/{layout}", "storage_options": server.options}
    server.served.clear()
    loader = lw.SpeechDataModule(split, tokenizer="none", num_workers=1).train_dataloader()
    setting_up = sum(size for _, size in server.served)
    server.served.clear()
    if sum(map(len, loader)) != UTTERANCES:
        raise RuntimeError(f"An epoch of {layout} was not whole.")
    return setting_up, sum(size for _, size in server.served), len(server.served)


def main() -> None:
    warnings.simplefilter("ignore")
    titles = ("MB", "an epoch", "downloads", "first start", "second start")
    print(f"{'':12}" + "".join(f"{title:>14}" for title in titles))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LENGTHWISE_CACHE"] = f"{folder}/cache"
        served = write_layouts(Path(folder))
        for name, serve in (("s3", s3), ("hf", hub)):
            with serve(served) as server:
                for layout in ("packed", "tars"):
                    size = sum(path.stat().st_size for path in (served / layout).iterdir())
                    (first, epoch, count), second = start(server, layout), start(server, layout)[0]
                    print(
                        f"{name} {layout:9}{size / 1e6:>14.0f}{epoch / size:>14.2f}{count:>14}"
                        f"{first / size:>14.2f}{second / size:>14.2f}",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
