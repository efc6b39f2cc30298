"""MiniCPM-V 4.6 and 4.7: SigLIP over crops of any shape, which merges patches midway and at its end, and Qwen3.5.

4.6 has plain positions. 4.7 has M-RoPE on a canvas.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from tpu_mm.errors import CheckpointError, OptionError
from tpu_mm.layers.attention import Attention, within_segments
from tpu_mm.layers.linear import Embedding, Linear
from tpu_mm.layers.norms import LayerNorm
from tpu_mm.layers.transformer import MLP, LayerConfig, LayerStack
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.decoders.base import RopeAxes
from tpu_mm.models.decoders.qwen3_5 import mrope_axes_of
from tpu_mm.models.encoder_inputs.base import NUM_CHANNELS, SEGMENT_IDS
from tpu_mm.models.encoder_inputs.slices import MERGE_SIZES, TABLE_ROWS, WINDOW_SIDE, CanvasSlices, Slices
from tpu_mm.models.interfaces import HFAdapter, MultiModalModel
from tpu_mm.models.names import Names, under
from tpu_mm.models.towers.native import PatchMerger
from tpu_mm.models.towers.tiled import CLIP_PREFIXES, CLIP_SUBSTRINGS
from tpu_mm.request import Placeholder

WINDOW = WINDOW_SIDE**2  # the patches that a merge joins
PREFIXES = {
    "model.language_model.": "decoder.",
    "lm_head.": "decoder.lm_head.",
    **under(["model.vision_tower."], CLIP_PREFIXES),
    "model.vision_tower.vit_merger.linear_": "tower.vit_merger.mlp.fc",
    "model.merger.mlp.0.pre_norm.": "merger.norm.",
    "model.merger.mlp.0.linear_": "merger.fc",
}
MARKER_FIELDS = ("image_start_id", "image_end_id", "slice_start_id", "slice_end_id", "newline_id")


class WindowMerger(nn.Module):
    """Patches attend within windows of four, and each window then becomes one patch."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.layer_norm1 = config.make_norm()
        self.self_attn = Attention(config.width, config.heads, config.biased)
        self.pre_norm = LayerNorm(WINDOW * config.width, config.eps)
        self.mlp = MLP(WINDOW * config.width, WINDOW * config.intermediate_size, config.width, act="gelu_pytorch_tanh")

    def forward(self, hidden: Tensor) -> Tensor:
        """Takes [1, patches, width], with each window's together. Gives [1, windows, width]."""
        _, num_patches, width = hidden.shape
        # The kernels skip blocks only if the ids count down.
        window_ids = torch.arange(num_patches // WINDOW, 0, -1, dtype=torch.int32).repeat_interleave(WINDOW)
        within_windows = within_segments(window_ids.to(hidden.device), window=WINDOW)
        attended = hidden + self.self_attn(self.layer_norm1(hidden), None, within_windows)
        windows = attended.reshape(-1, WINDOW, width)
        mean = windows.float().mean(1).to(windows.dtype)
        merged = mean + self.mlp(self.pre_norm(windows.flatten(1)))
        return merged[None]


class SliceTower(nn.Module):
    """`merge_after` is the index of the layer that the merger follows, or None for no merger."""

    def __init__(self, vision: Any, table_side: int, merge_after: int | None) -> None:
        super().__init__()
        config = LayerConfig.from_config(vision)
        self.num_early_layers = vision.num_hidden_layers if merge_after is None else merge_after + 1
        self.patch_embedding = Linear((NUM_CHANNELS, vision.patch_size, vision.patch_size), config.width)
        self.position_embedding = Embedding(table_side**2, config.width)
        self.encoder = LayerStack(config, vision.num_hidden_layers)
        self.vit_merger = None if merge_after is None else WindowMerger(config)
        self.post_norm = config.make_norm()
        self.skipped = () if self.vit_merger else (r"tower\.vit_merger\..*",)

    def forward(self, kwargs: Mapping[str, Tensor]) -> Tensor:
        pixels = kwargs["pixel_values"].to(self.patch_embedding.weight.dtype)
        hidden = (self.patch_embedding(pixels) + self.position_embedding(kwargs[TABLE_ROWS]))[None]
        segment_ids = kwargs[SEGMENT_IDS]
        hidden = self.encoder(hidden, [within_segments(segment_ids)] * self.num_early_layers)[-1]
        if self.vit_merger:
            within_crops = within_segments(segment_ids.reshape(-1, WINDOW)[:, 0])
            hidden = self.encoder(self.vit_merger(hidden), within_crops, first_layer=self.num_early_layers)[-1]
        return self.post_norm(hidden[0])


class MiniCPMVAdapter(HFAdapter):
    def follow_processor_options(self, config: Any, mm_processor_kwargs: Mapping[str, Any]) -> None:
        if "downsample_mode" not in mm_processor_kwargs:
            return
        mode = mm_processor_kwargs["downsample_mode"]
        if not (isinstance(mode, str) and mode in MERGE_SIZES):
            raise OptionError(f"--mm-processor-kwargs: downsample_mode must be {' or '.join(MERGE_SIZES)}, not {mode}")
        config.downsample_mode = mode

    def process(self, processor: Any, text: str, **arguments: Any) -> dict[str, np.ndarray]:
        """use_image_id is the whole processor's option. Among a video's options, it would be ignored."""
        keyword = "images_kwargs" if "images" in arguments else "videos_kwargs"
        options = dict(arguments.pop(keyword))
        arguments["use_image_id"] = options.pop("use_image_id", None)
        return super().process(processor, text, **arguments, **{keyword: options})


class MiniCPMV46(MultiModalModel):
    architectures: ClassVar[tuple[str, ...]] = ("MiniCPMV4_6ForConditionalGeneration",)
    hf_adapter = MiniCPMVAdapter
    names = Names(PREFIXES, CLIP_SUBSTRINGS)

    def __init__(self, config: Any, rope_axes: RopeAxes = None) -> None:
        super().__init__()
        _check_merges(config)
        vision = config.vision_config
        self.decoder = Decoder(config.text_config, config.tie_word_embeddings, rope_axes)

        image = self._layout(
            config,
            token_id=config.image_token_id,
            patch_size=vision.patch_size,
            table_side=vision.image_size // vision.patch_size,
            downsample_mode=config.downsample_mode,
        )
        self.encoders = {"image": image, "video": replace(image, token_id=config.video_token_id, video=True)}

        merge_after = config.insert_layer_id if image.merge_size > WINDOW_SIDE else None
        self.tower = SliceTower(vision, image.table_side, merge_after)
        window_width = WINDOW * vision.hidden_size
        self.merger = PatchMerger(LayerNorm(window_width, eps=1e-6), window_width, self.decoder.width)

    def _layout(self, config: Any, **fields: Any) -> Slices:
        return Slices(**fields)

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        return self.merger(self.tower(kwargs))


class MiniCPMV47(MiniCPMV46):
    architectures = ("MiniCPMV4_7ForConditionalGeneration",)

    def __init__(self, config: Any) -> None:
        for field in MARKER_FIELDS:
            if getattr(config, field) is None:
                raise CheckpointError(f"config.json has no {field}, which the positions of an image need")
        super().__init__(config, mrope_axes_of(config.text_config))
        self.marker_ids = {getattr(config, field) for field in MARKER_FIELDS}

    def _layout(self, config: Any, **fields: Any) -> Slices:
        return CanvasSlices(slice_start_id=config.slice_start_id, **fields)

    def prompt_positions(self, token_ids: Sequence[int], placeholders: Sequence[Placeholder]) -> np.ndarray:
        """Newlines and brackets straight after an item count as part of it, and lie at its last canvas's origin."""
        positions = self.positions(len(token_ids), placeholders)
        next_starts = [*(placeholder.start for placeholder in placeholders[1:]), len(token_ids)]
        for placeholder, next_start in zip(placeholders, next_starts):
            end = placeholder.end
            num_markers = len(list(takewhile(self.marker_ids.__contains__, token_ids[end:next_start])))
            positions[:, end : end + num_markers] = positions[0, end - 1]
            positions[:, end + num_markers :] -= num_markers
        return positions.clip(min=0)  # an item that opens the prompt has no room outside its canvas


def _check_merges(config: Any) -> None:
    """The processor counts an image's tokens for these values alone."""
    if config.downsample_mode not in MERGE_SIZES:
        raise CheckpointError(f"downsample_mode must be {' or '.join(MERGE_SIZES)}, not {config.downsample_mode}")
    sizes = {
        "merge_kernel_size": config.merge_kernel_size,
        "window_kernel_size": config.vision_config.window_kernel_size,
    }
    for name, size in sizes.items():
        if list(size) != [WINDOW_SIDE, WINDOW_SIDE]:
            raise CheckpointError(f"{name} {list(size)} is not supported; [{WINDOW_SIDE}, {WINDOW_SIDE}] is")
    if config.merger_times != 1:
        raise CheckpointError(f"merger_times {config.merger_times} is not supported; 1 is")
    if getattr(config, "drop_vision_last_layer", False):
        raise CheckpointError("drop_vision_last_layer is not supported")
    if not 0 <= config.insert_layer_id < config.vision_config.num_hidden_layers:
        raise CheckpointError(f"insert_layer_id {config.insert_layer_id} is none of the tower's layers")
