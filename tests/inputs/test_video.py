"""Video in any form is the same frames."""

import base64
import io
import multiprocessing
import os
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
import torch
from PIL import Image
from transformers.video_utils import VideoMetadata

from tests.support.asking import SPEECH, film
from tests.support.media_files import LOSSLESS, animation_file, image_file, video_file
from tpu_mm.config.options import Config
from tpu_mm.inputs.base import MediaLimits
from tpu_mm.inputs.fetch import read_url
from tpu_mm.inputs.video import load_video

FRAMES = film("cat", 9, (96, 64))[0]


def seen(source, indices=None):
    video = load_video(source, "video 1")
    return video, video.frames(range(video.num_frames) if indices is None else indices)


def test_a_process_can_fork_after_another_thread_has_read_a_video():
    with ThreadPoolExecutor(1) as threads, warnings.catch_warnings(action="ignore"):  # JAX warns of the fork
        threads.submit(lambda video: list(seen(video)[1]), video_file(FRAMES, 2)).result()
        child = multiprocessing.get_context("fork").Process(target=os._exit, args=[0])
        child.start()
        child.join(30)
        child.kill()
    assert child.exitcode == 0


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
        ("avi", "libx264", "yuv420p"),  # it has no times for frames that are stored out of order
        ("flv", "flv", "yuv420p"),
        ("asf", "wmv2", "yuv420p"),
    ],
)
def test_a_file_shows_its_frames(container, codec, pixels, tmp_path):
    (path := tmp_path / "clip").write_bytes(video_file(FRAMES, 10, container, codec, pixels))
    video, frames = seen(path, [0, 3, 3, 8])
    assert (video.num_frames, video.size, video.metadata["fps"], video.metadata["duration"]) == (9, (64, 96), 10, 0.9)
    assert nearest(frames) == [0, 3, 3, 8]
    assert seen(path.read_bytes())[0].digest() == video.digest()


def on_show(source, seconds):
    """The video's duration, and which of FRAMES it shows at each of these times."""
    video = load_video(source, "video 1")
    return video.metadata["duration"], nearest(video.frames([int(time * video.metadata["fps"]) for time in seconds]))


CODINGS = {
    "MP4": {},  # its frames are stored out of order
    "MOV": LOSSLESS,
    "WebM": {"container": "webm", "codec": "libvpx-vp9"},
    "MKV": {"container": "matroska"},
    "GIF": {"container": "gif", "codec": "gif", "pixels": "rgb8"},
}


@pytest.mark.parametrize("coding", CODINGS)
def test_slides_are_on_show_for_their_own_time(coding):
    video, frames = seen(video_file(FRAMES[:4], times=[0, 2, 4, 6], end=30, **CODINGS[coding]))
    assert (video.metadata["fps"], video.metadata["duration"]) == (2, 30)
    assert nearest(frames) == [0] * 4 + [1] * 4 + [2] * 4 + [3] * 48


@pytest.mark.parametrize("coding", CODINGS)
def test_a_last_frame_that_is_held_is_seen(coding):
    data = video_file(FRAMES, times=np.arange(9) / 10, end=10, **CODINGS[coding])
    assert on_show(data, [0, 0.45, 0.85, 9.9]) == (10, [0, 4, 8, 8])


def test_frames_at_any_times_are_on_show_until_the_next():
    data = video_file(FRAMES[:5], times=[0, 0.137, 0.291, 3.733, 4.019], end=5)
    assert on_show(data, [0.05, 0.2, 0.35, 3.6, 3.9, 4.9]) == (5, [0, 1, 2, 2, 3, 4])


def test_evenly_held_slides_and_a_single_one_last_their_time():
    assert nearest(seen(video_file(FRAMES[:3], times=[0, 3, 6], end=9))[1]) == [0] * 6 + [1] * 6 + [2] * 6
    assert on_show(video_file(FRAMES[4:5], times=[0], end=7), [0, 6.9]) == (7, [4, 4])


def test_a_cameras_jitter_changes_no_frame():
    times = np.arange(9) / 30 + [0, 0.004, -0.003, 0.002, 0, -0.005, 0.001, 0.003, 0]
    assert nearest(seen(video_file(FRAMES, 30, times=times))[1]) == list(range(9))


def test_the_picture_is_held_while_the_sound_plays():
    data = video_file(FRAMES[:3], times=[2, 2.5, 3], end=3.5, sound=8, **LOSSLESS)
    assert on_show(data, [0, 2.4, 2.6, 7.9]) == (8, [0, 0, 1, 2])


def with_edit(data, start, seconds):
    """An MP4 at 10 frames a second that plays only this part."""
    place = data.index(b"elst") + 12
    offset = int.from_bytes(data[place + 4 : place + 8])
    edit = round(seconds * 1000).to_bytes(4) + (offset + round(start * 10240)).to_bytes(4)
    return data[:place] + edit + data[place + 8 :]


def test_an_edit_list_chooses_the_frames():
    video, frames = seen(with_edit(video_file(FRAMES), 0.3, 0.4))
    assert nearest(frames) == [3, 4, 5, 6] and video.metadata["duration"] == 0.4


def test_recordings_that_were_joined_play_one_after_the_other():
    first, second = (
        video_file(part, 2, "mpegts", mpegts_flags="initial_discontinuity") for part in (FRAMES[:5], FRAMES[5:])
    )
    assert nearest(seen(first + second)[1]) == list(range(9))


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("turn", [0, 90, 180, -90])
def test_rotation_and_mirroring_are_applied(turn, mirror):
    stored = np.rot90(FRAMES[:, :, ::-1] if mirror else FRAMES, -turn // 90, (1, 2))
    np.testing.assert_array_equal(seen(video_file(stored, turn=turn, mirror=mirror, **LOSSLESS))[1], FRAMES)


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
def test_pixels_that_are_not_square_are_stretched_before_the_turn(container):
    turn = 0 if container == "mpegts" else 90
    stored = np.rot90(FRAMES, -turn // 90, (1, 2))[:, :, ::2]
    video, frames = seen(video_file(stored, container=container, turn=turn, tags={"sample_aspect_ratio": 2}))
    assert video.size == (64, 96) and nearest(frames) == list(range(9))


def with_clean_aperture(data, *values):
    """The width, the height, and the offsets from the centre. The MOV's index is at its end, so nothing else moves."""
    box = (40).to_bytes(4) + b"clap" + b"".join(value.to_bytes(4, signed=True) + (1).to_bytes(4) for value in values)
    data, entry = bytearray(data), data.rindex(b"stsd") + 16
    for place in [data.rindex(name) for name in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd")] + [entry]:
        data[place - 4 : place] = (int.from_bytes(data[place - 4 : place]) + len(box)).to_bytes(4)
    return bytes(data[: entry + 82] + box + data[entry + 82 :])


def remuxed(data, container):
    """FFmpeg carries a crop over, in the other container's own form."""
    with av.open(io.BytesIO(data)) as source, av.open(result := io.BytesIO(), "w", container) as file:
        stream = file.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                file.mux(packet)
    return result.getvalue()


def test_a_containers_crop_is_applied():
    whole = video_file(FRAMES, container="mov")
    cropped, expected = with_clean_aperture(whole, 60, 40, -8, 6), seen(whole)[1]
    for data in cropped, remuxed(cropped, "matroska"), remuxed(cropped, "mp4"):
        np.testing.assert_array_equal(seen(data)[1], expected[:, 18:58, 10:70])
    np.testing.assert_array_equal(seen(with_clean_aperture(whole, 600, 40, 0, 0))[1], expected)


def colours_seen(colours, pixels="yuv420p10le", **tags):
    """Each colour is a frame, as it is stored."""
    frames = np.broadcast_to(np.rint(colours * 256).astype(np.uint16)[:, None, None], (len(colours), 16, 16, 3))
    return seen(video_file(frames, container="matroska", codec="ffv1", pixels=pixels, tags=tags))[1][:, 8, 8]


COLOURS = np.array([[200, 40, 40], [40, 180, 60], [50, 70, 210], [128, 128, 128], [224, 172, 140], [20, 20, 20]])
LIGHT = ((COLOURS / 255 + 0.055) / 1.055) ** 2.4
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])  # ITU-R BT.2087
WIDE = {"colorspace": 9, "color_primaries": 9}


def pq(nits):
    power = (nits / 10000) ** (2610 / 16384)
    return 255 * ((3424 + 2413 * 32 * power) / (4096 + 2392 * 32 * power)) ** (2523 / 32)


def hlg(nits):
    scene = nits / 1000 * (nits / 1000 @ [0.2627, 0.6780, 0.0593])[:, None] ** (-1 / 6)
    bright = 0.17883277 * np.log(np.maximum(12 * scene, 1) - 0.28466892) + 0.55991073
    return 255 * np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


@pytest.mark.parametrize(
    ("stored", "tags"),
    [
        pytest.param(COLOURS, {"colorspace": 1, "color_primaries": 1, "color_trc": 1}, id="BT.709"),
        pytest.param(COLOURS, {"colorspace": 1, "color_range": 2}, id="full range"),
        pytest.param(255 * (1.055 * (LIGHT @ TO_BT2020.T) ** (1 / 2.4) - 0.055), WIDE, id="BT.2020"),
        pytest.param(255 * LIGHT ** (1 / 2.8), {"color_trc": 5}, id="gamma 2.8"),
        pytest.param(pq(203 * LIGHT @ TO_BT2020.T), WIDE | {"color_trc": 16}, id="PQ"),
        pytest.param(hlg(203 * LIGHT @ TO_BT2020.T), WIDE | {"color_trc": 18}, id="HLG"),
    ],
)
def test_any_colour_space_gives_the_same_colours(stored, tags):
    # Half a level of 8-bit PQ is 2% of the light, and a strong colour's weak channel is a difference of two such.
    np.testing.assert_allclose(colours_seen(stored, **tags), COLOURS, atol=10 if tags.get("color_trc") == 16 else 7)


@pytest.mark.parametrize(("encode", "transfer"), [(pq, 16), (hlg, 18)])
def test_hdr_highlights_stay_apart_and_keep_their_hue(encode, transfer):
    nits = np.array([[1, 1, 1], [1.5, 1.5, 1.5], [4.5, 4.5, 4.5], [3, 0.6, 0.1]]) * 203 @ TO_BT2020.T
    *whites, orange = colours_seen(encode(nits), color_trc=transfer, **WIDE).astype(int)
    assert 235 < whites[0][1] < whites[1][1] < whites[2][1]
    np.testing.assert_allclose(orange, [253, 122, 51], atol=10)


@pytest.mark.parametrize(
    ("container", "codec", "pixels"),
    [("webm", "libvpx-vp9", "yuva420p"), ("mov", "qtrle", "argb"), ("mov", "prores_ks", "yuva444p10le")],
)
def test_a_videos_transparency_goes_on_white(container, codec, pixels):
    frames = np.zeros((3, 48, 16, 4), np.uint8)
    frames[:, 16:32, :, 3], frames[:, 32:, :, 3] = 128, 255
    shown = seen(video_file(frames, 10, container, codec, pixels, turn=90))[1]
    np.testing.assert_allclose(shown[:, 8, 8::16, 0], [[255, 127, 0]] * 3, atol=3)


@pytest.mark.parametrize("kind", ["WEBP", "PNG", "AVIF", "GIF"])
def test_any_animation_is_a_video(kind, tmp_path):
    (path := tmp_path / "clip").write_bytes(animation_file(FRAMES[::4], kind, duration=[500, 1000, 2000]))
    for source in path, path.read_bytes(), Image.open(io.BytesIO(path.read_bytes())):
        video, frames = seen(source)
        assert video.metadata["fps"] == 2 and nearest(frames) == [0, 4, 4, 8, 8, 8, 8]


def test_an_apngs_stand_in_is_no_frame():
    assert nearest(seen(animation_file(FRAMES[:3], "PNG", duration=500, default_image=True))[1]) == [1, 2]


def jpeg_list(files):
    return read_url("data:video/jpeg;base64," + b",".join(map(base64.b64encode, files)).decode(), "video 1", Config())


JPEGS = [image_file(Image.fromarray(frame), "JPEG") for frame in FRAMES]


def test_a_list_of_jpegs_and_a_tiffs_pages_are_frames_that_are_all_used():
    for source in jpeg_list(JPEGS), animation_file(FRAMES, "TIFF"):
        video, frames = seen(source)
        assert nearest(frames) == list(range(9)) and not video.metadata.get("do_sample_frames")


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
        (video_file(FRAMES, 10, "flv", "flv")[:-400], "cut short"),
        (video_file(FRAMES, 10, "asf", "wmv2")[:-4000], "cut short"),
        (animation_file(FRAMES, "WEBP")[:-400], "cut short"),
        (animation_file(FRAMES, "PNG")[:-400], "cut short"),
        (jpeg_list([JPEGS[0][:-99], JPEGS[1]]), "cut short"),
        (jpeg_list([JPEGS[0], image_file(Image.new("L", (8, 8)), "JPEG")]), "differ in size"),
        (jpeg_list([JPEGS[0], b"%!PS-Adobe-3.0"]), "PostScript is not supported"),
        (SPEECH, "it has no video"),
        ("clip.mp4", "it is a str"),
        (FRAMES[0], r"must be \[frames, height, width, 3\], not \[64, 96, 3\]"),
        (FRAMES[:0], "no frames"),
        (FRAMES / 255, "must be uint8"),
        (FRAMES / FRAMES.max() * 1.02, "go from .* to 1.02; for floats from 0 to 1"),
        (FRAMES / FRAMES.max() * 3, "for floats from 0 to 1"),
        (animation_file([FRAMES[0], FRAMES[0, :9]], "TIFF"), "96x64 and 96x9; pass each as an image"),
        (video_file(FRAMES) * 2, "several files joined"),
        (video_file(FRAMES, 10, "webm", "libvpx-vp9") * 2, "several files joined"),
        (video_file(FRAMES, 10, "avi", "mpeg4") * 2, "several files joined"),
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
@pytest.mark.parametrize(
    "data", [video_file(FRAMES, 1), animation_file(FRAMES, "WEBP", duration=1000)], ids=["MP4", "WebP"]
)
def test_a_file_over_a_limit_is_named(data, limits, message):
    assert len(load_video(data, "video 1", MediaLimits(96 * 64, 9, 3 * 96 * 64)).frames([0, 4, 8])) == 3
    with pytest.raises(ValueError, match=f"^cannot read video 1: .*{message}"):
        load_video(data, "video 1", MediaLimits(**limits)).frames([0, 4, 8])


def test_a_recording_that_begins_between_key_frames_starts_at_the_next():
    with av.open(data := io.BytesIO(), "w", "matroska") as file:
        stream = file.add_stream("libx264", 10, {"x264-params": "keyint=4:scenecut=0:bframes=0"}, width=96, height=64)
        packets = [packet for x in FRAMES for packet in stream.encode(av.VideoFrame.from_ndarray(x, "rgb24"))]
        file.mux([*packets, *stream.encode()][1:])
    assert nearest(seen(data.getvalue())[1]) == [4, 5, 6, 7, 8]


def test_what_no_frame_of_a_webp_covers_is_white():
    frames = np.zeros((2, 16, 16, 4), np.uint8)
    frames[0, 4:8, 4:8, 3] = frames[1, 4:8, 6:10, 3] = 255
    data = bytearray(animation_file(frames, "WEBP", duration=500, lossless=True))
    data[20] &= ~0x10  # the flag for alpha, which an encoder leaves out if each frame is opaque
    np.testing.assert_array_equal(seen(bytes(data))[1][..., 0], 255 - frames[..., 3])


def test_a_picture_that_turns_to_portrait_midway_keeps_its_shape():
    data = b"".join(video_file(np.full((3, *size, 3), 255, np.uint8), 10, "h264") for size in [(32, 64), (64, 32)])
    is_lit = seen(data)[1][..., 0] > 128
    assert is_lit[0].all() and is_lit[-1, :, 24:40].all() and is_lit[-1].sum() == 32 * 16


def test_a_picture_whose_pixels_widen_midway_still_fills_the_frame():
    white = np.full((3, 32, 64, 3), 255, np.uint8)
    data = video_file(white, 10, "h264") + video_file(white[:, :, ::2], 10, "h264", tags={"sample_aspect_ratio": 2})
    assert seen(data)[1].min() > 128


@pytest.mark.parametrize(
    ("container", "codec"), [("avi", "mpeg4"), ("flv", "flv"), ("flv", "libx264"), ("asf", "wmv2")]
)
def test_avi_flv_and_wmv_hold_their_last_frame(container, codec):
    data = video_file(FRAMES[:4], container=container, codec=codec, times=[0, 2, 4, 6], end=10)
    assert on_show(data, [0, 5.9, 6, 9.9]) == (10, [0, 2, 3, 3])


@pytest.mark.parametrize("start", [0, 3600])
def test_joined_mpeg_ts_recordings_keep_their_frames_times(start):
    first = video_file(FRAMES[:4], 1, "mpegts", times=[0, 2, 4, 6])
    second = video_file(FRAMES[4:], 1, "mpegts", times=start + np.arange(5))
    assert on_show(first + second, [0, 2.5, 7.5, 8, 9.5, 12])[1] == [0, 1, 3, 4, 5, 8]


def test_an_mpeg_ts_that_lost_part_of_a_frame_is_refused():
    noise = np.random.default_rng(0).integers(0, 256, (12, 64, 96, 3), np.uint8)
    data = video_file(noise, 10, "mpegts", tags={"options": {"x264-params": "scenecut=0"}})
    with pytest.raises(ValueError, match="damaged"):
        seen(data[: 188 * 60] + data[188 * 61 :])


@pytest.mark.parametrize(("height", "matrix"), [(720, "ITU709"), (576, "ITU601")])
def test_video_that_names_no_matrix_has_the_one_that_players_take_for_its_size(height, matrix):
    frame = av.VideoFrame.from_ndarray(np.full((height, 16, 3), COLOURS[1], np.uint8), "rgb24")
    planes = frame.reformat(format="yuv420p", dst_colorspace=matrix, dst_color_range=1).to_ndarray()
    with av.open(data := io.BytesIO(), "w", "mp4") as file:
        stream = file.add_stream("libx264", 10, width=16, height=height)
        file.mux([*stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")), *stream.encode()])
    np.testing.assert_allclose(seen(data.getvalue())[1][0, 8, 8], COLOURS[1], atol=4)


@pytest.mark.parametrize("count", [0, 90, 2**30])
def test_a_wrong_count_in_an_avis_header_holds_no_frame(count):
    data = video_file(FRAMES, 10, "avi", "png", "rgb24")
    place = data.index(b"strh") + 40
    np.testing.assert_array_equal(seen(data[:place] + count.to_bytes(4, "little") + data[place + 4 :])[1], FRAMES)
