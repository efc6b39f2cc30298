"""Gemma 4: a tower for images and frames at any aspect ratio and, in E2B and E4B, a conformer for audio."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from tpu_mm.layers.kv_cache import KVCache
from tpu_mm.layers.linear import Linear
from tpu_mm.layers.norms import rms_normed
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.decoders.dense import GEMMA2
from tpu_mm.models.encoder_inputs.base import EncoderLayout
from tpu_mm.models.encoder_inputs.soft_tokens import TOKEN_BUDGETS
from tpu_mm.models.interfaces import MultiModalModel
from tpu_mm.models.names import DECODER, Names
from tpu_mm.models.spans import runs_of_embeddings
from tpu_mm.models.towers.conformer import Conformer
from tpu_mm.models.towers.pooled import PooledTower
from tpu_mm.request import Placeholder

SUBSAMPLING = "model.audio_tower.subsample_conv_projection."


class Gemma4(MultiModalModel):
    architectures = ("Gemma4ForConditionalGeneration",)
    names = Names(
        {
            "model.language_model.": DECODER,
            "lm_head.": "decoder.lm_head.",
            "model.vision_tower.": "tower.",
            "model.vision_tower.patch_embedder.input_proj.": "tower.input_proj.",
            "model.vision_tower.patch_embedder.position_": "tower.position_",
            "model.embed_vision.embedding_projection.": "projector.",
            "model.audio_tower.": "audio_tower.",
            f"{SUBSAMPLING}layer0.": "audio_tower.conv1.",
            f"{SUBSAMPLING}layer1.": "audio_tower.conv2.",
            f"{SUBSAMPLING}input_proj_linear.": "audio_tower.input_proj.",
            "model.embed_audio.embedding_projection.": "audio_projector.",
        },
        {**GEMMA2, ".depthwise_conv1d.weight": (".taps",)},
    )

    def __init__(self, config: Any) -> None:
        super().__init__()
        text = config.text_config
        self.decoder = Decoder(text, config.tie_word_embeddings)
        self.pad_token_id = text.pad_token_id
        self.placeholder_ids = (config.image_token_id, config.video_token_id, config.audio_token_id)
        encoders: dict[str, EncoderLayout] = {}
        if config.vision_config:
            self.tower = PooledTower(config.vision_config)
            self.projector = Linear(self.tower.width, self.decoder.width, bias=False)
            encoders["image"] = self.tower.layout(config.image_token_id, video=False)
            encoders["video"] = self.tower.layout(config.video_token_id, video=True)
            if text.use_bidirectional_attention == "vision":
                self.max_span_tokens = TOKEN_BUDGETS[-1]
        if config.audio_config:
            self.audio_tower = Conformer(config.audio_config)
            self.audio_projector = Linear(self.audio_tower.width, self.decoder.width, bias=False)
            encoders["audio"] = self.audio_tower.layout(config.audio_token_id)
        self.encoders = encoders

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        if "mel" in kwargs:
            return self.audio_projector(rms_normed(self.audio_tower(kwargs), self.audio_tower.eps))
        return self.projector(rms_normed(self.tower(kwargs), self.tower.eps))

    def get_input_embeddings(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super().get_input_embeddings(self._placeholders_as_padding(input_ids), *args, **kwargs)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        kv: KVCache,
        inputs_embeds: Tensor | None = None,
        *,
        multimodal_embeddings: Tensor | None = None,
        is_multimodal: Tensor | None = None,
    ) -> Tensor:
        return super().forward(self._placeholders_as_padding(input_ids), positions, kv, inputs_embeds)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.decoder.soft_capped(super().compute_logits(hidden_states))

    def spans(self, token_ids: np.ndarray, placeholders: Sequence[Placeholder]) -> np.ndarray:
        """Each image and each frame, if the model is bidirectional in them. Audio is always causal."""
        if not self.max_span_tokens:
            return np.zeros_like(token_ids)
        visual = [placeholder for placeholder in placeholders if placeholder.item.modality != "audio"]
        return runs_of_embeddings(len(token_ids), visual)

    def _placeholders_as_padding(self, input_ids: Tensor) -> Tensor:
        """Both tables read a placeholder as the pad token, as in transformers, even if it is typed or generated."""
        for placeholder_id in self.placeholder_ids:
            if placeholder_id is not None:
                input_ids = input_ids.masked_fill(input_ids == placeholder_id, self.pad_token_id)
        return input_ids
