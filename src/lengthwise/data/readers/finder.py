"""Finding the audio that a table or an annotation calls by name, with no folder or ending."""

import contextlib
import os
import posixpath
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from lengthwise.data.io.files import absolute
from lengthwise.data.io.remote import is_url
from lengthwise.data.readers.manifest import Manifest
from lengthwise.data.readers.names import AUDIO_FOLDER, AUDIO_SUFFIX, names_audio
from lengthwise.data.readers.patterns import compile_pattern
from lengthwise.data.readers.report import shown
from lengthwise.errors import CorpusError

_ENDINGS = re.compile(rf"(?:{AUDIO_SUFFIX})+$", re.IGNORECASE)
_ROOT = re.compile(r"^[./]*/")
_LEVELS_UP = 2
_MOST_CANDIDATES = 64


def without_ending(name: str) -> str:
    """A name or path with its audio endings taken off, and its accents in one spelling."""
    if names_audio(name):
        name = name[:-32] + _ENDINGS.sub("", name[-32:])
    return name if name.isascii() else unicodedata.normalize("NFC", name)


class AudioFiles:
    """Sorted paths of audio, looked up by how they end."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = sorted(paths)
        self._by_depth: dict[int, dict[str, list[str]]] = {}

    @cached_property
    def folder_names(self) -> set[str]:
        return {posixpath.basename(path.rpartition("/")[0]) for path in self.paths}

    def has_any_under(self, folder: str) -> bool:
        at = bisect_left(self.paths, f"{folder}/")
        return at < len(self.paths) and self.paths[at].startswith(f"{folder}/")

    def called(self, name: str, folder: str, *, loosely: bool = False) -> list[str]:
        """The files under `folder` whose path ends in `name`, whatever their own ending is."""
        key = without_ending(_ROOT.sub("", name.replace("\\", "/")))
        found = self._index(key.count("/") + 1).get(key, [])
        if loosely and not found:
            found = self._index(0).get(key, [])
        prefix = folder and f"{folder}/"
        at = bisect_left(found, prefix)
        return [path for path in found[at : at + _MOST_CANDIDATES] if path.startswith(prefix)]

    def _index(self, depth: int) -> dict[str, list[str]]:
        """By the last `depth` parts of the path. At 0, by the name up to its first dot."""
        if depth not in self._by_depth:
            index = self._by_depth[depth] = {}
            for path in self.paths:
                parts = without_ending(path).rsplit("/", max(depth, 1))[1:]
                key = "/".join(parts) if depth else parts[0].partition(".")[0]
                index.setdefault(key, []).append(path)
        return self._by_depth[depth]


class Finder:
    """Finds a manifest's audio: under the user's `root`, or in the nearest folder that has any.

    `loosely`, the name M1 also finds M1.Mix-Headset.wav.
    """

    def __init__(self, manifest: Manifest, *, loosely: bool = False) -> None:
        self._loosely, self._pattern = loosely, manifest.options.pattern
        self._root, self._stem = manifest.root, manifest.name.partition(".")[0]
        # Rows that a program gives have no folder to search.
        is_file = os.path.isabs(manifest.path) or is_url(manifest.path)
        self._files = _audio_near(manifest) if is_file else AudioFiles(())
        self._folder = manifest.folder if is_file and not manifest.report.options.root else ""
        while self._folder and not self._files.has_any_under(self._folder):
            self._folder = self._folder.rpartition("/")[0]

    def namesake(self, folder: str, stem: str) -> str:
        """What an annotation's audio is called: grids/ann/1 goes with wav/ann/1, not wav/bo/1."""
        name = posixpath.basename(folder)
        is_mirror = name in self._files.folder_names and not self._files.has_any_under(folder)
        return f"{name}/{stem}" if is_mirror else stem

    def candidates(self, name: str) -> list[str]:
        found = self._files.called(name, self._folder, loosely=self._loosely) if name else []
        if 1 < len(found) < _MOST_CANDIDATES:
            if self._pattern:
                found = list(filter(compile_pattern(self._pattern).search, found)) or found
            # dev.tsv means audio/dev/1.wav, and not audio/test/1.wav.
            found = [p for p in found if f"/{self._stem}/" in p[len(self._folder) :]] or found
            found = [path for path in found if path.endswith(name)] or found
            if len(set(map(without_ending, found))) == 1:
                return [min(found, key=lambda p: (not p.lower().endswith((".wav", ".flac")), p))]
        return found

    def find(self, name: str) -> str:
        """The one file that is meant. Raises LookupError, with the remedy, if there is none."""
        found = self.candidates(name)
        if len(found) == 1:
            return found[0]
        if found:
            raise LookupError(
                f"{shown(name)} may be {found[0]} or {found[1]}. Say which with the option `root` "
                "or `pattern`."
            )
        raise LookupError(
            f"no audio file is called {shown(name)} in or near {self._root}. Correct the name, or "
            "set `root` to the folder that holds the audio."
        )


def _audio_near(manifest: Manifest) -> AudioFiles:
    """The audio under the root or, if that is only the manifest's folder, in those beside it."""

    def listed(search: Callable[[Manifest, str], Iterable[str]], folder: str) -> AudioFiles:
        # Annotations in a thousand folders may share one tree of audio.
        key = search, folder, bool(manifest.options.root)
        if key not in manifest.files.memo:
            manifest.files.memo[key] = AudioFiles(search(manifest, folder))
        return manifest.files.memo[key]

    found, folder = listed(_audio_under, manifest.root), manifest.root
    for _ in range(0 if manifest.options.root or is_url(folder) else _LEVELS_UP):
        folder = posixpath.dirname(folder)
        found = found if found.paths else listed(_audio_beside, folder)
    return found


def _audio_under(manifest: Manifest, folder: str) -> list[str]:
    # A manifest that happens to lie there must not set off a walk of the whole disk.
    if folder in ("/", absolute("~")) and not manifest.options.root:
        return list(_audio_beside(manifest, folder))
    try:
        return list(filter(names_audio, manifest.files.walk(folder)))
    except CorpusError:
        return []


def _audio_beside(manifest: Manifest, folder: str) -> Iterator[str]:
    """Only folders that are named for audio are entered: the others may be other corpora."""
    manifest.files.exists(folder)
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if names_audio(name) and not name.startswith("."):
                yield posixpath.join(folder, name)
            elif AUDIO_FOLDER.match(name):
                yield from _audio_under(manifest, posixpath.join(folder, name))
