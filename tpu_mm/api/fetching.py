"""Reads the URLs in a client's chat, within the limits on a request, and says what kind of work the request is."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from tpu_mm.engine.input_config import InputConfig
from tpu_mm.engine.input_pool import Work
from tpu_mm.engine.input_processor import LONG_TEXT_BYTES, InputProcessor, naming_prompt
from tpu_mm.errors import RequestError
from tpu_mm.inputs.chat import Chat
from tpu_mm.inputs.multimodal import check_processor_options

UrlReader = Callable[[str, str], bytes]  # gives the bytes at a URL. The second argument is the item's name, for errors

MAX_ITEMS = 256  # of a modality that --limit-mm-per-prompt does not name
MAX_MEDIA_BYTES = 2**30
MAX_TEXT_BYTES = 2**23
MAX_FETCHES_AT_ONCE = 4

# A request's media is large if it has a video, or more than these. It takes seconds, and smaller media passes it.
SMALL_MEDIA_BYTES = 2**24
SMALL_MEDIA_ITEMS = 16


class MediaSource(NamedTuple):
    modality: str
    name: str  # such as "image 2"
    url: str
    chat: Chat

    @property
    def is_inline(self) -> bool:
        """Such a file is decoded only in its turn, so that a waiting request does not hold it twice."""
        return self.url[: len("data:")] == "data:"


class MediaFetcher:
    def __init__(self, input_config: InputConfig, input_processor: InputProcessor) -> None:
        self._input_config = input_config
        self._input_processor = input_processor
        # Enough that every open request can wait for its URLs at once.
        self._threads = ThreadPoolExecutor(max_open_requests(input_config) * MAX_FETCHES_AT_ONCE, "tpu-mm fetch")

    async def fetch_all(
        self,
        prompts: Sequence[Any],
        *,
        body_size: int,
        read: UrlReader,
        on_download: Callable[[int], None] | None = None,
    ) -> Work:
        """Reads the URLs of each chat among one request's prompts into its `downloads`. Each URL is read once.

        `body_size` is the whole request's, in bytes. `on_download` is told each download's size, and may raise.
        """
        chats = [prompt for prompt in prompts if isinstance(prompt, Chat)]
        if not chats:
            return kind_of_text(body_size)
        sources = await self._input_processor.run(partial(self._list_all_sources, chats))
        url_bytes = sum(len(source.url) for source in sources) * 9 // 8  # JSON's escapes add up to an eighth
        text_kind = kind_of_text(body_size - url_bytes)
        if not sources:
            return text_kind

        first_uses: dict[str, MediaSource] = {}
        for source in sources:
            if not source.is_inline:
                first_uses.setdefault(source.url, source)
        distinct = list(first_uses.values())
        media_bytes = sum(len(source.url) for source in sources if source.is_inline) * 3 // 4
        downloads: dict[str, bytes] = {}
        event_loop = asyncio.get_running_loop()
        for start in range(0, len(distinct), MAX_FETCHES_AT_ONCE):
            batch = distinct[start : start + MAX_FETCHES_AT_ONCE]
            futures = [event_loop.run_in_executor(self._threads, read, source.url, source.name) for source in batch]
            for source, data in zip(batch, await asyncio.gather(*futures)):
                downloads[source.url] = data
                media_bytes += len(data)
                _check_media_bytes(media_bytes)
                if on_download:
                    on_download(len(data))
        _check_media_bytes(media_bytes)
        for source in sources:
            if not source.is_inline:
                source.chat.downloads[source.url] = downloads[source.url]

        has_video = any(source.modality == "video" for source in sources)
        is_large = has_video or media_bytes > SMALL_MEDIA_BYTES or len(sources) > SMALL_MEDIA_ITEMS
        return Work.LARGE_MEDIA if is_large or text_kind is Work.LONG_TEXT else Work.MEDIA

    def _list_all_sources(self, chats: Sequence[Chat]) -> list[MediaSource]:
        sources = []
        for index, chat in enumerate(chats):
            with naming_prompt(index, len(chats)):
                sources += self._list_sources(chat)
        return sources

    def _list_sources(self, chat: Chat) -> list[MediaSource]:
        """All that can be refused without fetching is refused here."""
        input_config = self._input_config
        urls_by_modality = input_config.preprocessor.chats.sources(chat)
        sources = []
        for modality, urls in urls_by_modality.items():
            input_config.mm_processor.check_count(modality, len(urls))
            if len(urls) > MAX_ITEMS and modality not in (input_config.config.limit_mm_per_prompt or {}):
                raise RequestError(f"the prompt has {len(urls)} {modality}s; --limit-mm-per-prompt allows {MAX_ITEMS}")
            for number, url in enumerate(urls, 1):
                name = f"{modality} {number}"
                if not isinstance(url, str):
                    raise RequestError(f"{name} must be a URL or base64; embeddings and arrays are not taken")
                sources.append(MediaSource(modality, name, url, chat))
        check_processor_options(input_config.mm_processor, chat.mm_processor_kwargs, urls_by_modality)
        return sources


def max_open_requests(input_config: InputConfig) -> int:
    config = input_config.config
    return config.data_parallel_size * input_config.limits.max_num_seqs + config.max_queued_requests


def kind_of_text(num_bytes: int) -> Work:
    """Too much text is refused."""
    if num_bytes > MAX_TEXT_BYTES:
        raise RequestError(f"the request has over {MAX_TEXT_BYTES >> 20} MiB of text")
    return Work.LONG_TEXT if num_bytes > LONG_TEXT_BYTES else Work.TEXT


def _check_media_bytes(num_bytes: int) -> None:
    if num_bytes > MAX_MEDIA_BYTES:
        raise RequestError(f"the request has over {MAX_MEDIA_BYTES >> 30} GiB of media")
