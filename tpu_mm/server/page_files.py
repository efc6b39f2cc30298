"""Serves the files of the page at /. They hold no secret, and the page asks for the key, so they need none."""

import mimetypes
from pathlib import Path

from starlette.responses import Response

FOLDER = Path(__file__).with_name("page")
HEADERS = {
    # If a model's or a user's text ever became markup, it could still run no script and reach no other host.
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob: data:; media-src 'self' blob: data:; "
        "frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # or a browser would keep an earlier release's script
}


class PageFiles:
    """They are read at start, so a request's path never reaches the file system."""

    def __init__(self) -> None:
        self._files: dict[str, tuple[bytes, str | None]] = {}  # each one's contents and type, by its route
        for path in filter(Path.is_file, FOLDER.glob("*")):
            route = "/" if path.name == "index.html" else f"/page/{path.name}"
            media_type, _ = mimetypes.guess_type(path.name)
            self._files[route] = path.read_bytes(), media_type

    def response(self, route: str) -> Response | None:
        if route not in self._files:
            return None
        contents, media_type = self._files[route]
        return Response(contents, headers=HEADERS, media_type=media_type)
