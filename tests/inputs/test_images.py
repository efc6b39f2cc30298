"""An image as people have it gives the pixels of its clean twin."""

import io
import struct
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps, ImageSequence, PngImagePlugin, TiffImagePlugin

from tests.support.asking import photo
from tests.support.media_files import animation_file, icc_profile
from tpu_mm.inputs.base import MediaLimits
from tpu_mm.inputs.image_files import image_size, load_image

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
        pytest.param(saved(Image.new("I;16", (2, 2), 4 * 257), "PPM"), Image.new("L", (2, 2), 4), id="dark 16-bit PGM"),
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


# sRGB's colourants, with red and blue changed over.
SWAPPED = icc_profile(2.2, [(0.1431, 0.0606, 0.7141), (0.3851, 0.7169, 0.0971), (0.4360, 0.2225, 0.0139)])
RED, BLUE = (200, 110, 90), (90, 110, 200)


def colour_of(source):
    return load_image(source, "image").getpixel((4, 4))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP", "AVIF", "HEIF"])
def test_a_file_is_converted_from_its_profile(kind):
    assert colour_of(saved(Image.new("RGB", (16, 16), RED), kind, icc_profile=SWAPPED)) == pytest.approx(BLUE, abs=4)


def test_a_profile_holds_for_a_palette_for_grey_and_under_transparency():
    palette = Image.new("RGB", (8, 8), RED).quantize()
    assert colour_of(saved(palette, icc_profile=SWAPPED)) == pytest.approx(BLUE, abs=2)
    assert colour_of(saved(Image.new("L", (8, 8), 55), icc_profile=icc_profile(1))) == pytest.approx([128] * 3, abs=1)
    faint = Image.new("LA", (8, 8), (55, 128))
    assert colour_of(saved(faint, icc_profile=icc_profile(1))) == pytest.approx([191] * 3, abs=1)


def with_chunk(name, content):
    (chunks := PngImagePlugin.PngInfo()).add(name, content)
    return saved(Image.new("RGB", (8, 8), (55, 55, 55)), pnginfo=chunks)


def test_a_colour_space_that_is_named_in_another_way_is_converted():
    assert colour_of(with_chunk(b"gAMA", (100000).to_bytes(4))) == (128, 128, 128)
    assert colour_of(with_chunk(b"gAMA", (45455).to_bytes(4))) == (55, 55, 55)
    assert colour_of(with_chunk(b"cICP", bytes([1, 8, 0, 1]))) == (128, 128, 128)
    linear = {"save_nclx_profile": True, "color_primaries": 1, "transfer_characteristics": 8}
    grey = Image.new("RGB", (16, 16), (55, 55, 55))
    assert colour_of(saved(grey, "HEIF", **linear)) == pytest.approx([128] * 3, abs=2)
    avif = saved(grey, "AVIF").replace(b"nclx\0\x01\0\x0d", b"nclx\0\x01\0\x08")
    assert colour_of(avif) == pytest.approx([128] * 3, abs=2)


def test_pixels_stay_as_they_are_in_memory_in_srgb_and_under_a_useless_profile():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    files = [saved(CLEAN, icc_profile=profile) for profile in (srgb, b"damaged", SWAPPED[:150], icc_profile(1))]
    for given in *files, Image.open(io.BytesIO(saved(CLEAN, icc_profile=SWAPPED))):
        np.testing.assert_array_equal(load_image(given, "image"), CLEAN)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}], ids=str)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_jpeg_is_whole_without_its_end_marker_but_not_without_more(mode, options):
    whole = saved(photo("cat", (64, 48)).convert(mode), "JPEG", quality=90, **options)
    for missing in (1, 2):
        np.testing.assert_array_equal(load_image(whole[:-missing], "image"), load_image(whole, "image"))
    accepted = []
    for length in range(whole.index(b"\xff\xda"), len(whole) - 2):
        with suppress(ValueError):
            accepted.append(load_image(whole[:length], "image"))
    # The last few bytes may hold nothing that shows.
    assert len(accepted) < 8 and all(image == load_image(whole, "image") for image in accepted)


@pytest.mark.parametrize("compressed", [False, True])
def test_a_png_may_have_megabytes_of_metadata(compressed):
    (chunks := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "<x/>" * 2**19, zip=compressed)
    np.testing.assert_array_equal(load_image(saved(CLEAN, pnginfo=chunks), "image"), CLEAN)


@pytest.mark.parametrize("white", [1, 255, 65535])
@pytest.mark.parametrize(("odd", "level"), [(1.02, 255), (900, 255), (np.inf, 255), (np.nan, 0), (-9999, 0)])
def test_a_few_odd_pixels_do_not_change_the_rest_of_a_float_image(odd, level, white):
    values, expected = np.asarray(GREY) / np.float32(255), np.array(GREY)
    place = np.s_[0, 0] if level else np.s_[:3]
    values[place], expected[place] = odd, level
    np.testing.assert_array_equal(
        load_image(saved(Image.fromarray(values * white), "TIFF"), "image").convert("L"), expected
    )


@pytest.mark.parametrize("white", [4, 1000, 10**6])
def test_a_float_image_on_a_scale_of_its_own_is_stretched(white):
    values = np.repeat(np.float32([[0, 0.2, 1]]), 4, 0) * white
    assert np.asarray(load_image(Image.fromarray(values), "image"))[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("kind", ["TIFF", "HEIF"])
def test_a_file_of_several_pages_is_refused_by_name(kind):
    with pytest.raises(ValueError, match="cannot read image 1: it has 3 pages"):
        load_image(animation_file([np.asarray(CLEAN)] * 3, kind), "image 1")


@pytest.mark.parametrize("order", [1, -1])
def test_a_tiffs_preview_is_no_page(order):
    with TiffImagePlugin.AppendingTiffWriter(data := io.BytesIO()) as file:
        for image, is_preview in [(CLEAN, 0), (CLEAN.reduce(2), 1)][::order]:
            image.save(file, "TIFF", tiffinfo={254: is_preview})
            file.newFrame()
    np.testing.assert_array_equal(load_image(data.getvalue(), "image"), CLEAN)


@pytest.mark.parametrize("orientation", [None, 3, 6])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
def test_the_size_is_that_of_the_loaded_image(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(CLEAN, kind, exif=exif.tobytes()) if orientation else saved(CLEAN, kind)
    size = image_size(data, "image", MediaLimits())
    assert (size.width, size.height) == load_image(data, "image").size


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_the_size_of_a_common_file_needs_no_decoding(kind, monkeypatch):
    data = saved(CLEAN, kind)
    monkeypatch.delattr("tpu_mm.inputs.image_files.load_image")
    monkeypatch.delattr("PIL.ImageFile.ImageFile.load")
    assert image_size(data, "image", MediaLimits()) == (20, 30)


@pytest.mark.parametrize("kind", ["BMP", "DDS", "ICO", "IM", "JPEG2000", "PCX", "PPM", "QOI", "SGI", "TGA"])
def test_rarer_formats_are_read(kind):
    data = saved(CLEAN, kind)
    np.testing.assert_array_equal(load_image(data, "image"), Image.open(io.BytesIO(data)).convert("RGB"))


def in_iptc(content):
    """An IPTC file that holds this one. Pillow would open the content as whatever format it is."""
    fields = [(3, 60, b"\1\0"), (3, 20, b"\x1e"), (3, 30, b"\x14"), (3, 120, b"\5"), (8, 10, content)]
    return b"".join(bytes([0x1C, record, tag]) + len(value).to_bytes(2) + value for record, tag, value in fields)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        pytest.param(saved(GREY, "EPS"), "PostScript is not supported", id="EPS"),
        pytest.param(in_iptc(saved(GREY, "EPS")), "not in a known image format", id="EPS in IPTC"),
    ],
)
def test_no_file_reaches_ghostscript(data, cause, monkeypatch):
    calls = []
    monkeypatch.setattr("PIL.EpsImagePlugin.Ghostscript", lambda *arguments: calls.append(arguments))
    with pytest.raises(ValueError) as caught:
        load_image(data, "image 1")
    assert not calls
    assert caught.match(f"^cannot read image 1: .*{cause}")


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


RAMP = np.tile(np.linspace(0, 1, 256), (20, 1))


def grey_tiff(values, white_is_zero=False):
    """Pillow writes neither unsigned 32-bit nor signed 16-bit values."""
    height, width = values.shape
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 1, 262: int(not white_is_zero), 273: 8}
    tags |= {278: height, 279: values.nbytes, 339: " uif".index(values.dtype.kind)}
    directory = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 8 + values.nbytes)
    return header + values.tobytes() + struct.pack("<H", len(tags)) + directory + bytes(4)


def levels_of(source):
    return np.asarray(load_image(source, "image"))[..., 0]


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        ("f4", -30, -5),
        ("f4", 0, 0.002),
        ("f4", -1, 1),
        ("f4", 0, 1.4),
        ("f4", 280, 310),
        ("i2", -1000, 1000),
        ("u4", 0, 2**32 - 1),
    ],
)
def test_any_range_of_values_spans_black_to_white(dtype, black, white):
    values = (black + RAMP * (white - black)).astype(dtype)
    np.testing.assert_allclose(levels_of(grey_tiff(values)), RAMP * 255, atol=4)


@pytest.mark.parametrize("marker", [9999, -9999, np.finfo("f4").max, np.finfo("f4").min])
@pytest.mark.parametrize("white", [1, 255, 3000])
def test_a_border_with_no_data_does_not_change_the_rest(marker, white):
    values = np.float32(RAMP * white)
    values[:5] = marker
    np.testing.assert_allclose(levels_of(grey_tiff(values))[5:], RAMP[5:] * 255, atol=4)


def test_a_stated_mark_of_no_data_is_left_out_of_the_scale():
    values = np.float32(RAMP)
    values[:5] = -1
    data = saved(Image.fromarray(values), "TIFF", tiffinfo={42113: "-1"})
    np.testing.assert_allclose(levels_of(data)[5:], RAMP[5:] * 255, atol=1)


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 65535), ("f4", 1)])
def test_a_tiff_in_which_zero_is_white_is_no_negative(dtype, white):
    data = grey_tiff((RAMP * white).astype(dtype), white_is_zero=True)
    np.testing.assert_allclose(levels_of(data), 255 - RAMP * 255, atol=1.01)


@pytest.mark.parametrize("kind", ["TIFF", "HEIF"])
def test_an_open_file_of_several_pages_is_refused_but_a_copy_of_each_is_not(kind):
    image = Image.open(io.BytesIO(animation_file([np.full((16, 16, 3), level, np.uint8) for level in (0, 255)], kind)))
    for level, page in zip((0, 255), ImageSequence.Iterator(image), strict=True):
        with pytest.raises(ValueError, match=r"several pages.*page\.copy\(\)"):
            load_image(page, "image")
        assert colour_of(page.copy()) == pytest.approx([level] * 3, abs=2)


def test_an_open_tiff_with_a_preview_is_taken_with_its_edits():
    with TiffImagePlugin.AppendingTiffWriter(data := io.BytesIO()) as file:
        for is_preview in 0, 1:
            CLEAN.save(file, "TIFF", tiffinfo={254: is_preview})
            file.newFrame()
    image = Image.open(data)
    image.putpixel((4, 4), RED)
    assert colour_of(image) == colour_of(image) == RED


def test_a_pngs_code_points_win_over_its_profile():
    (chunks := PngImagePlugin.PngInfo()).add(b"cICP", bytes([1, 8, 0, 1]))
    assert colour_of(saved(Image.new("RGB", (8, 8), (55, 0, 0)), pnginfo=chunks, icc_profile=SWAPPED)) == (128, 0, 0)


@pytest.mark.parametrize(
    ("chromaticities", "expected"),
    [
        pytest.param([31270, 32900, 15000, 6000, 30000, 60000, 64000, 33000], BLUE, id="red and blue changed over"),
        pytest.param([31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000], RED, id="sRGB"),
        pytest.param([0] * 8, RED, id="zeros"),
        pytest.param([30000] * 8, RED, id="all alike"),
    ],
)
def test_a_pngs_primaries_are_converted(chromaticities, expected):
    (chunks := PngImagePlugin.PngInfo()).add(b"cHRM", struct.pack(">8I", *chromaticities))
    assert colour_of(saved(Image.new("RGB", (8, 8), RED), pnginfo=chunks)) == pytest.approx(expected, abs=1)


@pytest.mark.parametrize(("index", "is_adobe"), [("R03", True), ("R98", False)])
def test_adobe_rgb_that_only_exif_names_is_converted(index, is_adobe):
    exif, image = Image.Exif(), Image.new("RGB", (8, 8), RED)
    exif.get_ifd(0x8769).update({0xA001: 0xFFFF, 0xA005: {1: index}})
    adobe = icc_profile(2.2, [(0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)])
    expected = colour_of(saved(image, icc_profile=adobe)) if is_adobe else RED
    assert colour_of(saved(image, "JPEG", exif=exif, quality=100)) == pytest.approx(expected, abs=2)
