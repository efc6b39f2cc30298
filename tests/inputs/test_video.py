"""Video in any form is the same frames."""

import io
import tracemalloc

import av
import numpy as np
import pytest
import torch
from PIL import Image
from transformers.video_utils import VideoMetadata

from tests.support.asking import SPEECH, film
from tests.support.media_files import LOSSLESS, video_file
from tpu_mm.inputs.limits import MediaLimits
from tpu_mm.inputs.video import load_video

FRAMES = film("cat", 9, (96, 64))[0]


def seen(source, indices=None):
    video = load_video(source, "video 1")
    return video, video.frames(range(video.count) if indices is None else indices)


def nearest(frames):
    """Which of FRAMES each one is, lossy or not."""
    return [int(np.abs(FRAMES - frame.astype(float)).mean((1, 2, 3)).argmin()) for frame in frames]


@pytest.mark.parametrize(
    ("container", "codec", "pixels"),
    [
        ("mp4", "libx264", "yuv420p"),
        ("mov", "libx265", "yuv420p10le"),
        ("webm", "libvpx-vp9", "yuv420p"),  # its header has no count
        ("avi", "mpeg4", "yuv420p"),
        ("mpegts", "libx264", "yuv420p"),  # its clock does not start at 0
        ("gif", "gif", "rgb8"),
    ],
)
def test_a_file_shows_its_frames(container, codec, pixels, tmp_path):
    (path := tmp_path / "clip").write_bytes(video_file(FRAMES, 10, container, codec, pixels))
    video, frames = seen(path, [0, 3, 3, 8])
    assert (video.count, video.size, video.metadata["fps"], video.metadata["duration"]) == (9, (64, 96), 10, 0.9)
    assert nearest(frames) == [0, 3, 3, 8]
    assert seen(path.read_bytes())[0].digest == video.digest


@pytest.mark.parametrize("turn", [90, 180, -90])
def test_rotation_is_applied(turn):
    stored = np.rot90(FRAMES, -turn // 90, (1, 2))
    video, frames = seen(video_file(stored, turn=turn, **LOSSLESS))
    np.testing.assert_array_equal(frames, FRAMES)
    assert video.digest != seen(video_file(stored, **LOSSLESS))[0].digest


def test_a_variable_rate_is_evened_out():
    video, frames = seen(video_file(FRAMES[:5], times=[0, 0.1, 0.2, 0.3, 4], **LOSSLESS))
    assert video.metadata["fps"] == pytest.approx(1) and nearest(frames) == [0, 3, 3, 3, 4]


def test_transparency_goes_on_white():
    stills, data = [Image.new("RGBA", (8, 8), (0, 0, 0, 0)) for _ in range(2)], io.BytesIO()
    stills[1].putpixel((0, 0), (255, 0, 0, 255))
    stills[0].save(data, "GIF", save_all=True, append_images=stills[1:], duration=100)
    assert seen(data.getvalue())[1][1, 0, :2].tolist() == [[255, 0, 0], [255, 255, 255]]


def test_only_the_wanted_frames_take_memory():
    video = load_video(video_file(np.zeros((300, 128, 128, 3), np.uint8)), "video 1")
    tracemalloc.start()
    frames = video.frames([0, 150, 299])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert frames.nbytes < peak < 10 * frames.nbytes


def test_every_form_of_frames():
    channels_first = torch.from_numpy(FRAMES).permute(0, 3, 1, 2)
    sources = list(FRAMES), list(map(Image.fromarray, FRAMES)), channels_first, channels_first.float(), (FRAMES, None)
    for source in *sources, (FRAMES, {"fps": 2, "video_backend": "opencv"}):
        np.testing.assert_array_equal(seen(source)[1], FRAMES)


@pytest.mark.parametrize(
    "metadata",
    [
        {"fps": 30, "frames_indices": [0, 150, 300, 450]},
        {"fps": 30, "total_num_frames": 600},
        {"fps": 30, "duration": 20},
        {"duration": 20},
        VideoMetadata(600, 30, duration=20),
    ],
)
def test_metadata_in_any_form_gives_the_same_times(metadata):
    known = seen((FRAMES[:4], metadata))[0].metadata
    times = np.array([*known["frames_indices"], known["total_num_frames"]]) / known["fps"]
    assert times.tolist() == [0, 5, 10, 15, 20]


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp4").write_bytes(video_file(FRAMES))
    with pytest.raises(ValueError, match="not in a known video format"):
        seen(b"ffconcat version 1.0\nfile other.mp4\n")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "empty, cut short, or not in a known video format"),
        (video_file(FRAMES)[:2000], "cut short"),
        (video_file(FRAMES, movflags="frag_keyframe+empty_moov")[:-400], "cut short"),
        (SPEECH, "it has no video"),
        ("clip.mp4", "it is a str"),
        (FRAMES[0], r"must be \[frames, height, width, 3\], not \[64, 96, 3\]"),
        (FRAMES[:0], "no frames"),
        (FRAMES / 255, "must be uint8"),
        ([FRAMES[0], FRAMES[0, :9]], "differ in size"),
        ((FRAMES, {"fsp": 2}), "unknown field fsp; did you mean fps?"),
        ((FRAMES, {"fps": 0}), "fps in its metadata must be a number above 0"),
        ((FRAMES, {"frames_indices": [0, 1]}), "an index for each of its 9 frames"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_video_is_named(source, message):
    with pytest.raises(ValueError, match=f"^cannot read (frame 1 of )?video 1: .*{message}"):
        seen(source)


def test_open_lengths_and_bytes_after_the_end_are_no_cut():
    gif, live = video_file(FRAMES, 10, "gif", "gif", "rgb8"), video_file(FRAMES, 10, "webm", "libvpx-vp9", live="1")
    for data in (gif[:-1], gif + b"\0" * 9, live, video_file(FRAMES) + b"\xff\xff\xff\xffSEFT"):
        assert nearest(seen(data)[1]) == list(range(9))


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"pixels": 96 * 64 - 1}, "it is 96x64, over the limit of 6,143 pixels"),
        ({"seconds": 8}, "over the limit of 8 s"),
        ({"video_pixels": 3 * 96 * 64 - 1}, "3 frames of 96x64 are over the limit"),
    ],
)
def test_a_file_over_a_limit_is_named(limits, message):
    data = video_file(FRAMES, 1)
    assert len(load_video(data, "video 1", MediaLimits(96 * 64, 9, 3 * 96 * 64)).frames([0, 4, 8])) == 3
    with pytest.raises(ValueError, match=f"^cannot read video 1: .*{message}"):
        load_video(data, "video 1", MediaLimits(**limits)).frames([0, 4, 8])


def test_a_recording_that_begins_between_key_frames_starts_at_the_next():
    with av.open(data := io.BytesIO(), "w", "matroska") as file:
        stream = file.add_stream("libx264", 10, {"x264-params": "keyint=4:scenecut=0:bframes=0"}, width=96, height=64)
        packets = [packet for x in FRAMES for packet in stream.encode(av.VideoFrame.from_ndarray(x, "rgb24"))]
        file.mux([*packets, *stream.encode()][1:])
    assert nearest(seen(data.getvalue())[1]) == [4, 5, 6, 7, 8]
