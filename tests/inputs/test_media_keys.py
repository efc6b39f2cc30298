"""A file is keyed by its bytes, and its frames are chosen by their times. Nothing is compiled."""

import base64
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from tests.support.asking import film, photo, sound
from tests.support.fixtures import SMALL
from tests.support.media_files import LOSSLESS, audio_file, image_file, video_file
from tpu_mm.config.options import Config
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.inputs.base import ItemCache
from tpu_mm.inputs.fetch import read_url
from tpu_mm.inputs.image_files import load_image
from tpu_mm.inputs.video import load_video

FRAMES = film("cat", 4, (56, 56))[0]
FILES = {
    "image": [image_file(photo(name, (56, 56))) for name in ("cat", "coffee")],
    "video": [video_file(frames, **LOSSLESS) for frames in (FRAMES, FRAMES[::-1])],
    "audio": [audio_file(sound(0.5)[0], rate) for rate in (16000, 8000)],
}


@pytest.fixture
def media_for(checkpoint_of):
    def media(modality):
        family = "Qwen2Audio" if modality == "audio" else "Qwen25VL"
        return EngineConfig(load_config({"model": checkpoint_of(family), **SMALL})).mm_processor

    return media


def item_of(media, modality, source):
    (item,) = media.items({modality: [source]})
    return item


def pixels(item):
    return np.concatenate([array.ravel() for unit in item.units for array in unit.kwargs.values()])


def test_videos_that_differ_only_in_their_rotation_have_their_own_items(media_for):
    media, frames = media_for("video"), np.concatenate([0 * FRAMES[:1], FRAMES[1:]])  # it fades in from black
    plain, turned = (item_of(media, "video", video_file(frames, turn=turn, **LOSSLESS)) for turn in (0, 180))
    twin = item_of(media, "video", video_file(np.rot90(frames, 2, (1, 2)), **LOSSLESS))
    assert plain.key != turned.key
    np.testing.assert_array_equal(pixels(turned), pixels(twin))


@pytest.mark.parametrize("modality", FILES)
def test_a_hit_decodes_nothing_and_a_rewritten_file_is_a_miss(modality, media_for, tmp_path, monkeypatch):
    media, (first, second), path = media_for(modality), FILES[modality], tmp_path / "file"
    path.write_bytes(first)
    item = item_of(media, modality, path)
    path.write_bytes(second)
    assert item_of(media, modality, path).key != item.key
    monkeypatch.delattr("av.open")
    monkeypatch.delattr("PIL.Image.open")
    assert item_of(media, modality, first) is item


def test_concurrent_requests_for_one_image_process_it_once(media_for, monkeypatch):
    media = media_for("image")
    decoded = []

    def load_slowly(source, *arguments):
        decoded.append(source)
        time.sleep(0.2)
        return load_image(source, *arguments)

    monkeypatch.setattr("tpu_mm.inputs.image.load_image", load_slowly)
    with ThreadPoolExecutor(6) as threads:
        items = list(threads.map(lambda _: item_of(media, "image", FILES["image"][0]), range(6)))
    assert len(decoded) == 1
    assert all(item is items[0] for item in items)


def test_the_cache_keeps_its_counts_through_a_failure_and_a_reset():
    cache = ItemCache(100)
    with pytest.raises(ZeroDivisionError):
        cache.get(b"key", lambda key: 1 / 0)
    item = cache.get(b"key", lambda key: SimpleNamespace(nbytes=1))
    assert cache.get(b"key", None) is item
    cache.clear()
    assert cache.get(b"key", lambda key: SimpleNamespace(nbytes=101)).nbytes == 101
    assert (cache.stats.queries, cache.stats.hits) == (4, 1)


def test_with_the_cache_off_requests_for_one_item_do_not_wait_for_each_other():
    cache = ItemCache(0)
    both_started = threading.Barrier(2, timeout=10)

    def make_item(key):
        both_started.wait()
        return SimpleNamespace(nbytes=1)

    with ThreadPoolExecutor(2) as threads:
        assert len(list(threads.map(cache.get, [b"key"] * 2, [make_item] * 2))) == 2


def test_a_file_that_changes_while_it_is_read_is_not_kept(media_for, tmp_path, monkeypatch):
    media, (first, second), path = media_for("video"), FILES["video"], tmp_path / "file"
    path.write_bytes(first)

    def load_late(*arguments):
        path.write_bytes(second)
        return load_video(*arguments)

    monkeypatch.setattr("tpu_mm.inputs.video.load_video", load_late)
    with pytest.raises(ValueError, match="cannot read video 1: it changed while it was being read"):
        item_of(media, "video", path)


def test_slides_and_a_list_of_jpegs_give_the_item_of_a_steady_video(media_for):
    media = media_for("video")
    jpegs = [image_file(Image.fromarray(frame), "JPEG") for frame in FRAMES]
    listed = read_url("data:video/jpeg;base64," + b",".join(map(base64.b64encode, jpegs)).decode(), "", Config())
    slides = video_file(FRAMES, times=[0, 2, 4, 6], end=12, **LOSSLESS)
    twins = {listed: load_video(listed, "").frames(range(4)), slides: np.repeat(FRAMES, [4, 4, 4, 12], 0)}
    for data, frames in twins.items():
        item, twin = item_of(media, "video", data), item_of(media, "video", video_file(frames, 2, **LOSSLESS))
        np.testing.assert_array_equal(pixels(item), pixels(twin))
        np.testing.assert_array_equal(item.positions, twin.positions)


@pytest.mark.parametrize(
    ("options", "num_frames"),
    [
        ({"media_io_kwargs": {"video": {"num_frames": 6}}}, 6),
        ({"media_io_kwargs": {"video": {"fps": 1}}}, 8),
        ({"media_io_kwargs": {"video": {"fps": 1, "num_frames": 4}}}, 4),
        ({"media_io_kwargs": {"video": {"num_frames": 6}}, "mm_processor_kwargs": {"fps": 1}}, 8),
    ],
)
def test_media_io_kwargs_choose_a_files_frames_unless_the_processor_options_do(options, num_frames, checkpoint_of):
    media = EngineConfig(load_config({"model": checkpoint_of("Qwen25VL"), **SMALL, **options})).mm_processor
    eight_seconds = video_file(film("cat", 16, (56, 56))[0], 2)
    assert len(item_of(media, "video", eight_seconds).units) == num_frames // 2  # a unit is a pair of frames
