"""A PDF or a TIFF becomes the pictures of its pages. Nothing is compiled."""

import io
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from tests.support.documents import SHEETS, PdfPage, Sheet, locked_pdf, pdf_file, pdf_of, tiff_of
from tests.support.fixtures import SMALL
from tests.support.media_files import image_file
from tpu_mm.config.options import Config
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.errors import RequestError
from tpu_mm.inputs.base import MediaLimits
from tpu_mm.inputs.chat import Chat, question
from tpu_mm.inputs.documents import Page, PageSplitter

PDF = pdf_of(SHEETS)
TIFF = tiff_of(SHEETS)
PICTURES = [sheet.picture() for sheet in SHEETS]
RED = SHEETS[0]
both_kinds = pytest.mark.parametrize("data", [PDF, TIFF], ids=["PDF", "TIFF"])


def pictures_of(source, address="", **options):
    config = Config(model="org/model", **options)
    pages = PageSplitter(config).split(source, "image 1", address)
    pictures = [page.load(MediaLimits.of(config)) for page in pages]
    assert [(page.size.width, page.size.height) for page in pages] == [picture.size for picture in pictures]
    return pictures


def assert_same(pictures, expected):
    assert len(pictures) == len(expected)
    for picture, twin in zip(pictures, expected):
        np.testing.assert_array_equal(picture, twin)


def tiff_with_tags(*frames):
    """Each frame is an image and its tags."""
    with TiffImagePlugin.AppendingTiffWriter(data := io.BytesIO()) as writer:
        for image, tags in frames:
            image.save(writer, "TIFF", tiffinfo=tags)
            writer.newFrame()
        return data.getvalue()


@both_kinds
def test_each_page_is_a_picture_in_order(data, tmp_path):
    (path := tmp_path / "no extension").write_bytes(data)
    assert_same(pictures_of(data), PICTURES)
    assert_same(pictures_of(path), PICTURES)


@both_kinds
def test_a_fragment_picks_one_page_whatever_the_limit(data):
    assert_same(pictures_of(data, "a#page=2", max_document_pages=1), PICTURES[1:2])
    with pytest.raises(RequestError, match=r"image 1: it has 3 page\(s\), and so no page 4"):
        pictures_of(data, "a#page=4")
    with pytest.raises(RequestError, match="numbered from 1"):
        pictures_of(data, "a#page=0")


def test_other_images_pass_unchanged():
    with_comment = image_file(PICTURES[0], "JPEG", comment="%PDF-1.4")
    for source in with_comment, tiff_of([RED]), PICTURES[0], b"":
        assert PageSplitter(Config(model="org/model")).split(source, "image 1") == [source]


def test_a_pdf_is_drawn_as_a_viewer_shows_it():
    turned = pdf_file([RED.page("/Rotate 90")])
    assert_same(pictures_of(turned), [RED.picture().rotate(-90, expand=True)])
    cropped = pdf_file([RED.page("/CropBox [0 15 20 30]")])
    assert_same(pictures_of(cropped), [Image.new("RGB", (40, 30), RED.colour)])
    assert_same(pictures_of(b"Content-Type: application/pdf\r\n\r\n" + PDF + b"\0" * 5000), PICTURES)
    assert_same(pictures_of(pdf_of([RED]), pdf_dpi=288), [RED.picture(scale=4)])


def test_a_filled_form_shows_its_values():
    field = "<< /Type /Annot /Subtype /Widget /FT /Tx /T (name) /V (Ada) /Rect [5 5 95 35] /DA (/Helv 20 Tf 0 g) >>"
    form = pdf_file(
        [PdfPage(100, 40, "", "/Annots [3 0 R]")], objects=[field], catalog="/AcroForm << /Fields [3 0 R] >>"
    )
    (picture,) = pictures_of(form)
    assert (np.asarray(picture).max(axis=2) < 64).sum() > 100


def test_a_tiffs_pages_are_upright_and_its_previews_are_left_out():
    sideways = PICTURES[1].rotate(90, expand=True)
    data = tiff_with_tags(
        (PICTURES[2], {254: 1}), (PICTURES[0], {}), (sideways, {274: 6}), (PICTURES[2].convert("1"), {})
    )
    assert_same(pictures_of(data), [*PICTURES[:2], PICTURES[2].convert("1").convert("RGB")])


@pytest.mark.parametrize(("width", "height"), [(14400, 14400), (14400, 2), (999, 1001)])
def test_a_huge_page_is_drawn_smaller(width, height):
    (picture,) = pictures_of(pdf_of([Sheet(RED.colour, width, height)]), max_image_pixels=50_000)
    assert 30_000 < picture.width * picture.height <= 50_000
    assert picture.getpixel((0, 0)) == RED.colour


@both_kinds
def test_the_limits_count_all_of_a_prompts_documents(data):
    num_pixels = sum(picture.width * picture.height for picture in PICTURES)
    for option, enough in {"max_document_pages": 3, "max_document_pixels": num_pixels}.items():
        splitter = PageSplitter(Config(model="org/model", **{option: enough}))
        assert len(splitter.split(data, "image 1")) == 3
        with pytest.raises(RequestError, match=f"image 2 takes .* of {enough:,} .*--{option.replace('_', '-')}"):
            splitter.split(data, "image 2", "#page=1")


def test_a_document_past_a_limit_is_refused_before_any_page_is_drawn():
    thousands = pdf_of([RED] * 5000)
    posters = pdf_of([Sheet(RED.colour, 14400, 14400)] * 17)
    for data, flag in (thousands, "--max-document-pages"), (posters, "--max-document-pixels"):
        start = time.process_time()
        with pytest.raises(RequestError, match=flag):
            pictures_of(data)
        assert time.process_time() - start < 1


def test_a_picture_inside_a_page_has_the_limit_of_any_image():
    picture = (
        "<< /Subtype /Image /Width 60000 /Height 60000 /ColorSpace /DeviceGray /BitsPerComponent 8 /Length 1 >>\n"
        "stream\na\nendstream"
    )
    page = PdfPage(40, 30, "40 0 0 30 0 0 cm /Im Do", "/Resources << /XObject << /Im 3 0 R >> >>")
    with pytest.raises(RequestError, match=r"page 2 of image 1: .* picture of 60000x60000, .*--max-image-pixels"):
        pictures_of(pdf_file([RED.page(), page], objects=[picture]))
    with pytest.raises(RequestError, match=r"page 2 of image 1: it is 60x88, .*--max-image-pixels"):
        pictures_of(TIFF, max_image_pixels=5000)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        pytest.param(PDF[: len(PDF) // 2], "cut short", id="half a PDF"),
        pytest.param(PDF + b"9 0 obj\n<< /Len", "cut short", id="half an update"),
        pytest.param(b"%PDF-1.7\nstartxref\n0\n%%EOF", "damaged", id="no objects"),
        pytest.param(pdf_file([]), "no pages", id="no pages"),
        pytest.param(locked_pdf(), "needs no password", id="locked"),
        pytest.param(TIFF[: len(TIFF) // 2], "cut short", id="half a TIFF"),
        pytest.param(TIFF[:-200], "page 3 of image 1: it is damaged", id="a TIFF's end"),
    ],
)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_bad_document_is_named(data, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        pictures_of(data)
    assert "image 1" in str(refusal.value)


def test_threads_may_draw_at_once():
    with ThreadPoolExecutor(8) as threads:
        for pictures in threads.map(pictures_of, [PDF] * 64):
            assert_same(pictures, PICTURES)


def preprocessor_of(checkpoint, **options):
    return EngineConfig(load_config({"model": checkpoint, **SMALL, **options})).preprocessor


def assert_same_prompt(prompt, expected):
    assert prompt.token_ids == expected.token_ids
    for place, twin in zip(prompt.placeholders, expected.placeholders, strict=True):
        np.testing.assert_equal([unit.kwargs for unit in place.item.units], [unit.kwargs for unit in twin.item.units])


def test_pages_share_the_context_as_images_do(checkpoint_of):
    """At their own size, these would not fit."""
    sheets = [sheet._replace(width=200, height=280) for sheet in SHEETS]
    preprocessor = preprocessor_of(checkpoint_of("Qwen25VL"), max_model_len=150)
    expected = preprocessor.prepare(Chat(question("Hi", [("image", sheet.picture()) for sheet in sheets])))
    alone = preprocessor.prepare(Chat(question("Hi", [("image", sheets[0].picture())])))
    assert expected.placeholders[0].item.num_embeds < alone.placeholders[0].item.num_embeds
    for data in pdf_of(sheets), tiff_of(sheets):
        assert_same_prompt(preprocessor.prepare(Chat(question("Hi", [("image", data)]))), expected)


def test_a_prompt_has_a_placeholder_for_each_page_and_a_cached_page_is_not_drawn(checkpoint_of, monkeypatch):
    preprocessor = preprocessor_of(checkpoint_of("Llava"))

    def prepare(images, num_placeholders=3):
        return preprocessor.prepare({"prompt": "<image>" * num_placeholders, "multi_modal_data": {"image": images}})

    assert_same_prompt(prepare(PDF), prepare(PICTURES))
    with pytest.raises(RequestError, match=r"1 <image> placeholder\(s\) for 3 image"):
        prepare(PDF, num_placeholders=1)
    monkeypatch.delattr(Page, "load")
    assert_same_prompt(prepare(PDF), prepare(PICTURES))


def test_pages_count_as_images_in_the_limit_for_a_prompt(checkpoint_of):
    preprocessor = preprocessor_of(checkpoint_of("Llava"), limit_mm_per_prompt={"image": 2})
    with pytest.raises(RequestError, match=r"3 image\(s\); --limit-mm-per-prompt allows 2"):
        preprocessor.prepare(Chat(question("Hi", [("image", PDF)])))
