"""Gemma 4's vision transformer: packed patches, with a table and rotary positions for x and for y, and then a mean."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from tpu_mm.layers.attention import Rotary, frequencies, within_segments
from tpu_mm.layers.clipped import clip_linears
from tpu_mm.layers.linear import Heads, Linear, parameter
from tpu_mm.layers.norms import RMSNorm, rms_normed
from tpu_mm.layers.transformer import LayerConfig, LayerStack
from tpu_mm.models.decoders.base import require
from tpu_mm.models.encoder_inputs.base import NUM_CHANNELS, SEGMENT_IDS
from tpu_mm.models.encoder_inputs.soft_tokens import SoftTokens


class PooledTower(nn.Module):
    def __init__(self, vision: Any) -> None:
        super().__init__()
        require(vision, num_key_value_heads=vision.num_attention_heads)
        self.config = vision
        self.width = vision.hidden_size
        self.eps = vision.rms_norm_eps
        self.patch_shape = (NUM_CHANNELS, vision.patch_size, vision.patch_size)

        # A stored head has two quarters that rotate with x, and then two that rotate with y. Our pairs span the halves.
        head_order = np.arange(vision.head_dim).reshape(4, -1)[[2, 0, 3, 1]].ravel()
        rates = frequencies(vision.head_dim // 2, vision.rope_parameters["rope_theta"])
        self.rotary = Rotary.over(rates.repeat(2), [0] * len(rates) + [1] * len(rates))
        layer_config = LayerConfig(
            width=self.width,
            heads=Heads(query=vision.num_attention_heads, kv=vision.num_attention_heads, dim=vision.head_dim),
            intermediate_size=vision.intermediate_size,
            act=vision.hidden_activation,
            eps=self.eps,
            norm_type=RMSNorm,
            gated=True,
            biased="",
            mlp_bias=False,
            norm_on="both",
            head_norm=lambda heads, axis: _ReorderedNorm(head_order, self.eps),
            head_order=head_order,
            scale=1.0,
        )

        self.input_proj = Linear(NUM_CHANNELS * vision.patch_size**2, self.width, bias=False)
        self.position_embedding_table = parameter(2, vision.position_embedding_size, self.width)
        self.encoder = LayerStack(layer_config, vision.num_hidden_layers)
        clip_linears(self.encoder, has_bounds=vision.use_clipped_linears)
        if vision.standardize:
            self.std_bias = parameter(self.width)
            self.std_scale = parameter(self.width)

    def layout(self, token_id: int, *, video: bool) -> SoftTokens:
        return SoftTokens(
            token_id=token_id,
            patch_shape=self.patch_shape,
            merge_size=self.config.pooling_kernel_size,
            max_side=self.config.position_embedding_size,
            video=video,
        )

    def forward(self, kwargs: Mapping[str, Tensor]) -> Tensor:
        """Gives [embeds, width]. The patches come square by square."""
        dtype = self.position_embedding_table.dtype
        positions = kwargs["patch_positions"].T
        rows, columns = positions
        x_table, y_table = self.position_embedding_table
        centred_pixels = 2 * (kwargs["pixel_values"] - 0.5)
        position_embeds = x_table.index_select(0, columns) + y_table.index_select(0, rows)
        hidden = self.input_proj(centred_pixels.to(dtype)) + position_embeds

        within_images = within_segments(kwargs[SEGMENT_IDS])

        def attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
            return within_images(q, k, rms_normed(v, self.eps), scale)

        states = self.encoder(hidden[None], attend, self.rotary.angles(positions))
        squares = states[-1].reshape(-1, self.config.pooling_kernel_size**2, self.width)
        pooled = squares.float().mean(1) * self.width**0.5
        if self.config.standardize:
            pooled = (pooled - self.std_bias.float()) * self.std_scale.float()
        return pooled.to(dtype)


class _ReorderedNorm(RMSNorm):
    """Of a head whose elements are in `order`."""

    def __init__(self, order: np.ndarray, eps: float) -> None:
        super().__init__(len(order), eps)
        self.weight = parameter(len(order), order=order)
