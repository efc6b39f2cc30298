"""A result's id, which says whose answer it is."""

import re
from typing import NamedTuple

from tpu_mm.batch.identity import Command, Contents

FORMAT_1 = re.compile(r"batch_req_1_(?P<model>[0-9a-f]{8})_(?P<settings>[0-9a-f]{8})_(?P<key>[0-9a-f]{24})")
FORMAT_2 = re.compile(
    r"batch_req_2_(?P<model>[0-9a-f]{8})_(?P<settings>[0-9a-f]{8})_(?P<contents>[0-9a-f]{32})_(?P<key>[0-9a-f]{24})"
    r"(?P<files>(?:_[0-9a-f]{16})*)"
)
FINGERPRINT = re.compile("[0-9a-f]{8}")


class ResultId(NamedTuple):
    command: Command
    contents: Contents | None  # format 1 has none
    key: str  # the row's
    files: str  # what the row read, as `join_marks` writes it

    def __str__(self) -> str:
        assert self.contents, "format 1 is only read"
        return f"{prefix(2, self.command)}{''.join(self.contents)}_{self.key}{self.files}"


def parse_id(text: str) -> ResultId | None:
    if found := FORMAT_1.fullmatch(text):
        return ResultId(Command(found["model"], found["settings"]), None, found["key"], "")
    if found := FORMAT_2.fullmatch(text):
        contents = Contents(*FINGERPRINT.findall(found["contents"]))
        return ResultId(Command(found["model"], found["settings"]), contents, found["key"], found["files"])
    return None


def prefix(version: int, command: Command) -> str:
    return f"batch_req_{version}_{command.model}_{command.settings}_"


def join_marks(marks: dict[str, str]) -> str:
    return "".join(f"_{name}{contents}" for name, contents in sorted(marks.items()))


def split_marks(files: str) -> dict[str, str]:
    fingerprints = FINGERPRINT.findall(files)
    return dict(zip(fingerprints[::2], fingerprints[1::2]))
