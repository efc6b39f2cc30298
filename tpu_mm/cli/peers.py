"""What check and bench share: the same questions, put to the engine and to transformers."""

from collections.abc import Sequence
from typing import Any

from tpu_mm.cli.reference import Question, Reference
from tpu_mm.engine.admission import admit
from tpu_mm.engine.engine import Engine
from tpu_mm.engine.setup import Setup
from tpu_mm.errors import OptionError
from tpu_mm.inputs.chat import Chat, question
from tpu_mm.inputs.items.audio import AudioMaker
from tpu_mm.inputs.items.video import VideoMaker
from tpu_mm.models.checkpoint import Checkpoint
from tpu_mm.records.outputs import RequestOutput
from tpu_mm.records.sampling_params import SamplingParams

ASKS = {"image": "Describe this picture.", "video": "Describe this video.", "audio": "What is said here?"}


def require_reference(checkpoint: Checkpoint) -> None:
    if not checkpoint.reader.in_transformers:
        raise OptionError(f"transformers lacks {checkpoint.family.__name__}, so there is nothing to compare with")


def reference_for(setup: Setup) -> Reference:
    media = setup.media

    def prepare(modality: str, source: Any) -> tuple[list[Any], dict[str, Any]]:
        maker, given = media.makers[modality], media.given[modality]
        if isinstance(maker, VideoMaker):
            arguments = maker.arguments(source, "the video", given)
            return arguments["videos"], arguments["videos_kwargs"]
        options = maker.options(given)
        return maker.clips(source) if isinstance(maker, AudioMaker) else [source], options

    setup.checkpoint.fetch_weights()
    return Reference(setup.checkpoint.folder, prepare, setup.prompts.chats.template, setup.checkpoint.config)


def as_prompt(setup: Setup, asked: Question) -> Chat | str:
    return Chat(question(*asked)) if setup.prompts.chats.template or asked[1] else asked[0]


def ask(engine: Engine, questions: Sequence[Question], tokens: int, logprobs: int | None = None) -> list[RequestOutput]:
    """Queue greedy answers of exactly so many tokens."""
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=logprobs)
    return [
        engine.add(admit(engine.setup, as_prompt(engine.setup, each), params), streamed=False) for each in questions
    ]
