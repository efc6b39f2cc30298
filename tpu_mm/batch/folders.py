"""A job's input as a folder or a pattern of media, with a row for each file."""

import math
import os
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from precompile.storage import GCS, open_folder
from tpu_mm.api.routes import CHAT_ROUTE, TRANSCRIPTIONS_ROUTE, TRANSLATIONS_ROUTE
from tpu_mm.batch.requests import Row, absolute, reporting_io_errors, request_key

EXTENSIONS = {
    "image": "jpg jpeg jfif png webp gif bmp tif tiff avif heic heif",
    "video": "mp4 m4v mov webm mkv avi mpg mpeg wmv 3gp ts mts m2ts flv ogv",
    "audio": "wav flac mp3 mpga ogg oga opus m4a aac aif aiff wma m4b mka weba caf amr ac3",
}
MODALITY_OF_EXTENSION = {
    f".{extension}": modality for modality, extensions in EXTENSIONS.items() for extension in extensions.split()
}
# Without --max-tokens, a media file's key is computed as if it were this. Stored results depend on that.
MAX_TOKENS_IN_KEY = 512
NEEDS_PROMPT = "a folder, a file or a pattern of media needs --prompt, or a speech model such as openai/whisper-small"


class FileRows(ABC):
    """One row for each file of media that matches a pattern."""

    modalities: Sequence[str]
    max_tokens: int | None = None

    def __init__(self, location: str) -> None:
        """`location` is a pattern, one file, or a folder."""
        location = absolute(location).rstrip("/")
        levels = location.split("/")
        first_glob = _first_glob(levels)
        self.base = location
        self._pattern = ["**"]  # one glob for each level of folders below `base`
        if first_glob is not None:
            self.base = "/".join(levels[:first_glob]) or "/"
            self._pattern = levels[first_glob:]
        elif _modality(location) and not os.path.isdir(location):
            self.base = posixpath.dirname(location)
            self._pattern = [levels[-1].replace("[", "[[]")]
        self.num_skipped = 0  # the files that match but are of another kind, in the latest pass over the rows
        self.last_skipped = ""

    def rows(self) -> Iterator[Row]:
        self.num_skipped = 0
        with reporting_io_errors("list", self.base):
            for name in filter(self._selects, self._names()):
                if _modality(name) in self.modalities:
                    yield self._row(name)
                else:
                    self.num_skipped += 1
                    self.last_skipped = name

    def key_of_file(self, name: str) -> str | None:
        if _modality(name) in self.modalities and self._selects(name):
            return self._row(name).key
        return None

    @abstractmethod
    def _row(self, name: str) -> Row: ...

    def _selects(self, name: str) -> bool:
        levels = name.split("/")
        is_hidden = any(level.startswith(".") for level in levels)
        return not is_hidden and _matches(levels, self._pattern)

    def _names(self) -> Iterator[str]:
        if self.base.startswith(GCS):
            return open_folder(self.base).walk()  # type: ignore[attr-defined]
        max_depth = math.inf if "**" in self._pattern else len(self._pattern) - 1
        return _walk(self.base, max_depth)


class MediaFiles(FileRows):
    """Every row asks the same prompt."""

    modalities = tuple(EXTENSIONS)

    def __init__(self, location: str, prompt: str, sampling: Mapping[str, Any]) -> None:
        super().__init__(location)
        self._prompt = prompt
        self._sampling = sampling
        self.max_tokens = sampling.get("max_tokens")

    def _row(self, name: str) -> Row:
        modality = _modality(name)
        media = {"type": f"{modality}_url", f"{modality}_url": {"url": f"./{name}"}}
        messages = [{"role": "user", "content": [media, {"type": "text", "text": self._prompt}]}]
        body = {"messages": messages, **self._sampling}
        key = request_key(name, CHAT_ROUTE, {"max_tokens": MAX_TOKENS_IN_KEY} | body)
        return Row(key=key, line=None, custom_id=name, body=body)


class Recordings(FileRows):
    """Every row is a transcription, or a translation, with the same options."""

    modalities = ("audio", "video")

    def __init__(self, location: str, translate: bool, options: Mapping[str, Any]) -> None:
        """`options` has the fields of a request to the server."""
        super().__init__(location)
        self.route = TRANSLATIONS_ROUTE if translate else TRANSCRIPTIONS_ROUTE
        self.options = options

    def _row(self, name: str) -> Row:
        body = {"file": f"./{name}", **self.options}
        return Row(key=request_key(name, self.route, body), line=None, custom_id=name, route=self.route, body=body)


def names_media(location: str) -> bool:
    """Whether an input is a folder, a pattern or a file of audio or video, and so no file of requests."""
    is_recording = _modality(location) in Recordings.modalities
    return is_recording or os.path.isdir(location) or location.endswith("/") or "*" in location


def _modality(name: str) -> str | None:
    extension = posixpath.splitext(name)[1]
    return MODALITY_OF_EXTENSION.get(extension.lower())


def _first_glob(levels: Sequence[str]) -> int | None:
    """Returns the index of the first level with wildcards. A name such as "in [1]" is literal if it exists."""
    for index, level in enumerate(levels):
        if re.search(r"[*?]|\[.+\]", level) and not _exists(levels[: index + 1]):
            return index
    return None


def _exists(levels: Sequence[str]) -> bool:
    location = "/".join(levels)
    if not location.startswith(GCS):
        return os.path.exists(location)
    parent: Any = open_folder("/".join(levels[:-1]))
    folder: Any = open_folder(location)
    if len(levels) <= 3:  # "gs:", "" and the bucket
        return False
    with reporting_io_errors("list", location):
        is_object = parent.generation(levels[-1])
        return bool(is_object or next(folder.walk(), None))


def _walk(folder: str, max_depth: float, prefix: str = "", ancestors: Sequence[str] = ()) -> Iterator[str]:
    """Yields the files' relative paths, unsorted since there may be millions. Links to an ancestor are not followed."""
    real_path = os.path.realpath(folder)
    if any(f"{ancestor}/".startswith(f"{real_path}/") for ancestor in ancestors):
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            # DirEntry.is_dir raises for a link that loops, and os.path.isdir does not.
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
            if not is_folder:
                yield prefix + entry.name
            elif max_depth > 0 and not entry.name.startswith("."):
                yield from _walk(
                    entry.path, max_depth - 1, prefix=f"{prefix}{entry.name}/", ancestors=[*ancestors, real_path]
                )


def _matches(levels: Sequence[str], pattern: Sequence[str]) -> bool:
    if not pattern:
        return not levels
    if pattern[0] == "**":
        return any(_matches(levels[num_skipped:], pattern[1:]) for num_skipped in range(len(levels) + 1))
    return bool(levels) and fnmatchcase(levels[0], pattern[0]) and _matches(levels[1:], pattern[1:])
