"""Fetches, decodes and processes a request's inputs, in threads. Slow and large ones wait apart from the rest."""

import asyncio
import io
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from tpu_mm.api.processor_options import check_processor_options
from tpu_mm.engine.setup import Setup
from tpu_mm.errors import RequestError, UserError
from tpu_mm.inputs.chat import Chat
from tpu_mm.inputs.containers import opened
from tpu_mm.inputs.images import POSTSCRIPT, open_file
from tpu_mm.inputs.limits import MediaLimits

T = TypeVar("T")
Read = Callable[[str, str], bytes]  # from a URL, and its item's name for errors

MOST_ITEMS = 256  # of a modality, where --limit-mm-per-prompt has none
MOST_MEDIA_BYTES, MOST_TEXT_BYTES = 2**30, 2**23  # in a request
# A request with more than this of any, or a mix of them, takes a good part of a second. So does any video.
LIGHT_PIXELS, LIGHT_SECONDS, LIGHT_TEXT_BYTES, LIGHT_ITEMS = 2**24, 120, 2**16, 32
FETCHES_AT_ONCE = 4  # for a request


class Intake:
    def __init__(self, setup: Setup, requests: int, read: Read) -> None:
        """`requests` is the most that are open at once, each of which may be waiting for its URLs."""
        self._setup, self._read_source, cores = setup, read, len(os.sched_getaffinity(0))
        self._fetching = ThreadPoolExecutor(requests * FETCHES_AT_ONCE, "tpu-mm fetch")
        self._light = ThreadPoolExecutor(min(max(cores // 2, 2), 16), "tpu-mm input")
        self._heavy = ThreadPoolExecutor(min(max(cores // 8, 1), 4), "tpu-mm large input")  # each may take GiBs

    async def run(self, work: Callable[[], T], heavy: bool = False) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._heavy if heavy else self._light, work)
        except UserError:
            raise
        except (ValueError, OverflowError, RecursionError) as error:  # a library's word on a value from the client
            raise RequestError(f"the request cannot be read: {str(error)[:200]}") from error

    async def fetch(self, prompt: Any, size: int, hold: Callable[[int], None]) -> bool:
        """Gets a chat's media, and says whether the rest is heavy work. `size` is the body's, in bytes."""
        sources = await self.run(lambda: self._sources(prompt)) if isinstance(prompt, Chat) else []
        if (text := size - sum(len(url) for _, _, url in sources) * 9 // 8) > MOST_TEXT_BYTES:  # JSON's escapes add
            raise RequestError(f"the request has over {MOST_TEXT_BYTES >> 20} MiB of text")
        urls = list({url: (kind, name, url) for kind, name, url in reversed(sources)}.values())[::-1]
        costs, total, events = dict[str, float](), 0, asyncio.get_running_loop()
        for start in range(0, len(urls), FETCHES_AT_ONCE):
            batch = urls[start : start + FETCHES_AT_ONCE]
            reads = await asyncio.gather(*(events.run_in_executor(self._fetching, self._read, *x) for x in batch))
            for (_, _, url), (data, cost) in zip(batch, reads):
                prompt.downloads[url], costs[url], total = data, cost, total + len(data)
                if total > MOST_MEDIA_BYTES:
                    raise RequestError(f"the request has over {MOST_MEDIA_BYTES >> 30} GiB of media")
                hold(len(data))
        return max(text, 0) / LIGHT_TEXT_BYTES + sum(costs[url] for _, _, url in sources) > 1

    def _sources(self, chat: Chat) -> list[tuple[str, str, str]]:
        """Each item's modality, name and URL. All that can be refused without fetching is refused here."""
        setup, listed = self._setup, []
        sources = setup.prompts.chats.sources(chat)
        for kind, each in sources.items():
            setup.media.check_count(kind, len(each))
            if len(each) > MOST_ITEMS and kind not in (setup.config.limit_mm_per_prompt or {}):
                raise RequestError(f"the prompt has {len(each)} {kind}s; --limit-mm-per-prompt allows {MOST_ITEMS}")
            for number, url in enumerate(each, 1):
                if not isinstance(url, str):
                    raise RequestError(f"{kind} {number} must be a URL or base64; embeddings and arrays are not taken")
                listed.append((kind, f"{kind} {number}", url))
        check_processor_options(setup.media, chat.mm_processor_kwargs, sources)
        return listed

    def _read(self, kind: str, name: str, url: str) -> tuple[bytes, float]:
        """With its cost by its header, where 1 is the most that is light."""
        data, cost = self._read_source(url, name), 1.0 if kind == "video" else 0.0
        if kind == "image" and data.startswith(POSTSCRIPT):
            raise RequestError(f"cannot read {name}: PostScript is not supported")
        with suppress(OSError, ValueError):  # the decoder names the fault
            if kind == "image":
                image = open_file(io.BytesIO(data), MediaLimits.of(self._setup.config))
                cost = image.width * image.height / LIGHT_PIXELS
            elif kind == "audio":
                with opened(data, kind) as container:
                    cost = (container.duration or 1000 * len(data)) / 1e6 / LIGHT_SECONDS  # else as if at 8 kbit/s
        return data, cost + 1 / LIGHT_ITEMS
