"""What check and bench share: the same questions, put to the engine and to transformers."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from tpu_mm.cli.reference import Question, Reference
from tpu_mm.engine.admission import admit
from tpu_mm.engine.engine import Engine
from tpu_mm.engine.setup import Setup
from tpu_mm.inputs.chat import Chat, question
from tpu_mm.inputs.images import load_image
from tpu_mm.records.outputs import RequestOutput
from tpu_mm.records.sampling_params import SamplingParams

PHOTOS = Path(__file__).parents[1] / "photos"


def sample_photos() -> list[Image.Image]:
    return [load_image(PHOTOS / f"{name}.jpg", name) for name in ("cat", "coffee", "astronaut", "rocket")]


def reference_for(setup: Setup) -> Reference:
    setup.checkpoint.fetch_weights()
    return Reference(
        setup.checkpoint.folder, setup.images.options if setup.images else {}, setup.prompts.chats.template
    )


def as_prompt(setup: Setup, asked: Question) -> Chat | str:
    return Chat(question(*asked)) if setup.prompts.chats.template or asked[1] else asked[0]


def ask(engine: Engine, questions: Sequence[Question], tokens: int, logprobs: int | None = None) -> list[RequestOutput]:
    """Queue greedy answers of exactly so many tokens."""
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=logprobs)
    return [engine.add(admit(engine.setup, as_prompt(engine.setup, each), params)) for each in questions]
