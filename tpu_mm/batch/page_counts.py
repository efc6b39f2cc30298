"""Counts the pages of a folder's documents. A worker process opens each, so a crash or a hang costs only that file."""

import importlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import NamedTuple

from tpu_mm.batch.row_files import RowFiles
from tpu_mm.config.options import Config
from tpu_mm.engine.channel import Channel
from tpu_mm.engine.workers import Serve, WorkerFactory
from tpu_mm.errors import RequestError, WorkerCrashed
from tpu_mm.inputs.document_files import count_pages, is_pdf, is_tiff
from tpu_mm.process import Priority

MAX_PAGES = 10_000  # of one file. A few kilobytes can describe a million, and each would be a row
NUM_READERS = 8
DOCUMENT = "the document"  # in messages


class PageCount(NamedTuple):
    num_pages: int = 0  # 0 if the file is damaged or is no document. Its row then finds out which
    fault: str | None = None  # why it gets no row that can run


class PageCounter:
    """It starts no process until it is given a file."""

    def __init__(self, base: str, config: Config) -> None:
        self._files = RowFiles(base, config)
        self._deadline_seconds = config.media_timeout
        self._factory: WorkerFactory | None = None

    def count(self, sources: Sequence[str]) -> list[PageCount]:
        if not sources:
            return []
        self._factory = self._factory or WorkerFactory("page", load, self._deadline_seconds)
        with ThreadPoolExecutor(NUM_READERS) as threads:
            return list(threads.map(partial(self._count_one, self._factory), sources))

    def close(self) -> None:
        if self._factory:
            self._factory.close()

    def _count_one(self, factory: WorkerFactory, source: str) -> PageCount:
        try:
            data = self._files.read(source, DOCUMENT)
            with closing(factory.start_worker(Priority.LOW)) as worker:
                worker.send(data)
                num_pages = worker.receive()
        except RequestError as error:
            return PageCount(fault=str(error))
        except WorkerCrashed:
            return PageCount(fault=f"cannot read {DOCUMENT}: the process that counted its pages died")
        except TimeoutError:
            return PageCount(fault=f"counting the pages took over {self._deadline_seconds} s (--media-timeout)")
        if num_pages > MAX_PAGES:
            return PageCount(fault=f"{DOCUMENT} is over the limit of {MAX_PAGES:,} pages; split it into several files")
        return PageCount(num_pages)


# These run in the template and in its workers.


def load() -> Serve:
    importlib.import_module("pypdfium2")  # once, and not in each worker
    return serve


def serve(channel: Channel) -> None:
    data = channel.receive()
    try:
        num_pages = count_pages(data, at_most=MAX_PAGES + 1) if is_pdf(data) or is_tiff(data) else 0
    except ValueError:
        num_pages = 0
    channel.send(num_pages)
