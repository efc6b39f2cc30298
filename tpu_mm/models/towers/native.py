"""The vision transformer for images at native resolution: packed patches, with rotary positions in height and width."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from tpu_mm.layers.attention import Rotary, frequencies, within_segments
from tpu_mm.layers.linear import Embedding, Linear
from tpu_mm.layers.norms import Norm
from tpu_mm.layers.transformer import MLP, LayerConfig, LayerStack
from tpu_mm.models.encoder_inputs.base import SEGMENT_IDS, SUBSEGMENTS
from tpu_mm.models.encoder_inputs.patches import Patches
from tpu_mm.models.names import QKV, under

# What Qwen2-VL and the models that copy it call the parts of a layer, and of the merger.
BLOCK_SUBSTRINGS = {
    ".norm1.": (".layer_norm1.",),
    ".norm2.": (".layer_norm2.",),
    ".attn.qkv.": QKV,
    ".attn.proj.": (".self_attn.o_proj.",),
}
MERGER_PREFIXES = {"merger.ln_q.": "merger.norm.", "merger.mlp.0.": "merger.fc1.", "merger.mlp.2.": "merger.fc2."}


class NativeTower(nn.Module):
    def __init__(
        self,
        patches: Patches,
        layer_config: LayerConfig,
        vision: Any,  # transformers' config, for the number of layers and the rope parameters
        *,
        patch_bias: bool = False,
        patch_norm: bool = False,
        interleaved_rope: bool = False,
        full_attention_layers: Collection[int] = (),  # those that ignore the window
    ) -> None:
        super().__init__()
        width = layer_config.width
        num_layers = vision.num_hidden_layers
        self.rotary = _rotary_2d(layer_config.heads.dim, vision.rope_parameters["rope_theta"], interleaved_rope)
        self.is_windowed = [bool(patches.window) and index not in full_attention_layers for index in range(num_layers)]
        self.window_patches = patches.num_patches(patches.window**2) if patches.window else None
        self.patch_embedding = Linear(patches.patch_shape, width, bias=patch_bias)
        self.patch_norm = layer_config.make_norm() if patch_norm else nn.Identity()
        self.position_embedding = Embedding(patches.table.side**2, width) if patches.table else None
        self.encoder = LayerStack(layer_config, num_layers)

    def forward(self, kwargs: Mapping[str, Tensor]) -> list[Tensor]:
        """The first layer's input and then each layer's output, all [patches, width]."""
        pixels = kwargs["pixel_values"].to(self.patch_embedding.weight.dtype)
        hidden = self.patch_norm(self.patch_embedding(pixels))
        if self.position_embedding:
            # The table is interpolated by a matmul, since a gather of 16 entries for each patch is slow on a TPU.
            row_weights, column_weights = kwargs["table_weights"].unbind(1)
            weights = (row_weights[:, :, None] * column_weights[:, None, :]).flatten(1)  # [patches, table entries]
            hidden = hidden + (weights @ self.position_embedding.weight.float()).to(hidden.dtype)
        within_images = within_segments(kwargs[SEGMENT_IDS])
        within_windows = within_segments(kwargs[SEGMENT_IDS], kwargs.get(SUBSEGMENTS), self.window_patches)
        attends = [within_windows if windowed else within_images for windowed in self.is_windowed]
        states = self.encoder(hidden[None], attends, self.rotary.angles(kwargs["patch_positions"].T))
        return [state[0] for state in states]


def _rotary_2d(head_dim: int, base: float, interleaved: bool) -> Rotary:
    """Half of the rotary pairs follow a patch's row, and half follow its column.

    If `interleaved`, rows and columns take turns at a whole head's frequencies. If not, both have half a head's.
    """
    rates = frequencies(head_dim, base).view(-1, 2).T if interleaved else frequencies(head_dim // 2, base).repeat(2, 1)
    pairs_per_axis = head_dim // 4
    return Rotary.over(rates.flatten(), [0] * pairs_per_axis + [1] * pairs_per_axis)


class PatchMerger(MLP):
    """Turns a square of patches into one embedding. The norm's width decides if it covers a patch or the square."""

    def __init__(self, norm: Norm, square_width: int, outputs: int) -> None:
        super().__init__(square_width, square_width, outputs, act="gelu")
        self.norm = norm
        self.square_width = square_width

    def forward(self, hidden: Tensor) -> Tensor:
        normed = self.norm(hidden.reshape(-1, len(self.norm.weight)))
        return super().forward(normed.reshape(-1, self.square_width))


def squares_by_channel(features: Tensor, merge_size: int) -> Tensor:
    """[squares, width * patches of a square], with a channel's values together, as in a convolution's window."""
    squares = features.unflatten(0, (-1, merge_size**2))
    return squares.transpose(1, 2).flatten(1)


def visual_prefixes(family_prefixes: Mapping[str, str], nested_on_hub: bool) -> dict[str, str]:
    """Where Qwen2-VL and the models that copy it keep their parts. `family_prefixes` adds those under `visual.`.

    Older checkpoints have the decoder at the top, and newer ones nest it. save_pretrained may write either form.
    """
    visual = {"patch_embed.proj.": "tower.patch_embedding.", "blocks.": "tower.encoder.layers.", **family_prefixes}
    head = {"lm_head.": "decoder.lm_head."}
    flat = {"model.": "decoder."} | under(["visual."], visual)
    nested = {"model.language_model.": "decoder."} | under(["model.visual."], visual)
    return head | nested | flat if nested_on_hub else head | flat | nested


def patch_shape_of(vision: Any) -> tuple[int, ...]:
    """A patch's [channels, frames, height, width], from a vision config like Qwen2-VL's."""
    return vision.in_channels, vision.temporal_patch_size, vision.patch_size, vision.patch_size
