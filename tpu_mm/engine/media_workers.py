"""Prepares prompts that have media files in worker processes, so that a decoder's crash or hang costs one request.

The cache of processed media stays in the parent. For each item, a worker first asks whether the parent has it. An
item's arrays cross once, from the worker that makes it.
"""

import math
import os
import queue
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tpu_mm.engine.channel import Channel
from tpu_mm.engine.input_config import InputConfig
from tpu_mm.engine.input_pool import Job, Work
from tpu_mm.engine.workers import Serve, Worker, WorkerFactory, log_bug
from tpu_mm.errors import MediaError, UserError, WorkerCrashed, readable_errors
from tpu_mm.inputs.base import MakeItem, decode_listener
from tpu_mm.process import Priority
from tpu_mm.request import EncoderUnit, MultiModalItem, Placeholder, Prompt

MAX_SMALL_DECODE = 2**26  # pixels and audio samples that a job of small media may decode: five phone photos


class MediaIsLarge(Exception):
    """A job of small media has passed `MAX_SMALL_DECODE`. The items that it has finished are in the cache."""


class ItemWanted(NamedTuple):
    """From a worker. The reply is the item without its arrays, or None, and then the worker makes and sends it."""

    key: bytes


class MediaWorkers:
    """Each thread that calls `prepare` has a worker to itself meanwhile."""

    def __init__(self, input_config: InputConfig) -> None:
        self._cache = input_config.mm_processor.cache
        self._deadline_seconds = input_config.config.media_timeout
        # Steps on a CPU take every core, and would starve an idle process.
        self._priority = Priority.IDLE if input_config.device_waits_for_host else Priority.LOW
        self._idle_workers: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self.factory = WorkerFactory("media", partial(load, input_config), self._deadline_seconds)

    def wait_until_loaded(self) -> None:
        self._idle_workers.put(self.factory.start_worker(self._priority))

    def prepare(self, prompt: Any, cache_salt: str, job: Job) -> Prompt:
        """As `InputPreprocessor.prepare`. Closing the job kills the worker."""
        worker = self._take_worker()
        is_reusable = False
        try:
            with job.interruptible(worker.kill):
                prepared = self._converse(worker, prompt, cache_salt, is_small=job.kind is Work.MEDIA)
            is_reusable = True
            return prepared
        except UserError:
            is_reusable = True
            raise
        except TimeoutError:
            raise MediaError(f"reading a file took over {self._deadline_seconds} s (--media-timeout)") from None
        finally:
            if is_reusable:
                self._idle_workers.put(worker)
            else:
                worker.close()

    def _take_worker(self) -> Worker:
        while True:
            try:
                worker = self._idle_workers.get_nowait()
            except queue.Empty:
                return self.factory.start_worker(self._priority)
            if not worker.has_died:
                return worker
            worker.close()

    def _converse(self, worker: Worker, prompt: Any, cache_salt: str, *, is_small: bool) -> Prompt:
        items: dict[bytes, MultiModalItem] = {}
        made_keys = set()

        def have_it_made(key: bytes) -> MultiModalItem:
            made_keys.add(key)
            worker.send(None)
            return _receive(worker)

        worker.send((prompt, cache_salt, is_small))
        while isinstance(message := _receive(worker), ItemWanted):
            made_keys.clear()
            items[message.key] = self._cache.get(message.key, have_it_made)
            if not made_keys:
                worker.send(_without_arrays(items[message.key]))
        placeholders = [Placeholder(items[place.item.key], place.start) for place in message.placeholders]
        return replace(message, placeholders=tuple(placeholders))


def _receive(worker: Worker) -> Any:
    message = worker.receive()
    if isinstance(message, Exception):
        raise message
    return message


def _without_arrays(item: MultiModalItem) -> MultiModalItem:
    return replace(item, units=tuple(EncoderUnit({}, unit.num_embeds) for unit in item.units))


# These run in the template and in its workers.


def load(input_config: InputConfig) -> Serve:
    """A first item makes transformers import the rest of what it needs, which each worker would otherwise do."""
    _ = input_config.preprocessor
    mm_processor = input_config.mm_processor
    for modality, processor in mm_processor.processors.items():
        try:
            processor.make_item(processor.dummy_source(), modality, mm_processor.engine_options[modality])
        except UserError:  # the engine's limits may be too tight for it
            continue
    mm_processor.reset_cache()
    return partial(serve, input_config)


def serve(input_config: InputConfig, channel: Channel) -> None:
    def get_item(key: bytes, make_item: MakeItem) -> MultiModalItem:
        channel.send(ItemWanted(key))
        item = channel.receive()
        if item is None:
            item = make_item(key)
            channel.send(item)
        return _without_arrays(item)

    input_config.mm_processor.cache.get = get_item  # type: ignore[assignment]
    while True:
        prompt, cache_salt, is_small = channel.receive()
        decode_listener.set(DecodeBudget(channel, MAX_SMALL_DECODE if is_small else math.inf).spend)
        channel.send(_prepare(input_config, prompt, cache_salt))


class DecodeBudget:
    def __init__(self, channel: Channel, num_values: float) -> None:
        self._channel = channel
        self._num_left = num_values

    def spend(self, num_values: int) -> None:
        """Past the budget, the worker tells its parent and ends. A decoder could take an exception for damage."""
        self._num_left -= num_values
        if self._num_left < 0:
            self._channel.send(MediaIsLarge())
            os._exit(0)


def _prepare(input_config: InputConfig, prompt: Any, cache_salt: str) -> Prompt | Exception:
    try:
        with readable_errors():
            return input_config.preprocessor.prepare(prompt, cache_salt)
    except UserError as error:
        return error.with_traceback(None)
    except EOFError:
        raise
    except Exception as error:
        return WorkerCrashed(f"{log_bug('the media worker', error)}; the server's log has more")
