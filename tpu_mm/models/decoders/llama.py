"""The Llama decoder and its variants: RMS norms, rotary positions, grouped queries and a gated MLP."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from tpu_mm.errors import CheckpointError
from tpu_mm.models.attention import Attend, Attention, KVCache
from tpu_mm.models.layers import Embedding, GatedMLP, Linear, RMSNorm, linear
from tpu_mm.models.parameters import Heads
from tpu_mm.models.rotary import Angles, Rotary

TABLE = ("vocab", None)


class Variant(NamedTuple):
    biased: str | None = None  # which of q, k, v and o have a bias; None leaves all four to the config
    head_norms: bool = False  # on each query and key
    output_norms: bool = False  # on what attention and the MLP add
    adjacent_pairs: bool = False  # the rotary pairs are neighbours, and may cover only a part of the head


LLAMA, QWEN2, QWEN3 = Variant(), Variant("qkv"), Variant(head_norms=True)
VARIANTS = {  # by transformers' model type
    "llama": LLAMA,
    "mistral": LLAMA,
    "qwen2": QWEN2,
    "qwen2_vl_text": QWEN2,
    "qwen2_5_vl_text": QWEN2,
    "qwen3": QWEN3,
    "qwen3_vl_text": QWEN3,
    "glm4v_text": Variant("qkv", output_norms=True, adjacent_pairs=True),
}


class Layer(nn.Module):
    def __init__(self, config: Any, heads: Heads, variant: Variant, head_order: np.ndarray | None) -> None:
        super().__init__()
        width, eps = config.hidden_size, config.rms_norm_eps
        biased = variant.biased or ("qkvo" if getattr(config, "attention_bias", False) else "")
        self.input_layernorm = RMSNorm(width, eps)
        self.self_attn = Attention(width, heads, biased, eps if variant.head_norms else None, head_order)
        self.post_attention_layernorm = RMSNorm(width, eps)
        self.mlp = GatedMLP(width, config.intermediate_size, config.hidden_act, getattr(config, "mlp_bias", False))
        self.post_self_attn_layernorm = RMSNorm(width, eps) if variant.output_norms else nn.Identity()
        self.post_mlp_layernorm = RMSNorm(width, eps) if variant.output_norms else nn.Identity()

    def forward(self, x: Tensor, angles: Angles, attend: Attend) -> Tensor:
        x = x + self.post_self_attn_layernorm(self.self_attn(self.input_layernorm(x), angles, attend))
        return x + self.post_mlp_layernorm(self.mlp(self.post_attention_layernorm(x)))


class Decoder(nn.Module):
    def __init__(self, config: Any, tied: bool, rope_axes: Sequence[int] | None = None) -> None:
        super().__init__()
        if not (variant := VARIANTS.get(config.model_type)):
            raise CheckpointError(f"the decoder {config.model_type} is not supported; {', '.join(VARIANTS)} are")
        self.width, self.vocab, self.max_length = config.hidden_size, config.vocab_size, config.max_position_embeddings
        dim = turning = getattr(config, "head_dim", None) or self.width // config.num_attention_heads
        self.heads = Heads(config.num_attention_heads, config.num_key_value_heads, dim, paged=True)
        order = None
        if variant.adjacent_pairs:  # the weights are reordered into halves, which changes no score
            turning = int(dim * config.rope_parameters.get("partial_rotary_factor", 1))
            order = np.r_[0:turning:2, 1:turning:2, turning:dim]
        self.rotary = Rotary.from_config(config, turning, rope_axes)
        self.windows = _windows(config)

        self.embed_tokens = Embedding(self.vocab, self.width, axes=TABLE)
        self.layers = nn.ModuleList(Layer(config, self.heads, variant, order) for _ in self.windows)
        self.norm = RMSNorm(self.width, config.rms_norm_eps)
        self.lm_head = None if tied else Linear(self.width, self.vocab, bias=False, axes=TABLE)

    def forward(self, x: Tensor, positions: Tensor, kv: KVCache, additions: Sequence[Tensor] = ()) -> Tensor:
        """`additions` go onto the outputs of the first layers."""
        angles = self.rotary.angles(positions)
        for index, layer in enumerate(self.layers):
            x = layer(x, angles, kv.layer(index, self.windows[index]))
            if index < len(additions):
                x = x + additions[index]
        return self.norm(x)

    def logits(self, x: Tensor) -> Tensor:
        return linear(x, (self.lm_head or self.embed_tokens).weight, TABLE, whole=self.vocab, float32=True)


def _windows(config: Any) -> list[int | None]:
    """Mistral lists no kinds of layer: its window, if it has one, is in all of them."""
    usual = "sliding_attention" if config.model_type == "mistral" else "full_attention"
    kinds = getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers
    return [config.sliding_window if kind == "sliding_attention" else None for kind in kinds]
