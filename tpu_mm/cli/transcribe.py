"""tpu-mm transcribe: turns files of audio or video into text or subtitles."""

import asyncio
import json
import logging
import sys
import time
from argparse import Namespace
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tqdm import tqdm

from precompile.storage import GCS, open_folder
from tpu_mm.cli.main import MODEL_FOR_DEVICE, transcription_options
from tpu_mm.config.options import Config
from tpu_mm.distributed.chips import find_host_chips
from tpu_mm.engine.core_client import open_core
from tpu_mm.errors import OptionError, RequestError, UserError, WorkerCrashed
from tpu_mm.inputs.containers import stated_seconds
from tpu_mm.process import collector_paused, logs_to_terminal, show_logs
from tpu_mm.transcripts import WindowFailed

if TYPE_CHECKING:
    from tpu_mm.api.transcription import TranscriptionRequest
    from tpu_mm.engine.transcriber import Transcriber

log = logging.getLogger(__name__)

CPU_MODEL = "openai/whisper-base"
TPU_MODEL = "openai/whisper-large-v3-turbo"
TPU_TRANSLATION_MODEL = "openai/whisper-large-v3"  # turbo was not trained to translate

EXTENSIONS = {"text": "txt", "json": "json", "verbose_json": "json", "srt": "srt", "vtt": "vtt"}
MAX_OPEN_FILES = 512  # whose text is held until the files before them are done
PROGRESS_LINE_SECONDS = 10


class InputFile(NamedTuple):
    name: str  # as the user wrote it
    seconds: float  # as its header says; 0 if it does not


class WriteFailed(UserError):
    """One file's transcript could not be stored."""


class Progress:
    """In seconds of audio. A terminal gets a bar, and a log file gets lines."""

    def __init__(self, total_seconds: float) -> None:
        self._total = total_seconds
        self._done = 0.0
        self._start_time = time.monotonic()
        self._next_line_time = self._start_time + PROGRESS_LINE_SECONDS
        self._has_bar = logs_to_terminal()
        bar_format = "Audio: {percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s [{elapsed}<{remaining}]"
        self._bar = tqdm(total=max(total_seconds, 1), bar_format=bar_format, disable=not self._has_bar)

    def add(self, seconds: float, unexpected_seconds: float) -> None:
        """A header's length may be wrong, so the total changes too."""
        self._done += seconds
        self._total += unexpected_seconds
        self._bar.total = max(self._total, self._done, 1e-3)
        self._bar.update(seconds)
        if not self._has_bar and time.monotonic() > self._next_line_time:
            log.info("audio: %.0f/%.0f s", self._done, self._total)
            self._next_line_time = time.monotonic() + PROGRESS_LINE_SECONDS

    def close(self) -> None:
        self._bar.close()
        log.info("transcribed %.0f s of audio in %.1f s", self._done, time.monotonic() - self._start_time)


class Output:
    """A folder with a file for each input, or standard output."""

    def __init__(self, location: str | None, names: Sequence[str], response_format: str) -> None:
        self._location = location
        self._names_inputs = len(names) > 1
        self._extension = EXTENSIONS[response_format]
        if location is None:
            return
        if Path(location).suffix[1:] in EXTENSIONS.values() and not Path(location).is_dir():
            raise OptionError(f"-o names a folder; for one file called {location}, use > {location}")
        inputs: dict[str, str] = {}  # by their outputs' names
        for name in names:
            other = inputs.setdefault(self._file_name(name), name)
            if other != name:
                raise OptionError(f"{other} and {name} would both be written to {self._file_name(name)}; rename one")
        if not location.startswith(GCS):
            try:
                Path(location).mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise OptionError(f"cannot make the folder {location}: {error.strerror}") from error

    def write(self, name: str, response: dict[str, object] | str) -> None:
        names_input = self._names_inputs and self._location is None
        if isinstance(response, str):
            text = f"==> {name} <==\n{response}" if names_input else response
        else:
            text = json.dumps({"file": name} | response if names_input else response, ensure_ascii=False) + "\n"
        data = text.encode(errors="backslashreplace")
        if self._location is None:
            with tqdm.external_write_mode():
                sys.stdout.buffer.write(data)  # in UTF-8 whatever the locale, as subtitles must be
                sys.stdout.flush()
            return
        file_name = self._file_name(name)
        try:
            _replace_file(self._location, file_name, data)
        except OSError as error:
            raise WriteFailed(f"cannot write {file_name} in {self._location}: {error.strerror}") from error

    def _file_name(self, name: str) -> str:
        return f"{Path(name).stem}.{self._extension}"


def _replace_file(location: str, name: str, data: bytes) -> None:
    folder = open_folder(location)
    if location.startswith(GCS) and name in folder.list():
        folder.read(name)  # a bucket's folder replaces only an object that it has read
    folder.write(name, data)


def default_model(translate: bool) -> str:
    if find_host_chips() is None:
        return CPU_MODEL
    return TPU_TRANSLATION_MODEL if translate else TPU_MODEL


def run(arguments: Namespace, config: Config) -> int:
    """A file that fails is reported, and the others go on."""
    show_logs()
    if config.model == MODEL_FOR_DEVICE:
        config = replace(config, model=default_model(arguments.translate))
    options = transcription_options(arguments)
    names = list(dict.fromkeys(arguments.files))
    with open_core(config) as core:
        output = Output(arguments.output_dir, names, options.get("response_format", "text"))
        files = _readable_files(names)
        if not files:
            return 2
        with collector_paused():  # imported here, so that the errors above do not wait for torch
            from tpu_mm.api.transcription import TranscriptionRequest, TranslationRequest
            from tpu_mm.engine.async_llm import AsyncLLM
            from tpu_mm.engine.messages import Start
            from tpu_mm.engine.transcriber import Transcriber, check_params, transcription_format

        request_type = TranslationRequest if arguments.translate else TranscriptionRequest
        request = request_type.parse({"response_format": "text", "seed": config.seed} | options)
        check_params(transcription_format(core.input_config), request.to_params())
        async_llm = AsyncLLM(core, Start(fair=False))
        try:
            num_written = asyncio.run(_transcribe_all(Transcriber(async_llm), request, files, output))
        finally:
            async_llm.shutdown()
    return 0 if num_written == len(names) else 2


def _readable_files(names: Sequence[str]) -> list[InputFile]:
    files = []
    for name in names:
        try:
            files.append(InputFile(name, stated_seconds(Path(name), name)))
        except RequestError as error:
            _report(str(error))
    return files


def _report(message: str) -> None:
    tqdm.write(f"tpu-mm: error: {message}", file=sys.stderr)


async def _transcribe_all(
    transcriber: "Transcriber", request: "TranscriptionRequest", files: Sequence[InputFile], output: Output
) -> int:
    """The files run together, and are written in their order. Returns how many were."""

    async def transcribe(file: InputFile) -> dict[str, object] | str:
        seconds_left = file.seconds

        def count_window(seconds: float) -> None:
            nonlocal seconds_left
            progress.add(seconds, unexpected_seconds=max(seconds - seconds_left, 0))
            seconds_left = max(seconds_left - seconds, 0)

        try:
            with closing(await transcriber.start(Path(file.name).absolute(), file.name, request.to_params())) as job:
                job.on_progress = count_window
                return request.to_response(await job.whole())
        finally:
            progress.add(0, unexpected_seconds=-seconds_left)

    num_written = 0
    with closing(Progress(sum(file.seconds for file in files))) as progress:
        tasks = deque(asyncio.create_task(transcribe(file)) for file in files[:MAX_OPEN_FILES])
        for index, file in enumerate(files):
            try:
                output.write(file.name, await tasks.popleft())
                num_written += 1
            except RequestError as error:
                _report(str(error) if file.name in str(error) else f"{file.name}: {error}")
            except (WorkerCrashed, WindowFailed, WriteFailed) as error:
                _report(f"{file.name}: {error}")
            if index + MAX_OPEN_FILES < len(files):
                tasks.append(asyncio.create_task(transcribe(files[index + MAX_OPEN_FILES])))
    return num_written
