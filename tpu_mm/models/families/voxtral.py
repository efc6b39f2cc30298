"""Voxtral: Whisper's encoder over whole windows, an MLP over each four frames, and Llama.

transformers' processor takes audio only through mistral-common, and the checkpoints have no chat template. Both are
built here, with the layout of mistral-common's tokenizer v7.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import transformers
from torch import Tensor

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.transformer import MLP
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.encoder_inputs.mel import STRIDE, WholeWindows
from tpu_mm.models.interfaces import HFAdapter, MultiModalModel
from tpu_mm.models.names import Names, llava_prefixes
from tpu_mm.models.towers import whisper
from tpu_mm.models.transcription.base import SupportsTranscription
from tpu_mm.models.transcription.voxtral import VoxtralFormat

# tekken.json, the only tokenizer file that is published, does not say which token has which role.
TOKEN_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}

# Messages in a row from the user, or from the assistant, are one turn. The tools go before the user's last turn.
TEMPLATE = r"""
{%- set state = namespace(turns=[], last_user_turn=none, has_audio=false) %}
{%- for message in messages %}
    {%- set content = message.content or [] %}
    {%- set parts = [{'type': 'text', 'text': content}] if content is string else content %}
    {%- set turn = dict(message, parts=parts, tool_calls=message.tool_calls or []) %}
    {%- if message.role in ('user', 'assistant') and not loop.first and loop.previtem.role == message.role %}
        {%- set earlier = state.turns[-1] %}
        {%- set turn = dict(turn, parts=earlier.parts + parts, tool_calls=earlier.tool_calls + turn.tool_calls) %}
        {%- set state.turns = state.turns[:-1] %}
    {%- endif %}
    {%- if message.role == 'user' %}{% set state.last_user_turn = state.turns | length %}{% endif %}
    {%- set state.turns = state.turns + [turn] %}
    {%- if parts | selectattr('type', 'eq', 'audio') | list %}
        {%- set state.has_audio = true %}
        {%- if message.role != 'user' %}{{ raise_exception('Voxtral takes audio only from the user') }}{% endif %}
    {%- endif %}
{%- endfor %}

{%- macro content_of(turn) %}
    {%- for part in turn.parts if part.type == 'audio' or part.text %}
        {%- if part.type == 'audio' %}[BEGIN_AUDIO][AUDIO]
        {%- else %}{{ '\n\n' if not loop.first and loop.previtem.type == 'text' }}{{ part.text }}
        {%- endif %}
    {%- endfor %}
{%- endmacro %}

{%- macro available_tools() %}
    {%- for tool in tools %}
        {%- set function = {
            'name': tool.function.name,
            'description': tool.function.description or '',
            'parameters': tool.function.parameters or {},
        } %}
        {{- ', ' if not loop.first }}{{ {'type': 'function', 'function': function} | tojson }}
    {%- endfor %}
{%- endmacro %}

{%- macro calls_of(turn) %}
    {%- for call in turn.tool_calls %}
        {%- set fields = {'name': call.function.name, 'arguments': call.function.arguments} %}
        {{- ', ' if not loop.first }}{{ (dict(fields, id=call.id) if call.id else fields) | tojson }}
    {%- endfor %}
{%- endmacro %}

{{- bos_token }}
{%- for turn in state.turns %}
    {%- if turn.role == 'system' %}
        {{- raise_exception('Voxtral takes no system message in a chat with audio') if state.has_audio }}
        {{- '[SYSTEM_PROMPT]' + content_of(turn) + '[/SYSTEM_PROMPT]' }}
    {%- elif turn.role == 'user' %}
        {%- if tools and loop.index0 == state.last_user_turn %}
            {{- '[AVAILABLE_TOOLS][' + available_tools() + '][/AVAILABLE_TOOLS]' }}
        {%- endif %}
        {{- '[INST]' + content_of(turn) + '[/INST]' }}
    {%- elif turn.role == 'assistant' %}
        {{- content_of(turn).rstrip(' ') }}
        {{- '[TOOL_CALLS][' + calls_of(turn) + ']' if turn.tool_calls }}
        {{- eos_token }}
    {%- elif turn.role == 'tool' %}
        {%- if not turn.tool_call_id %}{{ raise_exception("a tool's message needs its tool_call_id") }}{% endif %}
        {{- '[TOOL_RESULTS]' + turn.tool_call_id + '[TOOL_CONTENT]' + content_of(turn) + '[/TOOL_RESULTS]' }}
    {%- endif %}
{%- endfor %}"""


class VoxtralAdapter(HFAdapter):
    cuts_audio = False  # the mel's floor depends on the whole clip
    template = TEMPLATE

    def processor(self, config: Any) -> Any:
        # Not AutoTokenizer, which takes another class where mistral-common is installed.
        tokenizer = transformers.TokenizersBackend.from_pretrained(
            self.folder,
            add_bos_token=True,
            fix_mistral_regex=False,  # tekken.json has the right one, and without this transformers warns of it
            **TOKEN_ROLES,
        )
        return VoxtralProcessor(tokenizer, self.preprocessor(config, "audio"), config)


class VoxtralProcessor:
    """As much of a transformers processor as the engine and `tpu-mm check` need."""

    def __init__(self, tokenizer: Any, feature_extractor: Any, config: Any) -> None:
        self.tokenizer = tokenizer
        self.feature_extractor = feature_extractor
        self.chat_template = tokenizer.chat_template
        self.apply_chat_template = tokenizer.apply_chat_template
        self.audio_token = tokenizer.convert_ids_to_tokens(config.audio_token_id)
        audio = config.audio_config
        self._mel_frames_per_window = audio.max_source_positions * STRIDE
        self._tokens_per_window = audio.max_source_positions // _frames_per_embed(audio)

    def __call__(
        self, *, text: Sequence[str], audio: Sequence[np.ndarray] = (), audio_kwargs: Any = None, **text_kwargs: Any
    ) -> Any:
        """The placeholders in `text` take the clips in order. `audio_kwargs` can only repeat the sampling rate."""
        windows_by_clip = [self._windows(samples) for samples in audio]
        placeholders = (self.audio_token * self._tokens_per_window * len(windows) for windows in windows_by_clip)
        expanded = []
        for prompt in text:
            first, *rest = prompt.split(self.audio_token)
            expanded.append(first + "".join(next(placeholders) + after for after in rest))
        mel = {"input_features": np.concatenate(windows_by_clip)} if windows_by_clip else {}
        return transformers.BatchFeature({**self.tokenizer(expanded, **text_kwargs), **mel}, tensor_type="pt")

    def _windows(self, samples: np.ndarray) -> np.ndarray:
        """[windows, bins, mel frames]. The mel is computed on the whole padded clip, and then cut."""
        extractor = self.feature_extractor
        output = extractor(
            samples,
            sampling_rate=extractor.sampling_rate,
            padding="longest",
            pad_to_multiple_of=self._mel_frames_per_window * extractor.hop_length,
            truncation=False,
            return_tensors="np",
        )
        (mel,) = output["input_features"]
        return mel.reshape(len(mel), -1, self._mel_frames_per_window).transpose(1, 0, 2)


class Voxtral(MultiModalModel, SupportsTranscription):
    architectures = ("VoxtralForConditionalGeneration",)
    hf_adapter = VoxtralAdapter
    names = Names(
        llava_prefixes({"": "projector."})
        | whisper.prefixes("audio_tower.", "model.audio_tower.")
        | {"language_model.model.model.": "decoder."},  # as save_pretrained writes it
        whisper.SUBSTRINGS_WITH_MLP,
    )
    transcription_format = VoxtralFormat

    def __init__(self, config: Any) -> None:
        super().__init__()
        audio = config.audio_config
        self.joined_width = audio.intermediate_size
        self.decoder = Decoder(config.text_config, tied=False)
        self.tower = whisper.WhisperTower(audio)
        width = self.decoder.width
        self.projector = MLP(self.joined_width, width, width, act=config.projector_hidden_act, bias=False)
        windows = WholeWindows(
            token_id=config.audio_token_id,
            num_mel_bins=audio.num_mel_bins,
            frames_per_window=audio.max_source_positions,
            frames_per_embed=_frames_per_embed(audio),
        )
        self.encoders = {"audio": windows}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        frames = self.tower.layer_norm(self.tower(kwargs))
        return self.projector(frames.reshape(-1, self.joined_width))


def _frames_per_embed(audio: Any) -> int:
    """No field says so: transformers joins frames until they are as wide as the tower's MLP."""
    num_frames, remainder = divmod(audio.intermediate_size, audio.hidden_size)
    if remainder or audio.max_source_positions % num_frames:
        raise CheckpointError(
            "Voxtral joins intermediate_size / hidden_size frames into a token, so in audio_config that must be a "
            "whole number that divides max_source_positions"
        )
    return num_frames
