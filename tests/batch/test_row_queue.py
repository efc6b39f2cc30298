"""How rows are dealt to replicas, and dealt again when one is lost, without Ray."""

import random

import pytest

from tests.support.jobs import many_rows
from tpu_mm.batch.requests import RequestFile, RowResult
from tpu_mm.batch.row_queue import RowQueue


@pytest.fixture
def file_of(tmp_path):
    def write(num_rows):
        path = tmp_path / "in"
        path.write_text(many_rows(num_rows))
        return RequestFile(str(path), 999)

    return write


def answers(rows):
    return [RowResult(row.key, row.custom_id, {}, None) for row in rows]


def test_a_chunk_that_is_dealt_again_has_only_its_unanswered_rows(file_of):
    file = file_of(7)
    rows = list(file.rows())
    queue = RowQueue(file, {rows[0].key}, 3)
    assert queue.take(1, "first") == rows[4:]
    assert queue.take(0, "first") == rows[1:4]
    queue.give(1, answers(rows[4:5]))
    queue.give(1, answers(rows[4:5]))
    assert queue.take(1, "second") == rows[5:]
    assert queue.collect() == answers(rows[4:5])
    assert queue.collect() == []
    queue.give(1, answers(rows[5:]))
    assert queue.take(1, "second") is None
    assert queue.take(2, "second") is None, "the input may have become shorter"


def test_a_row_fails_after_four_losses_of_which_two_were_alone(file_of, log):
    queue = RowQueue(file_of(40), set(), 40)
    group_sizes = []
    for replica in "abcd":
        while (rows := queue.take(0, replica))[0].custom_id != "r0":
            queue.give(0, answers(rows))
        group_sizes.append(len(rows))
    while rows := queue.take(0, "e"):
        queue.give(0, answers(rows))
    assert group_sizes == [40, 16, 1, 1]
    results = queue.collect()
    (error,) = [result.error for result in results if result.error]
    assert len(results) == 40
    assert error["code"] == "replica_lost"
    assert error["message"].startswith("line 1: a replica was lost each of the 4 times")
    assert log.messages[0] == "a replica was lost before it had answered 40 row(s)"


def test_retried_rows_have_their_replica_to_themselves(file_of):
    queue = RowQueue(file_of(8), set(), 2)
    lost = queue.take(0, "lost")
    new = queue.take(1, "replacement")
    assert queue.take(0, "replacement") == []
    queue.give(1, answers(new))
    assert queue.take(2, "replacement") == [], "new rows must not starve the retried ones"
    assert queue.take(0, "replacement") == lost
    assert queue.take(2, "replacement") == []
    assert len(queue.take(3, "another")) == 2
    queue.give(0, answers(lost))
    assert len(queue.take(2, "replacement")) == 2


def test_rows_that_only_waited_on_a_lost_replica_run_as_new_ones(file_of):
    queue = RowQueue(file_of(40), set(), 20)
    queue.take(0, "first")
    queue.take(0, "second")
    assert queue.take(1, "second") == []
    assert len(queue.take(1, "third")) == 20


@pytest.mark.parametrize("seed", range(20))
def test_only_the_rows_that_kill_fail_in_any_order_of_events(seed, file_of):
    """One replica at a time holds two chunks, and dies when it gets to a fatal row."""
    chance = random.Random(seed)
    queue = RowQueue(file_of(120), set(), 30)
    fatal = {f"r{number}" for number in chance.sample(range(120), 3)}
    chunks = [0, 1, 2, 3]
    running = {}
    num_deaths = 0
    while chunks:
        chunk = chance.choice(chunks[:2])
        if rows := running.get(chunk):
            row = rows.pop(chance.randrange(len(rows)))
            if row.custom_id in fatal:
                num_deaths += 1
                running = {}
            else:
                queue.give(chunk, answers([row]))
        else:
            running[chunk] = queue.take(chunk, f"replica {num_deaths}")
            if running[chunk] is None:
                chunks.remove(chunk)
    results = queue.collect()
    assert len(results) == len({result.key for result in results}) == 120
    assert {result.custom_id for result in results if result.error} == fatal
    assert num_deaths <= 4 * len(fatal)
