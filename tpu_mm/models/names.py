"""Between a checkpoint's tensor names and ours, in both directions."""

from collections.abc import Mapping
from dataclasses import dataclass, field

DECODER = "decoder."  # whatever else a model has serves its media

Spellings = Mapping[str, tuple[str, ...]]  # a published middle -> ours; several cut a fused tensor into equal parts


@dataclass(frozen=True)
class Names:
    # A published beginning -> ours. The longest match counts. Where several mean the same, the hub's comes first.
    prefixes: Mapping[str, str]
    spellings: Spellings = field(default_factory=dict)  # outside the decoder
    decoder_spellings: Spellings = field(default_factory=dict)

    def ours(self, published: str) -> list[str]:
        prefix = max((each for each in self.prefixes if published.startswith(each)), key=len, default="")
        names = [self.prefixes.get(prefix, "") + published.removeprefix(prefix)]
        for theirs, parts in self._spellings(names[0]).items():
            if theirs in published:
                names = [name.replace(theirs, part) for name in names for part in parts]
        return names

    def published(self, ours: str) -> str:
        matching = (theirs for theirs, mine in self.prefixes.items() if ours.startswith(mine))
        prefix = max(matching, key=lambda theirs: len(self.prefixes[theirs]))
        name = prefix + ours.removeprefix(self.prefixes[prefix])
        for theirs, parts in self._spellings(ours).items():
            for part in parts:
                name = name.replace(part, theirs)
        return name

    def _spellings(self, ours: str) -> Spellings:
        return self.decoder_spellings if ours.startswith(DECODER) else self.spellings


def llava_prefixes(projector: Mapping[str, str]) -> dict[str, str]:
    """The decoder and projector where LLaVA and its many followers keep them, on the hub and after save_pretrained."""
    return {
        "language_model.model.": DECODER,
        "language_model.lm_head.": "decoder.lm_head.",
        **{f"multi_modal_projector.{theirs}": ours for theirs, ours in projector.items()},
        "model.language_model.": DECODER,
        "lm_head.": "decoder.lm_head.",
        **{f"model.multi_modal_projector.{theirs}": ours for theirs, ours in projector.items()},
    }
