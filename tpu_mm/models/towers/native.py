"""The vision transformer over packed patches, with rotary positions in height and width."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from tpu_mm.layers.attention import Rotary, frequencies, within_segments
from tpu_mm.layers.linear import MLP, Embedding, Linear
from tpu_mm.layers.norms import Norm
from tpu_mm.layers.transformer import LayerConfig, Stack
from tpu_mm.models.encoder_inputs.base import SEGMENT_IDS, SUBSEGMENTS
from tpu_mm.models.encoder_inputs.patches import Patches

# How Qwen2-VL and its heirs spell a layer.
BLOCK_SPELLINGS = {
    ".norm1.": (".layer_norm1.",),
    ".norm2.": (".layer_norm2.",),
    ".attn.qkv.": (".self_attn.q_proj.", ".self_attn.k_proj.", ".self_attn.v_proj."),
    ".attn.proj.": (".self_attn.o_proj.",),
}
MERGER_NAMES = {"merger.ln_q.": "merger.norm.", "merger.mlp.0.": "merger.fc1.", "merger.mlp.2.": "merger.fc2."}


def visual_prefixes(own: Mapping[str, str], nested_on_hub: bool) -> dict[str, str]:
    """Where they keep their parts, given the family's own under `visual.`. Older checkpoints have the decoder at the
    top, and save_pretrained may write either form."""
    visual = {"patch_embed.proj.": "tower.patch_embedding.", "blocks.": "tower.encoder.layers.", **own}
    flat = {"model.": "decoder.", **{f"visual.{theirs}": ours for theirs, ours in visual.items()}}
    nested = {
        "model.language_model.": "decoder.",
        **{f"model.visual.{theirs}": ours for theirs, ours in visual.items()},
    }
    return {"lm_head.": "decoder.lm_head.", **(nested | flat if nested_on_hub else flat | nested)}


def patch_of(vision: Any) -> tuple[int, ...]:
    """From their configs."""
    return vision.in_channels, vision.temporal_patch_size, vision.patch_size, vision.patch_size


class NativeTower(nn.Module):
    def __init__(
        self,
        patches: Patches,
        shape: LayerConfig,
        vision: Any,  # the config, for its depth and rope
        *,
        patch_bias: bool = False,
        patch_norm: bool = False,
        alternate_rates: bool = False,  # height and width take turns at a whole head's, or each has half a head's
        unwindowed: Collection[int] = (),  # layers
    ) -> None:
        super().__init__()
        dim, base = shape.heads.dim, vision.rope_parameters["rope_theta"]
        rates = frequencies(dim, base).view(-1, 2).T if alternate_rates else frequencies(dim // 2, base).repeat(2, 1)
        self.rotary = Rotary.over(rates.flatten(), [0] * (dim // 4) + [1] * (dim // 4))
        self.windowed = [bool(patches.window) and layer not in unwindowed for layer in range(vision.num_hidden_layers)]
        self.patch_embedding = Linear(patches.patch, shape.width, patch_bias)
        self.patch_norm = shape.norm() if patch_norm else nn.Identity()
        self.position_embedding = Embedding(patches.table.side**2, shape.width) if patches.table else None
        self.encoder = Stack(shape, len(self.windowed))

    def forward(self, kwargs: Mapping[str, Tensor]) -> list[Tensor]:
        """The layers' input, then each one's output: [patches, width]."""
        x = self.patch_norm(self.patch_embedding(kwargs["pixel_values"].to(self.patch_embedding.weight.dtype)))
        if self.position_embedding:  # a product, since a gather of 16 taps a patch is slow on a TPU
            down, across = kwargs["table_weights"].unbind(1)
            shares = (down[:, :, None] * across[:, None, :]).flatten(1)
            x = x + (shares @ self.position_embedding.weight.float()).to(x.dtype)
        segments, windows = kwargs[SEGMENT_IDS], kwargs.get(SUBSEGMENTS)
        attends = [within_segments(segments, windows if windowed else None) for windowed in self.windowed]
        states = self.encoder(x[None], attends, self.rotary.angles(kwargs["patch_positions"].T))
        return [state[0] for state in states]


class Merger(MLP):
    """A square of patches -> one row. The norm is over each patch or over the square, whichever its width is."""

    def __init__(self, norm: Norm, square: int, outputs: int) -> None:
        super().__init__(square, square, outputs, "gelu")
        self.norm, self.square = norm, square

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x.reshape(-1, len(self.norm.weight)))
        return super().forward(normed.reshape(-1, self.square))
