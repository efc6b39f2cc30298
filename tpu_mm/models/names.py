"""Between a checkpoint's tensor names and ours, in both directions."""

from collections.abc import Mapping
from dataclasses import dataclass, field

DECODER = "decoder."  # whatever else a multimodal model has serves its media

Spellings = Mapping[str, tuple[str, ...]]  # a published middle -> ours; several cut a fused tensor into parts

OPT_LAYER = {  # and Whisper's
    ".self_attn_layer_norm.": (".layer_norm1.",),
    ".final_layer_norm.": (".layer_norm2.",),
    ".out_proj.": (".o_proj.",),
    ".fc1.": (".mlp.fc1.",),
    ".fc2.": (".mlp.fc2.",),
}


@dataclass(frozen=True)
class Names:
    # A published beginning -> ours. The longest match counts. Where several mean the same, the hub's comes first.
    prefixes: Mapping[str, str]
    spellings: Spellings = field(default_factory=dict)  # outside the decoder
    transposed: tuple[str, ...] = ()  # published middles of matrices that are stored as [in, out]
    by_head: tuple[str, ...] = ()  # and of fused tensors whose parts take turns, a head at a time
    continued: Mapping[str, str] = field(default_factory=dict)  # the middle of a tensor -> that of one with more rows
    decoder_spellings: Spellings = field(default_factory=dict)  # its variant knows them

    def ours(self, published: str) -> list[str]:
        prefix = max((each for each in self.prefixes if published.startswith(each)), key=len, default="")
        names = [moved := self.prefixes.get(prefix, "") + published.removeprefix(prefix)]
        for theirs, parts in self._spellings(moved).items():
            if theirs in moved and theirs in names[0]:
                names = [name.replace(theirs, part) for name in names for part in parts]
        return names

    def published(self, ours: str) -> str:
        matching = (theirs for theirs, mine in self.prefixes.items() if ours.startswith(mine))
        prefix, name = max(matching, key=lambda theirs: len(self.prefixes[theirs])), ours
        for theirs, parts in self._spellings(ours).items():
            for part in [part for part in parts if part in ours]:
                name = name.replace(part, theirs)
        return prefix + (name if name.startswith(self.prefixes[prefix]) else ours).removeprefix(self.prefixes[prefix])

    def _spellings(self, ours: str) -> Spellings:
        return self.decoder_spellings if ours.startswith(DECODER) else self.spellings


def under(starts: tuple[str, ...], parts: Mapping[str, str]) -> dict[str, str]:
    """Prefixes for parts that may lie under any of several starts."""
    return {start + theirs: ours for start in starts for theirs, ours in parts.items()}


def llava_prefixes(projector: Mapping[str, str]) -> dict[str, str]:
    """The decoder and projector where LLaVA and its many followers keep them, on the hub and after save_pretrained."""
    return {
        **dict.fromkeys(["language_model.model.", "language_model.", "model.language_model."], DECODER),
        **dict.fromkeys(["language_model.lm_head.", "lm_head."], "decoder.lm_head."),
        **under(("multi_modal_projector.", "model.multi_modal_projector."), projector),
    }
