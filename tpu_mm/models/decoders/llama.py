"""The Llama decoder: RMS norms, rotary positions, grouped queries and a gated MLP."""

from typing import Any

from torch import Tensor, nn

from tpu_mm.errors import CheckpointError
from tpu_mm.models.attention import Attend, Attention, KVCache
from tpu_mm.models.layers import Embedding, GatedMLP, Linear, RMSNorm, linear
from tpu_mm.models.parameters import Heads
from tpu_mm.models.rotary import Angles, Rotary

# transformers' model type -> whether queries, keys and values always have a bias
VARIANTS = {"llama": False, "qwen2_vl_text": True}
TABLE = ("vocab", None)


class Layer(nn.Module):
    def __init__(self, config: Any, heads: Heads) -> None:
        super().__init__()
        width, bias = config.hidden_size, getattr(config, "attention_bias", False)
        self.input_layernorm = RMSNorm(width, config.rms_norm_eps)
        self.self_attn = Attention(width, heads, bias or VARIANTS[config.model_type], bias)
        self.post_attention_layernorm = RMSNorm(width, config.rms_norm_eps)
        self.mlp = GatedMLP(width, config.intermediate_size, config.hidden_act, getattr(config, "mlp_bias", False))

    def forward(self, x: Tensor, angles: Angles, attend: Attend) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), angles, attend)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(self, config: Any, tied: bool, rope_sections: list[int] | None = None) -> None:
        super().__init__()
        if config.model_type not in VARIANTS:
            raise CheckpointError(f"the decoder {config.model_type} is not supported; {', '.join(VARIANTS)} are")
        self.width, self.vocab, self.max_length = config.hidden_size, config.vocab_size, config.max_position_embeddings
        dim = getattr(config, "head_dim", None) or self.width // config.num_attention_heads
        self.heads = Heads(config.num_attention_heads, config.num_key_value_heads, dim, paged=True)
        self.rotary = Rotary.from_config(config, dim, rope_sections)
        kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
        self.windows = [config.sliding_window if kind == "sliding_attention" else None for kind in kinds]

        self.embed_tokens = Embedding(self.vocab, self.width, axes=TABLE)
        self.layers = nn.ModuleList(Layer(config, self.heads) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(self.width, config.rms_norm_eps)
        self.lm_head = None if tied else Linear(self.width, self.vocab, bias=False, axes=TABLE)

    def forward(self, x: Tensor, positions: Tensor, kv: KVCache) -> Tensor:
        angles = self.rotary.angles(positions)
        for index, layer in enumerate(self.layers):
            x = layer(x, angles, kv.layer(index, self.windows[index]))
        return self.norm(x)

    def logits(self, x: Tensor) -> Tensor:
        return linear(x, (self.lm_head or self.embed_tokens).weight, TABLE, whole=self.vocab, float32=True)
