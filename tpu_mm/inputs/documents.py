"""A PDF, or a TIFF of several pages, as one image a page."""

import io
import math
import os
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from PIL import Image

from tpu_mm.config.options import Config
from tpu_mm.errors import MediaError
from tpu_mm.inputs.base import MediaLimits
from tpu_mm.inputs.containers import file_digest, open_binary, read_bytes, reading
from tpu_mm.inputs.document_files import (
    HEAD_BYTES,
    PageAddress,
    PageHeader,
    count_pages,
    is_pdf,
    is_tiff,
    list_pages,
    open_pdf,
)
from tpu_mm.inputs.image_files import Size, as_viewed, decoding, open_file

DEFAULT_MAX_PAGES = 64
DEFAULT_MAX_PIXELS = 2**28
POINTS_PER_INCH = 72
# A poster, or a scan that was saved at one point a pixel, is drawn smaller. An A4 page reaches this at 416 dpi.
MAX_PDF_PAGE_PIXELS = 2**24
PICK_ONE = "to take one page, end its address with #page=N"


@dataclass(frozen=True, eq=False)
class Page:
    """A page in place of an image. It is drawn only if no cache has its item."""

    name: str  # for errors, such as "page 2 of image 1"
    data: bytes  # the whole file's, as is the digest
    digest: bytes
    position: int  # its index for PDFium or Pillow
    size: Size
    scale: float | None = None  # a PDF's pixels for each point

    def load(self, limits: MediaLimits) -> Image.Image:
        """Upright, opaque and in sRGB, as `load_image` gives an image."""
        with reading(self.name):
            limits.check_size(self.size.width, self.size.height)
            return self._draw_pdf(limits) if self.scale else self._decode_tiff(limits)

    def _draw_pdf(self, limits: MediaLimits) -> Image.Image:
        from pypdfium2.raw import FPDF_PAGEOBJ_IMAGE

        with open_pdf(self.data) as pdf:
            pdf.init_forms()  # or a filled form would be drawn empty
            with closing(pdf[self.position]) as page:
                for picture in page.get_objects(filter=[FPDF_PAGEOBJ_IMAGE]):
                    width, height = picture.get_px_size()
                    if width * height > limits.max_pixels:
                        raise limits.size_error(f"drawn from a picture of {width}x{height}")
                with closing(page.render(scale=self.scale)) as bitmap:
                    return bitmap.to_pil().convert("RGB")  # a copy, which outlives the bitmap

    def _decode_tiff(self, limits: MediaLimits) -> Image.Image:
        image = open_file(io.BytesIO(self.data), limits, formats=["TIFF"])
        with decoding():
            image.seek(self.position)
            image.load()
        return as_viewed(image)


class PageSplitter:
    """Splits the documents among one prompt's images. The limits are on all their pages together."""

    def __init__(self, config: Config) -> None:
        self._max_pages = config.max_document_pages or DEFAULT_MAX_PAGES
        self._max_pixels = config.max_document_pixels or DEFAULT_MAX_PIXELS
        self._max_pdf_page_pixels = min(MAX_PDF_PAGE_PIXELS, MediaLimits.of(config).max_pixels)
        self._pdf_scale = config.pdf_dpi / POINTS_PER_INCH
        self._num_pages = 0
        self._num_pixels = 0

    def split(self, source: Any, name: str, address: str = "") -> list[Any]:
        """A `Page` for each page of a document. Any other image comes back as it is, in a list of one.

        `address` is the URL or path that `source` was read from. If it ends in #page=N, only that page is taken.
        """
        if not _is_document(source):
            return [source]
        with reading(name):
            data = read_bytes(source)
            number = PageAddress.parse(address).page
            # Listing stops one page past the limit, since a small file may have a million.
            headers = list_pages(data, 0, self._max_pages + 1) if number is None else [_find_page(data, number)]
        if is_tiff(data) and number is None and len(headers) <= 1:
            return [data]

        digest = file_digest(data)
        pages = []
        for page_number, header in enumerate(headers, number or 1):
            page_name = f"page {page_number} of {name}"
            with reading(page_name):
                scale = self._scale_of(header) if is_pdf(data) else None
                size = _size_in_pixels(header, scale or 1)
            pages.append(Page(page_name, data=data, digest=digest, position=header.position, size=size, scale=scale))
        self._spend(pages, name)
        return pages

    def _scale_of(self, header: PageHeader) -> float:
        """The largest scale, up to the wanted one, at which the page is within its limit with its sides rounded up."""
        area = header.width * header.height
        sides = header.width + header.height
        # The root of (width * scale + 1) * (height * scale + 1) = limit.
        largest = (math.sqrt(sides**2 + 4 * area * (self._max_pdf_page_pixels - 1)) - sides) / (2 * area)
        return min(self._pdf_scale, largest)

    def _spend(self, pages: list[Page], name: str) -> None:
        self._num_pages += len(pages)
        self._num_pixels += sum(page.size.height * page.size.width for page in pages)
        if self._num_pages > self._max_pages:
            raise MediaError(
                f"{name} takes the prompt over the limit of {self._max_pages:,} pages (--max-document-pages); "
                + PICK_ONE
            )
        if self._num_pixels > self._max_pixels:
            raise MediaError(
                f"{name} takes the prompt's pages over the limit of {self._max_pixels:,} pixels "
                f"(--max-document-pixels); {PICK_ONE}"
            )


def _is_document(source: Any) -> bool:
    if isinstance(source, bytes | os.PathLike):
        with suppress(OSError), open_binary(source) as file:  # the image's loader names the fault
            head = file.read(HEAD_BYTES)
            return is_pdf(head) or is_tiff(head)
    return False


def _find_page(data: bytes, number: int) -> PageHeader:
    if number < 1:
        raise ValueError("its pages are numbered from 1")
    if headers := list_pages(data, number - 1, number):
        return headers[0]
    raise ValueError(f"it has {count_pages(data, at_most=number)} page(s), and so no page {number}")


def _size_in_pixels(header: PageHeader, scale: float) -> Size:
    """pypdfium2 rounds up."""
    size = Size(height=math.ceil(header.height * scale), width=math.ceil(header.width * scale))
    if not size.height or not size.width:
        raise ValueError("it has no pixels")
    return size
