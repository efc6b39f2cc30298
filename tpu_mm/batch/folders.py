"""A job's input as a folder or a pattern of media, with a row for each file, or for each page of a document."""

import math
import os
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

from precompile.storage import GCS, open_folder
from tpu_mm.api.routes import CHAT_ROUTE, TRANSCRIPTIONS_ROUTE, TRANSLATIONS_ROUTE
from tpu_mm.batch.page_counts import PageCount, PageCounter
from tpu_mm.batch.requests import Row, absolute, reporting_io_errors, request_key
from tpu_mm.config.options import Config
from tpu_mm.inputs.document_files import PageAddress

EXTENSIONS = {
    "image": "jpg jpeg jfif png webp gif bmp tif tiff avif heic heif pdf",
    "video": "mp4 m4v mov webm mkv avi mpg mpeg wmv 3gp ts mts m2ts flv ogv",
    "audio": "wav flac mp3 mpga ogg oga opus m4a aac aif aiff wma m4b mka weba caf amr ac3",
}
MODALITY_OF_EXTENSION = {
    f".{extension}": modality for modality, extensions in EXTENSIONS.items() for extension in extensions.split()
}
DOCUMENT_EXTENSIONS = (".pdf", ".tif", ".tiff")
FILES_AT_ONCE = 256  # whose pages are counted together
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
        return map(self._row, self._media_names())

    def key_of_file(self, name: str) -> str | None:
        file = PageAddress.parse(name).file
        if _modality(file) in self.modalities and self._selects(file):
            return self._row(name).key
        return None

    @abstractmethod
    def _row(self, name: str) -> Row: ...

    def _media_names(self) -> Iterator[str]:
        self.num_skipped = 0
        with reporting_io_errors("list", self.base):
            for name in filter(self._selects, self._names()):
                if _modality(name) in self.modalities:
                    yield name
                else:
                    self.num_skipped += 1
                    self.last_skipped = name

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
    """Every row asks the same prompt. A page's row is named as in "report.pdf#page=3"."""

    modalities = tuple(EXTENSIONS)

    def __init__(
        self,
        location: str,
        prompt: str,
        sampling: Mapping[str, Any],
        config: Config,
        *,
        system: str | None = None,
        json_schema: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(location)
        self._prompt = prompt
        self._sampling = sampling
        self._config = config
        self._system = system
        self._page_counts: dict[str, PageCount] = {}  # kept, so that every pass over the input has the same rows
        self.json_schema = json_schema
        self.max_tokens = sampling.get("max_tokens")

    def rows(self) -> Iterator[Row]:
        remaining = self._media_names()
        with closing(PageCounter(self.base, self._config)) as counter:
            while names := list(islice(remaining, FILES_AT_ONCE)):
                documents = [name for name in names if name.lower().endswith(DOCUMENT_EXTENSIONS)]
                uncounted = [name for name in documents if name not in self._page_counts]
                self._page_counts.update(zip(uncounted, counter.count([f"./{name}" for name in uncounted])))
                for name in names:
                    yield from self._rows_of_file(name)

    def has_counted(self, name: str) -> bool:
        """Whether this row's file is a document whose pages are known, and so all have rows."""
        return self._page_counts.get(PageAddress.parse(name).file, PageCount()).num_pages > 0

    def _rows_of_file(self, name: str) -> Iterator[Row]:
        """A TIFF of one page is an image like any other."""
        count = self._page_counts.get(name, PageCount())
        min_pages = 1 if name.lower().endswith(".pdf") else 2
        if count.num_pages < min_pages:
            yield self._row(name)._replace(fault=count.fault)
            return
        for number in range(1, count.num_pages + 1):
            yield self._row(str(PageAddress(name, number)))

    def _row(self, name: str) -> Row:
        modality = _modality(PageAddress.parse(name).file)
        media = {"type": f"{modality}_url", f"{modality}_url": {"url": f"./{name}"}}
        messages: list[Any] = [{"role": "user", "content": [media, {"type": "text", "text": self._prompt}]}]
        if self._system is not None:
            messages.insert(0, {"role": "system", "content": self._system})
        body = {"messages": messages, **self._sampling}
        if self.json_schema is not None:
            body["structured_outputs"] = {"json": self.json_schema}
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
