"""Spreads a job over a Ray cluster. Ray Data deals out chunks of rows, and deals a lost replica's again.

Rows and results pass through a desk on this machine, since Ray Data would hand over a chunk's results only at its end.
"""

import itertools
import logging
import os
import socket
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from precompile.errors import PrecompileError, first_line
from tpu_mm.batch.requests import Row, RowResult, absolute
from tpu_mm.batch.result_ids import Contents
from tpu_mm.batch.results import RowSource
from tpu_mm.config.options import Config
from tpu_mm.errors import HostError, OptionError, UserError

if TYPE_CHECKING:
    from tpu_mm.engine.config import EngineConfig

log = logging.getLogger(__name__)

LARGEST_CHUNK = 256
AT_ONCE = 2  # chunks in a replica, so that its engine is full while one ends
POLL_SECONDS = 0.25
PATHS = ("model", "chat_template", "download_dir", "allowed_local_media_path")


class Desk:
    """Holds the rows that are out, and takes each one's first result."""

    def __init__(self, source: RowSource, finished: Collection[str], size: int) -> None:
        self._rows, self._size = (row for row in source.rows() if row.key not in finished), size
        self._out: dict[int, dict[str, Row]] = {}
        self._cut, self._results = 0, list[RowResult]()

    def take(self, chunk: int) -> list[Row]:
        while self._cut <= chunk:
            self._out[self._cut] = {row.key: row for row in itertools.islice(self._rows, self._size)}
            self._cut += 1
        return list(self._out.get(chunk, {}).values())

    def give(self, chunk: int, results: list[RowResult]) -> None:
        waiting = self._out.get(chunk, {})
        self._results += [result for result in results if waiting.pop(result.key, None)]
        if not waiting:
            self._out.pop(chunk, None)

    def collect(self) -> list[RowResult]:
        results, self._results = self._results, []
        return results


class Replica:
    def __init__(self, config: Config, base: str, contents: Contents, desk: Any) -> None:
        from tpu_mm.batch.worker import Worker, checked_setup  # Ray has set this process's chips by now

        self._worker = Worker(checked_setup(config), base, contents)
        self._desk = desk
        log.info("a replica is ready on %s, as process %d", socket.gethostname(), os.getpid())

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        for chunk in batch["id"].tolist():
            for results in filter(None, self._worker.answer(ray.get(self._desk.take.remote(chunk)))):
                ray.get(self._desk.give.remote(chunk, results))
        return batch


def chips_for(replicas: int, nodes: list[int], asked: int | None) -> int:
    """For each replica, from each node's count of TPU chips: as many as leave room for all the replicas."""
    if not any(nodes):
        return 0
    for chips in [asked] if asked else [8, 4, 1]:
        if sum(node // chips for node in nodes) >= replicas:
            return chips
    raise OptionError(f"{replicas} replicas need {asked or 1} TPU chip(s) each, on one node; Ray's nodes have {nodes}")


class Replicas:
    """Engines on a Ray cluster. They do what `LocalEngine` does."""

    def __init__(self, address: str, count: int, config: Config) -> None:
        self._count = count
        self._threads = ThreadPoolExecutor(1)
        # A replica starts in another folder.
        paths = {name: absolute(path) for name in PATHS if os.path.exists(path := getattr(config, name) or "")}
        self._config = replace(config, bundle_dir=absolute(config.bundle_location), **paths)  # type: ignore[arg-type]
        _connect(address)
        try:
            nodes = [int(node["Resources"].get("TPU", 0)) for node in ray.nodes() if node["Alive"]]
            chips = chips_for(count, nodes, config.tensor_parallel_size)
            # A replica takes less than a CPU, or the tasks that feed it might get none.
            self._needs: dict[str, Any] = {"num_cpus": 0.25, "resources": {"TPU": chips} if chips else {}}
            self.contents: Contents = self._once(Contents.of)
        except BaseException:
            self.close()
            raise

    def answer(self, source: RowSource, finished: Collection[str], left: int) -> Iterator[list[RowResult]]:
        self._once(_fill_bundle)
        size = max(min(left // (4 * AT_ONCE * self._count), LARGEST_CHUNK), 1)
        chunks = -(-left // size)
        with _failures_named():
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)
            desks: Any = ray.remote(Desk).options(num_cpus=0, scheduling_strategy=here)
            desk = desks.remote(source, set(finished), size)
            pool = ray.data.ActorPoolStrategy(
                size=self._count, max_tasks_in_flight_per_actor=AT_ONCE, enable_true_multi_threading=True
            )
            work = ray.data.range(chunks, override_num_blocks=chunks).map_batches(
                Replica,
                fn_constructor_args=(self._config, source.base, self.contents, desk),
                batch_size=None,
                compute=pool,
                max_concurrency=AT_ONCE,
                **self._needs,
            )
            running = self._threads.submit(lambda: sum(1 for _ in work.iter_batches(batch_size=None)))
            ended = False
            while not ended:
                time.sleep(POLL_SECONDS)
                ended = running.done()
                yield ray.get(desk.collect.remote())
            running.result()

    def close(self) -> None:
        ray.shutdown()
        self._threads.shutdown(wait=False)

    def _once(self, work: Callable[["EngineConfig"], Any]) -> Any:
        """On a node that could hold a replica, since this one may have neither its chips nor the model."""
        with _failures_named():
            outcome = ray.get(ray.remote(max_calls=1)(_with_setup).options(**self._needs).remote(work, self._config))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


@contextmanager
def _failures_named() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        raise HostError(f"the job failed on Ray: {str(error).strip().splitlines()[-1]}") from error


def _connect(address: str) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(address, logging_level=logging.WARNING, **({"include_dashboard": False} if address == "local" else {}))
    except (OSError, ValueError, RuntimeError) as error:
        raise HostError(f"cannot join Ray at {address}: {first_line(error)}") from error
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def _with_setup(work: Callable[["EngineConfig"], Any], config: Config) -> Any:
    """It returns a fault of the user's, which Ray would dress up if it were raised."""
    from tpu_mm.batch.worker import checked_setup

    try:
        return work(checked_setup(config))
    except (UserError, PrecompileError) as error:
        return error


def _fill_bundle(engine_config: "EngineConfig") -> None:
    """Before the replicas would each compile."""
    engine_config.builder().store(engine_config.graphs())
