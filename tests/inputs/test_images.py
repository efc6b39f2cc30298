"""An image as people have it gives the pixels of its clean twin."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support.asking import photo
from tpu_mm.inputs.images import load_image

CLEAN = photo("cat", (30, 20))
GREY = CLEAN.convert("L")


def saved(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def sideways():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(CLEAN.rotate(90, expand=True), exif=exif)


@pytest.mark.parametrize(
    ("given", "twin"),
    [
        pytest.param(sideways(), CLEAN, id="exif"),
        pytest.param(Image.open(io.BytesIO(sideways())), CLEAN, id="exif in a PIL image"),
        pytest.param(saved(CLEAN.convert("CMYK"), "TIFF"), CLEAN, id="cmyk"),
        pytest.param(saved(CLEAN, "WEBP", lossless=True), CLEAN, id="webp"),
        pytest.param(saved(GREY, "GIF"), GREY, id="palette"),
        pytest.param(saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY, id="16-bit"),
        pytest.param(saved(Image.fromarray(np.asarray(GREY) / np.float32(255)), "TIFF"), GREY, id="float"),
        pytest.param(saved(Image.new("RGBA", (2, 2), (9, 9, 9, 0))), Image.new("L", (2, 2), 255), id="alpha"),
        pytest.param(saved(Image.new("RGB", (2, 2)), transparency=(0, 0, 0)), Image.new("L", (2, 2), 255), id="tRNS"),
        pytest.param(np.asarray(CLEAN).transpose(2, 0, 1), CLEAN, id="channels first"),
        pytest.param(np.asarray(GREY), GREY, id="grey array"),
    ],
)
def test_reads_as_its_clean_twin(given, twin):
    np.testing.assert_array_equal(load_image(given, "image"), twin.convert("RGB"))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_every_orientation_is_undone_once(orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(CLEAN, kind, exif=exif)
    twice = load_image(load_image(data, "image"), "image")
    np.testing.assert_array_equal(twice, ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_malformed_exif_block_does_not_stop_a_photo():
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010F: "Maker", 0x011A: 72.0, 0x0132: "2020:01:01 10:00:00"})
    block = exif.tobytes()
    for place in range(6, len(block)):
        for value in (0, 2, 5, 12, 255):
            data = saved(CLEAN, "JPEG", exif=block[:place] + bytes([value]) + block[place + 1 :])
            assert sorted(load_image(data, "image").size) == [20, 30]


def test_a_closed_file_is_named():
    with Image.open(io.BytesIO(saved(CLEAN))) as image:
        pass
    with pytest.raises(ValueError, match="its file was closed"):
        load_image(image, "image")


@pytest.mark.parametrize(
    "given", [Image.new("F", (2, 2), np.nan), b"", b"%PDF-1.7", saved(CLEAN)[:200], Image.new("RGB", (0, 4))]
)
def test_an_unreadable_image_is_named(given):
    with pytest.raises(ValueError, match=r"^cannot read image 3: "):
        load_image(given, "image 3")
