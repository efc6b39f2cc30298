"""A folder on this machine."""

import uuid
from pathlib import Path

from precompile.storage.folder import Listed


class LocalFolder:
    def __init__(self, location: str) -> None:
        self.location = location

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        with Path(self.location, name).open("rb") as file:
            if start:  # a pipe cannot seek
                file.seek(start)
            return file.read(-1 if end is None else end - start)

    def write(self, name: str, data: bytes) -> None:
        path = Path(self.location, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
        try:
            draft.write_bytes(data)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def list(self, subfolder: str = "") -> dict[str, Listed]:
        found = {}
        for path in Path(self.location, subfolder).glob("*"):
            try:
                if path.is_file():
                    found[path.name] = Listed(path.stat().st_size, None)
            except FileNotFoundError:  # another writer's draft
                continue
        return found
