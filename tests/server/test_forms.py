"""A multipart form is read as it arrives."""

from contextlib import closing

import pytest
import urllib3
from hypothesis import given
from hypothesis import strategies as st

from tpu_mm.api.errors import ApiError
from tpu_mm.server.forms import Form

BOUNDARY = "edge"
FILE = ("file", ("a.wav", "abc"))
NEAR_MISSES = st.sampled_from([b"\r\n", b"--", b"\r\n--edg", b"x--edge", b"\r\n\r\n", b"\0"])


def read(body, piece_bytes=999, content_type=f'multipart/form-data; boundary="{BOUNDARY}"'):
    with closing(Form(content_type)) as form:
        for start in range(0, len(body), piece_bytes):
            form.feed(body[start : start + piece_bytes])
        fields, path = form.finish()
        return fields, path.read_bytes()


def encoded(*fields):
    return urllib3.encode_multipart_formdata(fields, BOUNDARY)[0]


@given(st.lists(NEAR_MISSES).map(b"".join), st.integers(1, 60))
def test_it_may_arrive_in_any_pieces(data, piece_bytes):
    body = encoded(("prompt", "é\r\n--"), ("file", ("a b.wav", data)), ("kinds[]", "a"), ("kinds[]", "b"), ("no", ""))
    expected = {"prompt": "é\r\n--", "kinds": ["a", "b"], "no": None}, data
    assert read(body, piece_bytes) == read(b"a preamble\r\n" + body + b"an epilogue", piece_bytes) == expected


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (encoded(FILE)[:-9], "cut short"),
        (b"", "cut short"),
        (encoded(("file", "a.wav")), "file is text, and must be an upload"),
        (encoded(("audio", ("a.wav", "abc"))), "audio is an upload; a recording goes in the field file"),
        (encoded(("model", "a")), "file is missing"),
        (encoded(FILE, FILE), "file is given twice"),
        (encoded(("model", "a"), ("model", "b"), FILE), "model is given twice"),
        (encoded(("prompt", b"\xff"), FILE), "prompt is not UTF-8"),
        (encoded(("audio", bytes(2**17))), "over 64 KiB outside its field file"),
        (b"--edge\r\n" + bytes(2**17), "the form is malformed"),
        (b"--edge\r\nContent-Type: audio/wav\r\n\r\nabc\r\n--edge--", "has no name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_form_is_refused(body, cause):
    with pytest.raises(ApiError, match=cause) as caught:
        read(body)
    assert caught.value.status == 400
