"""When a step counts as hung, on a clock that the test sets. test_failure.py has real hosts."""

from types import SimpleNamespace

import pytest

from tpu_mm.distributed.group import Progress, StallDetector

IDLE = Progress(num_launches=4)
BEHIND = Progress(num_launches=4, busy=True)
WAITING = Progress(num_launches=5, busy=True)


@pytest.fixture
def culprits_at(monkeypatch):
    """Of a stall of 8 seconds."""
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("tpu_mm.distributed.group.time", clock)
    stall = StallDetector(8)

    def look(now, *snapshots):
        clock.monotonic = lambda: now
        return stall.culprits(dict(enumerate(snapshots)))

    return look


@pytest.mark.parametrize(
    ("snapshots", "culprits"),
    [
        ((BEHIND, WAITING, WAITING), [0]),
        ((WAITING, WAITING, BEHIND), [2]),
        ((WAITING, IDLE, IDLE), [1, 2]),
        ((IDLE, BEHIND), [1]),
        ((WAITING, WAITING), [0, 1]),
    ],
)
def test_the_hosts_that_hold_up_a_step_are_named_once_the_time_is_up(snapshots, culprits, culprits_at):
    assert [culprits_at(now, *snapshots) for now in (1, 8.9, 9)] == [[], [], culprits]


def test_idle_hosts_never_hang_and_their_wait_does_not_count(culprits_at):
    assert [culprits_at(now, IDLE, IDLE) for now in (0, 10**6)] == [[], []]
    assert culprits_at(10**6 + 7, WAITING, IDLE) == []


def test_any_hosts_progress_starts_the_time_again(culprits_at):
    culprits_at(0, WAITING, Progress(num_launches=3, busy=True))
    assert [culprits_at(now, WAITING, BEHIND) for now in (7, 14, 15)] == [[], [], [1]]
