"""A document in a request gets the answer of its pages' pictures."""

import base64

import openai
import pytest

from tests.support.asking import NOISE
from tests.support.documents import SHEETS, locked_pdf, pdf_of, tiff_of
from tests.support.media_files import image_file
from tests.support.servers import data_url, part, says

PDF = pdf_of(SHEETS)
PAGES = [part("image", image_file(sheet.picture())) for sheet in SHEETS]


def file_part(file_data):
    return {"type": "file", "file": {"filename": "report.pdf", "file_data": file_data}}


@pytest.mark.parametrize(
    "document",
    [
        pytest.param(file_part(data_url(PDF, "application/pdf")), id="file"),
        pytest.param(file_part(base64.b64encode(PDF).decode()), id="bare base64"),
        pytest.param(part("image", PDF), id="image_url"),
        pytest.param(part("image", tiff_of(SHEETS)), id="TIFF"),
    ],
)
def test_a_document_stands_for_its_pages_in_its_place(seer, document):
    expected = seer.impression("First", *PAGES, "then", PAGES[0])
    assert seer.impression("First", document, "then", PAGES[0]) == pytest.approx(expected, abs=NOISE)
    assert seer.impression("First", *PAGES[::-1], "then", PAGES[0]) != pytest.approx(expected, abs=NOISE)


def test_a_fragment_picks_a_page(seer, media_folder):
    (path := media_folder / "a report.pdf").write_bytes(PDF)
    expected = seer.impression(PAGES[2], PAGES[1])
    for url in path.as_uri(), data_url(PDF):
        picked = seer.impression(part("image", f"{url}#page=3"), part("image", f"{url}#page=2"))
        assert picked == pytest.approx(expected, abs=NOISE)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        pytest.param(PDF[:-100], "cannot read image 2: it is damaged or cut short", id="cut"),
        pytest.param(locked_pdf(), "cannot read image 2: it is encrypted", id="locked"),
        pytest.param(pdf_of(SHEETS * 22), "image 2 takes the prompt over the limit of 64 pages", id="long"),
    ],
)
def test_a_bad_document_is_a_400(seer, data, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        seer.chat(says(PAGES[0], file_part(data_url(data)), "What?"))


def test_a_model_without_sight_refuses_a_document(hearer):
    with pytest.raises(openai.BadRequestError, match="takes only text and audio"):
        hearer.chat(says(file_part(data_url(PDF)), "What?"))
