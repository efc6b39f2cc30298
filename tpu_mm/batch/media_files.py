"""A row for each file of media in a folder, or that a pattern matches."""

import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from precompile.storage.folder import GCS
from precompile.storage.locations import open_folder
from tpu_mm.batch.places import absolute, naming
from tpu_mm.batch.rows import Row, request_row

ENDINGS = {
    "image": "jpg jpeg jfif png webp gif bmp tif tiff avif heic heif",
    "video": "mp4 m4v mov webm mkv avi mpg mpeg wmv 3gp",
    "audio": "wav flac mp3 ogg oga opus m4a aac aif aiff wma",
}
MODALITY = {f".{ending}": modality for modality, endings in ENDINGS.items() for ending in endings.split()}
KEYED_MAX_TOKENS = 512  # what the keys in stored results hold where --max-tokens is not set


@dataclass
class MediaFiles:
    base: str
    pattern: Sequence[str]  # for each level below it
    prompt: str
    sampling: Mapping[str, Any]
    skipped: int = 0  # files whose names are not those of media, in the latest reading
    last_skipped: str = ""

    @classmethod
    def at(cls, location: str, prompt: str, sampling: Mapping[str, Any]) -> "MediaFiles":
        names = (location := absolute(location).rstrip("/")).split("/")
        wild = [n for n, name in enumerate(names) if re.search(r"[*?]|\[.+\]", name) and not _exists(names[: n + 1])]
        if wild:
            return cls("/".join(names[: wild[0]]) or "/", names[wild[0] :], prompt, sampling)
        if _modality(location) and not os.path.isdir(location):
            return cls(posixpath.dirname(location), [names[-1].replace("[", "[[]")], prompt, sampling)
        return cls(location, ["**"], prompt, sampling)

    @property
    def max_tokens(self) -> int | None:
        return self.sampling.get("max_tokens")

    def rows(self) -> Iterator[Row]:
        self.skipped = 0
        with naming("list", self.base):
            for name in self._names():
                if not self._takes(name):
                    continue
                if kind := _modality(name):
                    yield self._row(name, kind)
                else:
                    self.skipped, self.last_skipped = self.skipped + 1, name

    def key_of_file(self, name: str) -> str | None:
        kind = _modality(name)
        return self._row(name, kind).key if kind and self._takes(name) else None

    def _takes(self, name: str) -> bool:
        levels = name.split("/")
        return not any(level.startswith(".") for level in levels) and _matches(levels, self.pattern)

    def _row(self, name: str, kind: str) -> Row:
        media = {"type": f"{kind}_url", f"{kind}_url": {"url": f"./{name}"}}
        messages = [{"role": "user", "content": [media, {"type": "text", "text": self.prompt}]}]
        body = {"messages": messages, **self.sampling}
        return request_row(None, name, True, {"max_tokens": KEYED_MAX_TOKENS} | body, 0)._replace(body=body)

    def _names(self) -> Iterator[str]:
        if self.base.startswith(GCS):
            return open_folder(self.base).walk()  # type: ignore[attr-defined]
        return _walk(self.base, "", -1 if "**" in self.pattern else len(self.pattern) - 1)


def _exists(names: Sequence[str]) -> bool:
    if not (location := "/".join(names)).startswith(GCS):
        return os.path.exists(location)
    bucket: Any = open_folder("/".join(names[:-1]))
    inside: Any = open_folder(location)
    with naming("list", location):
        return len(names) > 3 and bool(bucket.generation(names[-1]) or next(inside.walk(), None))


def _modality(name: str) -> str | None:
    return MODALITY.get(posixpath.splitext(name)[1].lower())


def _walk(folder: str, prefix: str, depth: int, above: Sequence[str] = ()) -> Iterator[str]:
    """Unsorted, since a folder may hold millions. A link back to a folder above is not followed."""
    real = os.path.realpath(folder)
    if any(f"{each}/".startswith(f"{real}/") for each in above):
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
                yield prefix + entry.name
            elif depth and not entry.name.startswith("."):
                yield from _walk(entry.path, f"{prefix}{entry.name}/", depth - 1, [*above, real])


def _matches(names: Sequence[str], pattern: Sequence[str]) -> bool:
    if not pattern:
        return not names
    if pattern[0] == "**":
        return any(_matches(names[skipped:], pattern[1:]) for skipped in range(len(names) + 1))
    return bool(names) and fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])
