"""tpu-mm generate"""

import logging
from argparse import Namespace
from typing import Any

from tpu_mm.cli.files import load_files
from tpu_mm.cli.main import SAMPLING
from tpu_mm.config.options import Config
from tpu_mm.engine.bootstrap import on_every_host
from tpu_mm.errors import RequestError
from tpu_mm.process import collector_paused
from tpu_mm.sampling_params import SamplingParams

log = logging.getLogger(__name__)


def run(arguments: Namespace, config: Config) -> int:
    with on_every_host(config):
        return _generate(arguments, config)


def _generate(arguments: Namespace, config: Config) -> int:
    given = {name: value for name in SAMPLING if (value := getattr(arguments, name)) is not None}
    unlimited: dict[str, Any] = {"max_tokens": None, "seed": config.seed}
    SamplingParams(**unlimited | given)  # a bad flag is reported at once
    media = load_files(arguments.media, config)
    if not media and not arguments.prompt.strip():
        raise RequestError("the prompt is empty")

    # After the checks above, which should not wait for torch to import.
    with collector_paused():
        from tpu_mm.engine.config import create_engine_config
        from tpu_mm.engine.core import LLMEngine
        from tpu_mm.engine.input_processor import model_defaults, process_inputs
        from tpu_mm.inputs.chat import Chat, question

    engine_config = create_engine_config(config)
    try:
        params = SamplingParams(**unlimited | model_defaults(engine_config) | given)
    except RequestError as error:
        raise RequestError(f"with {engine_config.checkpoint.generation_config.source}, {error}") from error
    # A base model has no chat template, and continues the text as it is.
    as_chat = media or engine_config.preprocessor.chats.template
    admitted = process_inputs(
        engine_config, Chat(question(arguments.prompt, media)) if as_chat else arguments.prompt, params
    )

    engine = LLMEngine(engine_config)
    answer, shown = engine.add_request(admitted).outputs[0], 0
    while engine.has_unfinished_requests:
        engine.step()
        text = answer.text.lstrip() if as_chat else answer.text
        print(text[shown:], end="", flush=True)
        shown = len(text)
    print(flush=True)
    if answer.finish_reason == "length":
        full = len(admitted.prompt.token_ids) + admitted.max_tokens >= engine_config.shapes.max_model_len
        limit = "--max-model-len" if full else "--max-tokens"
        log.warning("the answer was cut at %d tokens; raise %s for more", admitted.max_tokens, limit)
    return 0
