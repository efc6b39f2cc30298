"""transformers on the CPU: the reference for answers, and the peer for speed."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from tpu_mm.engine.config import EngineConfig
from tpu_mm.engine.core import LLMEngine
from tpu_mm.engine.input_processor import process_inputs
from tpu_mm.errors import OptionError
from tpu_mm.inputs.audio import AudioProcessor
from tpu_mm.inputs.chat import Chat, question
from tpu_mm.inputs.video import VideoProcessor
from tpu_mm.loader.checkpoint import Checkpoint
from tpu_mm.outputs import RequestOutput
from tpu_mm.sampling_params import SamplingParams

Question = tuple[str, Sequence[tuple[str, Any]]]  # text, and each piece of media with its modality
# A modality and a source -> what the processor takes for one placeholder each, and its options.
Prepare = Callable[[str, Any], tuple[list[Any], dict[str, Any]]]

ARGUMENTS = {"image": "images", "video": "videos", "audio": "audio"}  # the processor's
SIGNALS = ("pixel_values", "image_patches", "input_features")  # how the names of pixels and sound begin
NO_CODE = {"trust_remote_code": False}


class Reference:
    """Imports nothing of the engine, so that its start-up can be timed by itself."""

    def __init__(
        self, folder: Path | str, prepare: Prepare | None = None, template: str | None = None, config: Any = None
    ) -> None:
        transformers.logging.disable_progress_bar()
        config = config or transformers.AutoConfig.from_pretrained(folder, **NO_CODE)
        self.multimodal = bool(config.sub_configs)
        loader = transformers.AutoModelForMultimodalLM if self.multimodal else transformers.AutoModelForCausalLM
        capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        more = {"attn_implementation": "eager"} if capped else {}  # the default one leaves the cap out
        self._config = config
        self._load = partial(loader.from_pretrained, folder, **NO_CODE, **more)
        self.load(torch.float32)
        self.processor = (
            transformers.AutoProcessor if self.multimodal else transformers.AutoTokenizer
        ).from_pretrained(folder, **NO_CODE)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        self._prepare, self._template = prepare, template

    def load(self, dtype: torch.dtype) -> None:
        """From the files: a cast would also round what transformers keeps in float32, such as the rotary rates."""
        self.model: Any = None  # the host needs memory for only one
        self.model = self._load(config=copy.deepcopy(self._config), dtype=dtype)
        self._dtype = dtype

    def inputs(self, questions: Sequence[Question], options: Mapping[str, Any] | None = None) -> Any:
        """A left-padded batch of one-message chats. A model with no template gets the bare text.

        `options` go over those that each modality was prepared with, as in {"images_kwargs": {"size": ...}}.
        """
        padding = {"padding": True, "padding_side": "left"}
        if not self._template:
            return self.tokenizer([text for text, _ in questions], return_tensors="pt", **padding)
        chats = [[{"role": "user", "content": self._content(*question)}] for question in questions]
        # A processor may know a better template for video than the checkpoint's own.
        template = None if self._template == self.processor.chat_template else self._template
        texts = self.processor.apply_chat_template(
            chats, chat_template=template, add_generation_prompt=True, tokenize=False
        )
        bos = self.tokenizer.bos_token
        special = self.multimodal and not (bos and texts[0].startswith(bos))
        media = self._media(questions, texts)
        for group, overrides in (options or {}).items():
            media[group] = media[group] | overrides
        return self.processor(text=texts, add_special_tokens=special, return_tensors="pt", **padding, **media)

    @torch.inference_mode()
    def logprobs(self, inputs: Any, answer: Sequence[int]) -> torch.Tensor:
        """[answer, vocab]: the model's logprobs before each token of a given answer to one prompt."""
        rows = []

        def follow(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            rows.append(logits[0].log_softmax(-1))
            return torch.full_like(logits, -torch.inf).index_fill(1, torch.tensor([answer[len(rows) - 1]]), 0)

        self.generate(inputs, len(answer), logits_processor=[follow])
        return torch.stack(rows)

    def generate(self, inputs: Any, tokens: int, **hooks: Any) -> torch.Tensor:
        """Greedy, for exactly so many tokens, whatever the checkpoint's generation config asks."""
        self.model.generation_config = transformers.GenerationConfig(pad_token_id=self.tokenizer.pad_token_id)
        inputs = {name: x.to(self._dtype) if name.startswith(SIGNALS) else x for name, x in inputs.items()}
        output = self.model.generate(**inputs, max_new_tokens=tokens, do_sample=False, eos_token_id=None, **hooks)
        return output[:, -tokens:]

    def _content(self, text: str, media: Sequence[tuple[str, Any]]) -> Any:
        parts = [*({"type": modality, modality: ""} for modality, _ in media), {"type": "text", "text": text}]
        return parts if self.multimodal else text

    def _media(self, questions: Sequence[Question], texts: list[str]) -> dict[str, Any]:
        """The processor's arguments. A long clip's windows each get a placeholder, in `texts`."""
        arguments: dict[str, Any] = {}
        for index, (_, media) in enumerate(questions):
            for modality in dict(media):
                assert self._prepare
                prepared = [self._prepare(modality, source) for kind, source in media if kind == modality]
                token, name = str(getattr(self.processor, f"{modality}_token")), ARGUMENTS[modality]
                first, *rest = texts[index].split(token)
                texts[index] = first + "".join(token * len(each) + text for (each, _), text in zip(prepared, rest))
                sources = [source for each, _ in prepared for source in each]
                arguments.setdefault(name, []).extend([sources] if modality == "image" else sources)
                arguments[f"{name}_kwargs"] = prepared[0][1]
        return arguments


ASKS = {"image": "Describe this picture.", "video": "Describe this video.", "audio": "What is said here?"}


def require_reference(checkpoint: Checkpoint) -> None:
    if not checkpoint.hf_adapter.in_transformers:
        raise OptionError(f"transformers lacks {checkpoint.family.__name__}, so there is nothing to compare with")


def reference_for(engine_config: EngineConfig) -> Reference:
    media = engine_config.mm_processor

    def prepare(modality: str, source: Any) -> tuple[list[Any], dict[str, Any]]:
        maker, given = media.processors[modality], media.engine_options[modality]
        if isinstance(maker, VideoProcessor):
            arguments = maker.arguments(source, "the video", given)
            return arguments["videos"], arguments["videos_kwargs"]
        options = maker.options(given)
        return maker.clips(source) if isinstance(maker, AudioProcessor) else [source], options

    engine_config.checkpoint.fetch_weights()
    return Reference(
        engine_config.checkpoint.folder,
        prepare,
        engine_config.preprocessor.chats.template,
        engine_config.checkpoint.config,
    )


def as_prompt(engine_config: EngineConfig, asked: Question) -> Chat | str:
    return Chat(question(*asked)) if engine_config.preprocessor.chats.template or asked[1] else asked[0]


def ask(
    engine: LLMEngine, questions: Sequence[Question], tokens: int, logprobs: int | None = None
) -> list[RequestOutput]:
    """Queue greedy answers of exactly so many tokens."""
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=logprobs)
    return [
        engine.add_request(
            process_inputs(engine.engine_config, as_prompt(engine.engine_config, each), params), streamed=False
        )
        for each in questions
    ]
