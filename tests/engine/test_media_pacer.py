"""Slow steps of media leave time for text. The clock is the test's."""

from types import SimpleNamespace

import pytest

from tpu_mm.engine.core import MediaPacer, StepInFlight
from tpu_mm.scheduling.scheduler import MediaShare


@pytest.mark.parametrize(
    ("step_seconds", "later", "has_text", "batches_units", "share"),
    [
        (0.1, 0, True, False, MediaShare.FULL),
        (2, 1, True, False, MediaShare.NONE),
        (2, 1.8, True, False, MediaShare.ONE_UNIT),
        (2, 0, False, False, MediaShare.ONE_UNIT),
        (2, 0, False, True, MediaShare.FULL),
    ],
)
def test_the_share_after_a_step_of_media(step_seconds, later, has_text, batches_units, share, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr("tpu_mm.engine.core.time", clock)
    pacer, step = MediaPacer(batches_units), StepInFlight(None, start_time=10, encodes=True, has_media=True)
    scheduler = SimpleNamespace(has_text_to_run=has_text)
    now = 10 + step_seconds
    pacer.note_done(step)
    now += later
    assert pacer.next_share(scheduler, None) is share
    assert (pacer.next_share(scheduler, step) is MediaShare.NONE) == (step_seconds > 1)
