"""Opens a PDF or a TIFF, and lists its pages. It imports no torch, so a process that only counts pages starts fast."""

import io
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, islice
from typing import Any, NamedTuple

from PIL import ExifTags, TiffImagePlugin

from tpu_mm.inputs.containers import DAMAGED

HEAD_BYTES = 1024 + 8  # enough of a file to tell whether it is a document
PDF_HEAD = re.compile(rb"(\xef\xbb\xbf)?[\t-\r -~]{0,1024}%PDF-")  # a mailer or a script may put text before it
PDF_OBJECT = re.compile(rb"\d\s\d{1,5}\sobj\b")
PREVIEW_OR_MASK = 0b101  # bits of a TIFF's NewSubfileType

# The fragment that names one page of a PDF, as in RFC 8118. Here it does so for a TIFF too.
PAGE_FRAGMENT = re.compile(r"#page=([0-9]{1,9})\Z")
MAX_FRAGMENT_LENGTH = len("#page=") + 9

_PDFIUM_LOCK = threading.Lock()  # PDFium must not be called by two threads at once, even for different files


class PageAddress(NamedTuple):
    """A URL or a path, and the page that its fragment names."""

    file: str
    page: int | None  # from 1

    @classmethod
    def parse(cls, address: str) -> "PageAddress":
        match = PAGE_FRAGMENT.search(address[-MAX_FRAGMENT_LENGTH:])  # a data URL may have megabytes
        return cls(address.removesuffix(match[0]), int(match[1])) if match else cls(address, None)

    def __str__(self) -> str:
        return self.file if self.page is None else f"{self.file}#page={self.page}"


class PageHeader(NamedTuple):
    """What is known of a page before it is drawn. Its sides are upright: a PDF's in points, and a TIFF's in pixels."""

    position: int  # its index for PDFium or Pillow
    width: float
    height: float


def is_pdf(data: bytes) -> bool:
    return PDF_HEAD.match(data) is not None


def is_tiff(data: bytes) -> bool:
    return data.startswith(tuple(TiffImagePlugin.PREFIXES))


def list_pages(data: bytes, start: int, stop: int) -> list[PageHeader]:
    """The pages from `start` up to `stop`, counted from 0, as far as the document has them."""
    if not is_pdf(data):
        return list(islice(_tiff_pages(data), start, stop))
    with open_pdf(data) as pdf:
        return [PageHeader(index, *pdf.get_page_size(index)) for index in range(start, min(stop, len(pdf)))]


def count_pages(data: bytes, at_most: int) -> int:
    if not is_pdf(data):
        return len(list_pages(data, 0, at_most))
    with open_pdf(data) as pdf:
        return min(len(pdf), at_most)


@contextmanager
def open_pdf(data: bytes) -> Iterator[Any]:
    """pypdfium2's document. All that comes from it must be closed in the block, and not left to the collector."""
    import pypdfium2

    # PDFium would mend a file that is cut short, and draw what is missing as blank.
    last_trailer = data.rfind(b"startxref")
    if last_trailer < 0 or PDF_OBJECT.search(data, last_trailer):
        raise ValueError(DAMAGED)
    with _PDFIUM_LOCK:
        try:
            with pypdfium2.PdfDocument(data) as pdf:
                yield pdf
        except pypdfium2.PdfiumError as error:
            if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
                raise ValueError("it is encrypted; save a copy that needs no password") from error
            raise ValueError(f"{DAMAGED}, or has no pages") from error


def _tiff_pages(data: bytes) -> Iterator[PageHeader]:
    try:
        image = TiffImagePlugin.TiffImageFile(io.BytesIO(data))
        for position in count():
            image.seek(position)
            if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & PREVIEW_OR_MASK:
                yield PageHeader(position, image.width, image.height)
    except EOFError:
        return
    except Exception as error:  # Pillow raises errors of every type for a bad file
        raise ValueError(f"{DAMAGED} ({str(error).strip()[:80]})") from error
