"""A file as people have it gets the answer of its clean twin, and a bad one is named."""

import base64
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import av
import numpy as np
import openai
import pillow_heif
import pytest
import soxr
from PIL import Image

from tests.support.asking import NOISE, film, photo, sound
from tests.support.media_files import LOSSLESS, animation_file, audio_file, image_file, video_file
from tests.support.servers import data_url, part, says, until

pillow_heif.register_heif_opener()

CLEAN = photo("cat", (48, 32))
GREY, PALETTE, PNG = CLEAN.convert("L"), CLEAN.quantize(16), image_file(CLEAN)
FRAMES = film("coffee", 6, (64, 48))[0]
SPEECH = np.rint(sound(1, 0.5)[0] * 127) / 128  # every depth holds these exactly
TURNED = Image.Exif()
TURNED[0x0112] = 6


def assert_twins(server, modality, given, twin):
    assert server.impression(part(modality, given)) == pytest.approx(server.impression(part(modality, twin)), abs=NOISE)


def shown(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def lossy(kind, image=CLEAN):
    return (data := image_file(image, kind)), shown(data)


def holed(colour):
    (image := CLEAN.convert("RGBA")).paste(colour, (0, 0, 20, 20))
    return image


IMAGES = {
    "EXIF": (image_file(CLEAN.rotate(90, expand=True), exif=TURNED), CLEAN),
    "alpha": (image_file(holed((9, 9, 9, 0))), holed("white")),
    "tRNS": (image_file(holed((1, 2, 3)).convert("RGB"), transparency=(1, 2, 3)), holed("white")),
    "palette": (image_file(PALETTE), PALETTE),
    "grey": (image_file(GREY), GREY),
    "16-bit": (image_file(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
    "CMYK": (image_file(CLEAN.convert("CMYK"), "TIFF"), CLEAN),
    "CMYK JPEG": lossy("JPEG", CLEAN.convert("CMYK")),
    "WebP": (image_file(CLEAN, "WEBP", lossless=True), CLEAN),
    "GIF": (image_file(PALETTE, "GIF"), PALETTE),
    **{kind: (image_file(CLEAN, kind), CLEAN) for kind in ("BMP", "TIFF")},
    **{kind: lossy(kind) for kind in ("JPEG", "AVIF", "HEIF")},
    **{str(size): (image_file(CLEAN.resize(size), "BMP"), CLEAN.resize(size)) for size in [(1, 1), (300, 3), (3, 300)]},
    "wrong type": (data_url(PNG, "image/jpeg"), CLEAN),
    "parameters": (data_url(PNG, "video/webm;codecs=vp8,opus;name=a b.png"), CLEAN),
    "line breaks": ("data:image/png;base64," + base64.encodebytes(PNG).decode().replace("\n", "\r\n"), CLEAN),
    "URL-safe, unpadded": (
        "data:;base64," + base64.urlsafe_b64encode(PNG + b"\0"[: 1 - len(PNG) % 3]).decode().rstrip("="),
        CLEAN,
    ),
    "percent-encoded": ("data:image/png," + quote(PNG), CLEAN),
}


@pytest.mark.parametrize("name", IMAGES)
def test_an_image(name, seer):
    assert_twins(seer, "image", IMAGES[name][0], image_file(IMAGES[name][1].convert("RGB")))


def test_another_image_gets_another_answer(seer):
    with pytest.raises(AssertionError):
        assert_twins(seer, "image", PNG, image_file(holed("white")))


def played(data):
    with av.open(io.BytesIO(data)) as file:
        return video_file([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)], 2, **LOSSLESS)


def miscounted(data, count):
    place = data.index(b"strh") + 40  # where an AVI has its stream's count of frames
    return data[:place] + count.to_bytes(4, "little") + data[place + 4 :]


STEADY, AVI = video_file(FRAMES, 2, **LOSSLESS), video_file(FRAMES, 2, "avi", "png", "rgb24")
CODED = {
    "MP4": video_file(FRAMES, 2),
    "WebM": video_file(FRAMES, 2, "webm", "libvpx-vp9"),
    "GIF": video_file(FRAMES, 2, "gif", "gif", "rgb8"),
}
VIDEOS = {
    **{name: (data, played(data)) for name, data in CODED.items()},
    "turned MOV": (video_file(np.rot90(FRAMES, -1, (1, 2)), 2, turn=90, **LOSSLESS), STEADY),
    "variable rate": (
        video_file(FRAMES, 2, times=[0, 0.1, 0.2, 1.5, 2, 2.5], **LOSSLESS),
        video_file(FRAMES[[0, 2, 2, 3, 4, 5]], 2, **LOSSLESS),
    ),
    "slides": (
        video_file(FRAMES[:3], times=[0, 1, 2], end=6, **LOSSLESS),
        video_file(FRAMES[[0, 0, 1, 1] + [2] * 8], 2, **LOSSLESS),
    ),
    "WebP": (animation_file(FRAMES, "WEBP", duration=500, lossless=True), STEADY),
    "no count": (miscounted(AVI, 0), STEADY),
    "wrong count": (miscounted(AVI, 900), STEADY),
    "one frame": (video_file(FRAMES[:1], 2, "avi", "png", "rgb24"), video_file(FRAMES[:1], 2, **LOSSLESS)),
}


@pytest.mark.parametrize("name", VIDEOS)
def test_a_video(name, seer):
    assert_twins(seer, "video", *VIDEOS[name])


def heard(data):
    with av.open(io.BytesIO(data)) as file:
        frames = list(file.decode(audio=0))
    return np.concatenate([frame.to_ndarray()[0] for frame in frames]), frames[0].sample_rate


PACKED = {"MP3": ("mp3", "libmp3lame"), "OGG": ("ogg", "libopus"), "M4A": ("ipod", "aac"), "WebM": ("webm", "libopus")}
PACKED = {name: audio_file(SPEECH, 48000, *form) for name, form in PACKED.items()}
SOUNDS = {
    **{codec: (audio_file(SPEECH, 16000, "wav", f"pcm_{codec}"), SPEECH) for codec in ("u8", "s16le", "s24le")},
    "FLAC": (audio_file(SPEECH, 16000, "flac", "flac"), SPEECH),
    **{name: (data, soxr.resample(*heard(data), 16000)) for name, data in PACKED.items()},
    "11,025 Hz": (audio_file(SPEECH, 11025), soxr.resample(SPEECH, 11025, 16000)),
    "six channels": (audio_file([SPEECH, SPEECH / 2] * 3, 16000), SPEECH * 0.75),
    "inverted channel": (audio_file([SPEECH, -SPEECH], 16000), SPEECH),
    "bare PCM": (data_url(audio_file(SPEECH, 16000, "s16le", "pcm_s16le"), "audio/pcm;rate=16000"), SPEECH),
    "one sample": (audio_file(SPEECH[900:901], 16000, "wav", "pcm_s16le"), SPEECH[900:901]),
}


@pytest.mark.parametrize("name", SOUNDS)
def test_a_sound(name, hearer):
    assert_twins(hearer, "audio", SOUNDS[name][0], audio_file(SOUNDS[name][1], 16000))


def test_input_audio_is_read_whatever_its_format_says(hearer):
    data = SOUNDS["FLAC"][0]
    given = {"type": "input_audio", "input_audio": {"data": base64.b64encode(data).decode(), "format": "wav"}}
    assert hearer.impression(given) == pytest.approx(hearer.impression(part("audio", data)), abs=NOISE)
    assert hearer.chat(says(given)).usage.prompt_tokens_details.audio_tokens == 25


WHOLE = {f"image {name}": IMAGES[name][0] for name in ("grey", "JPEG", "WebP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")}
WHOLE |= {f"video {name}": data for name, data in (CODED | {"MOV": STEADY, "AVI": AVI}).items()}
WHOLE |= {f"audio {name}": SOUNDS[name][0] for name in ("s16le", "FLAC", *PACKED)}
BAD = {name: data[: len(data) * 2 // 3] for name, data in WHOLE.items()}
BAD |= {
    f"{kind} {name}": data
    for kind in ("image", "video", "audio")
    for name, data in [("empty", b""), ("text", b"<p>Hi</p>" * 99)]
}


@pytest.mark.parametrize("name", BAD)
def test_a_cut_empty_or_foreign_file_is_named_and_never_quoted(name, seer, hearer):
    server = hearer if (kind := name.split()[0]) == "audio" else seer
    good = {"image": PNG, "video": STEADY, "audio": SOUNDS["FLAC"][0]}[kind]
    with pytest.raises(openai.BadRequestError, match=f"cannot read {kind} 2: .*(cut short|empty)") as caught:
        server.chat(says(part(kind, good), part(kind, BAD[name])))
    assert len(caught.value.body["message"]) < 150
    assert data_url(BAD[name] or b"x" * 30).partition(",")[2][:16] not in server.host.err + caught.value.message


def test_limits_are_checked_before_decoding(seer, hearer):
    bitmap = image_file(CLEAN, "BMP")
    huge = bitmap[:18] + (20000).to_bytes(4, "little") * 2 + bitmap[26:]  # only its header says so
    cases = [
        (seer, [part("image", huge)], "over the limit of 268,435,456 pixels"),
        (seer, [part("video", video_file(FRAMES[:2], 1, times=[0, 15000]))], "over the limit of 14,400 s"),
        (seer, [part("image", image_file(CLEAN, "EPS"))], "PostScript is not supported"),
        (hearer, [part("audio", audio_file(np.zeros(21 * 8000), 8000, "flac", "flac"))], "over the limit of 20 s"),
        (hearer, [part("audio", b"")] * 3, "--limit-mm-per-prompt allows 2"),
    ]
    for server, parts, message in cases:
        with pytest.raises(openai.BadRequestError, match=message):
            server.chat(says(*parts))
    answer = hearer.request("/v1/chat/completions", b" " * (2**21 + 1))
    assert answer.status == 413 and "--max-body-bytes" in answer.json()["error"]["message"]


@pytest.mark.slow
def test_a_200_megapixel_photo_passes_and_holds_up_no_other(seer):
    large = part("image", image_file(Image.new("RGB", (16320, 12240), "teal"), "JPEG"))
    with ThreadPoolExecutor(1) as threads:
        answer, others = threads.submit(seer.chat, says(large)), 0
        while not answer.done():
            others += seer.chat(says(part("image", PNG))).usage.completion_tokens > 0
    assert answer.result().usage.prompt_tokens_details.image_tokens > 0 and others > 3


@pytest.fixture
def web():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked.append(self.path)
            if self.path == "/slow":
                self.server.go_on.wait()
            self.send_response(302 if self.path == "/away" else 200)
            self.send_header("Location", f"http://localhost:{self.server.server_port}/private")
            self.end_headers()
            self.wfile.write(PNG)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.go_on, server.url = [], threading.Event(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.go_on.set()
        server.shutdown()


def test_slow_urls_hold_up_no_other(seer, web):
    with ThreadPoolExecutor(20) as threads:
        slow = []
        for count in range(1, 21):
            slow.append(threads.submit(seer.chat, says(part("image", f"{web.url}/slow"))))
            until(lambda count=count: len(web.asked) == count)
        assert_twins(seer, "image", f"{web.url}/cat.png", PNG)
        assert not any(each.done() for each in slow)
        web.go_on.set()
    assert len({each.result().usage.prompt_tokens for each in slow}) == 1


def test_only_allowed_hosts_and_folders_are_read(seer, hearer, web, media_folder):
    (path := media_folder / "a cat.png").write_bytes(PNG)
    assert_twins(seer, "image", path.as_uri(), PNG)
    for server, given, message in [
        (hearer, part("audio", f"{web.url}/private"), "is not a public address"),
        (hearer, part("audio", path.as_uri()), "is not under --allowed-local-media-path"),
        (seer, part("image", f"{web.url}/away"), "localhost is not in --allowed-media-domains"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            server.chat(says(given))
    assert web.asked == ["/away"]


def test_a_model_that_only_chats_about_audio_transcribes_nothing(hearer):
    with pytest.raises(openai.BadRequestError, match="is not a speech model"):
        hearer.client.audio.transcriptions.create(model=hearer.model, file=b"RIFF")
