"""tpu-mm generate"""

import logging
from argparse import Namespace
from typing import Any

from tpu_mm.cli.files import load_files
from tpu_mm.cli.parser import SAMPLING
from tpu_mm.collector import collector_paused
from tpu_mm.config.options import Config
from tpu_mm.engine.together import on_every_host
from tpu_mm.errors import RequestError
from tpu_mm.records.sampling_params import SamplingParams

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
        from tpu_mm.engine.admission import admit, model_defaults
        from tpu_mm.engine.engine import Engine
        from tpu_mm.engine.setup import set_up
        from tpu_mm.inputs.chat import Chat, question

    setup = set_up(config)
    try:
        params = SamplingParams(**unlimited | model_defaults(setup) | given)
    except RequestError as error:
        raise RequestError(f"with {setup.checkpoint.generation_config.source}, {error}") from error
    # A base model has no chat template, and continues the text as it is.
    as_chat = media or setup.prompts.chats.template
    admitted = admit(setup, Chat(question(arguments.prompt, media)) if as_chat else arguments.prompt, params)

    engine = Engine(setup)
    answer, shown = engine.add(admitted).outputs[0], 0
    while engine.busy:
        engine.step()
        text = answer.text.lstrip() if as_chat else answer.text
        print(text[shown:], end="", flush=True)
        shown = len(text)
    print(flush=True)
    if answer.finish_reason == "length":
        full = len(admitted.prompt.token_ids) + admitted.max_tokens >= setup.shapes.max_length
        limit = "--max-model-len" if full else "--max-tokens"
        log.warning("the answer was cut at %d tokens; raise %s for more", admitted.max_tokens, limit)
    return 0
