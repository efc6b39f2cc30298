"""The one decoder: an embedding table, layers over the KV cache, and a head."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tpu_mm.layers.attention import KVCache, scaled_length
from tpu_mm.layers.linear import Embedding, Linear, linear
from tpu_mm.layers.transformer import Layer
from tpu_mm.models.decoder_configs import decoder_config_of
from tpu_mm.request import Prompt

TABLE = ("vocab", None)


class Decoder(nn.Module):
    def __init__(self, config: Any, tied: bool, rope_axes: Sequence[int] | None = None) -> None:
        super().__init__()
        self.config = variant = decoder_config_of(config, rope_axes)
        shape, learned = variant.layer, variant.first_position
        self.heads, self.vocab_size, self.max_length = shape.heads, config.vocab_size, scaled_length(config)
        self.logit_cap = getattr(config, "final_logit_softcapping", None)
        self.width, self.table_rows = variant.table_width or shape.width, self.vocab_size + variant.extra_tokens

        self.embed_tokens = Embedding(self.vocab_size, self.width, axes=TABLE)
        self.extra_tokens = Embedding(variant.extra_tokens, self.width) if variant.extra_tokens else None
        self.embed_positions = None if learned is None else Embedding(learned + self.max_length, shape.width)
        narrow = self.width != shape.width
        self.project_in = Linear(self.width, shape.width, bias=False) if narrow else nn.Identity()
        self.layers = nn.ModuleList(Layer(shape) for _ in variant.windows)
        self.norm = shape.norm() if variant.final_norm else nn.Identity()
        self.project_out = Linear(shape.width, self.width, bias=False) if narrow else nn.Identity()
        self.lm_head = None if tied else Linear(self.width, self.vocab_size, bias=False, axes=TABLE)

    def with_rope_length(self, prompt: Prompt) -> Prompt:
        """Dynamic rope turns all of a prompt by its whole length, however it is chunked, as transformers does."""
        trained = [rotary.dynamic.trained_length for rotary in self.config.rotaries if rotary.dynamic]
        length = int(prompt.positions.max()) + 1
        if not trained or length <= min(trained):
            return prompt
        positions = prompt.positions.copy()
        positions[-1] = length - 1
        return replace(prompt, positions=positions, rope_length=length)

    def embed(self, ids: Tensor) -> Tensor:
        if self.extra_tokens:
            extra = self.extra_tokens((ids - self.vocab_size).clamp(min=0))
            return torch.where(
                (ids < self.vocab_size)[:, None], self.embed_tokens(ids.clamp(max=self.vocab_size - 1)), extra
            )
        x = self.embed_tokens(ids)
        # The factor is rounded to the dtype, as it was in training.
        return x * torch.tensor(self.width**0.5).to(x.dtype).item() if self.config.scaled_table else x

    def forward(self, x: Tensor, positions: Tensor, kv: KVCache, additions: Sequence[Tensor] = ()) -> Tensor:
        """`additions` go onto the outputs of the first layers."""
        variant, x = self.config, self.project_in(x)
        if self.embed_positions and variant.first_position is not None:
            x = x + self.embed_positions(positions[0] + variant.first_position)
        angles = {rotary: rotary.angles(positions) for rotary in dict.fromkeys(variant.rotaries)}
        for index, layer in enumerate(self.layers):
            attend = kv.layer(index, variant.windows[index], variant.soft_cap)
            x = layer(x, angles[variant.rotaries[index]] if angles else None, attend)
            if index < len(additions):
                x = x + additions[index]
        return self.project_out(self.norm(x))

    def logits(self, x: Tensor) -> Tensor:
        if self.lm_head:
            return self.lm_head.matmul(x, self.vocab_size, float32=True)
        return linear(x, self.embed_tokens.weight, TABLE, whole=self.vocab_size, float32=True)

    def capped(self, logits: Tensor) -> Tensor:
        """For the families that apply the config's cap. In transformers, most multimodal ones do not."""
        return self.logit_cap * torch.tanh(logits / self.logit_cap) if self.logit_cap else logits
