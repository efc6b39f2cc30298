"""tpu-mm generate: streams the answer to one prompt."""

import logging
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tpu_mm.cli.main import MediaPath, sampling_options
from tpu_mm.config.options import Config
from tpu_mm.engine.bootstrap import on_every_host
from tpu_mm.errors import RequestError
from tpu_mm.inputs.audio import load_audio
from tpu_mm.inputs.base import MediaLimits
from tpu_mm.inputs.document_files import PageAddress
from tpu_mm.inputs.documents import Page, PageSplitter
from tpu_mm.inputs.image_files import load_image
from tpu_mm.inputs.video import load_video
from tpu_mm.process import collector_paused
from tpu_mm.sampling_params import SamplingParams, StructuredOutputsParams

log = logging.getLogger(__name__)

LOADERS: dict[str, Callable[..., Any]] = {"video": load_video, "audio": load_audio}


class MediaInput(NamedTuple):
    """An image, a video or an audio clip, as its loader returns it."""

    modality: str
    source: Any


def run(arguments: Namespace, config: Config) -> int:
    with on_every_host(config):
        return _generate(arguments, config)


def load_files(files: Sequence[MediaPath], config: Config) -> list[MediaInput]:
    """Loads the files that --image, --video and --audio name. A document gives an image for each page."""
    limits = MediaLimits.of(config)
    splitter = PageSplitter(config)
    media = []
    for file in files:
        name = f"{file.modality} {file.path}"
        if file.modality in LOADERS:
            media.append(MediaInput(file.modality, LOADERS[file.modality](Path(file.path), name, limits)))
            continue
        for source in splitter.split(Path(PageAddress.parse(file.path).file), name, address=file.path):
            image = source.load(limits) if isinstance(source, Page) else load_image(source, name, limits)
            media.append(MediaInput("image", image))
    return media


def _generate(arguments: Namespace, config: Config) -> int:
    sampling = sampling_options(arguments)
    if arguments.json_schema is not None:
        sampling["structured_outputs"] = StructuredOutputsParams(json=arguments.json_schema)
    defaults: dict[str, Any] = {"max_tokens": None, "seed": config.seed}
    SamplingParams(**defaults | sampling)  # checks the flags
    media = load_files(arguments.media, config)
    if not media and not arguments.prompt.strip():
        raise RequestError("the prompt is empty")

    # Imported here, so that the errors above do not wait for torch.
    with collector_paused():
        from tpu_mm.engine.config import create_engine_config
        from tpu_mm.engine.input_processor import model_defaults, process_inputs
        from tpu_mm.engine.llm_engine import LLMEngine
        from tpu_mm.inputs.chat import Chat, question

    engine_config = create_engine_config(config)
    try:
        params = SamplingParams(**defaults | model_defaults(engine_config) | sampling)
    except RequestError as error:
        raise RequestError(f"with {engine_config.checkpoint.generation_config.source}, {error}") from error
    # A base model has no chat template, and continues the text as it is.
    is_chat = bool(media or arguments.system is not None or engine_config.preprocessor.chats.template)
    prompt = Chat(question(arguments.prompt, media, arguments.system)) if is_chat else arguments.prompt
    request = process_inputs(engine_config, prompt, params)

    engine = LLMEngine(engine_config)
    answer = engine.add_request(request).outputs[0]
    num_printed = 0
    while engine.has_unfinished_requests:
        engine.step()
        text = answer.text.lstrip() if is_chat else answer.text
        print(text[num_printed:], end="", flush=True)
        num_printed = len(text)
    print(flush=True)

    if answer.error:
        log.error("the answer failed: %s", answer.error.message)
        return 1
    if answer.finish_reason == "length":
        context_is_full = len(request.prompt.token_ids) + request.max_tokens >= engine_config.shapes.max_model_len
        limit = "--max-model-len" if context_is_full else "--max-tokens"
        log.warning("the answer was cut at %d tokens; raise %s for more", request.max_tokens, limit)
    return 0
