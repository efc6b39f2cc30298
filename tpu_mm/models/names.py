"""Between a checkpoint's tensor names and ours, in both directions."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Names:
    # A published beginning -> ours. The longest match counts. Where several mean the same, the hub's comes first.
    prefixes: Mapping[str, str]
    # Outside the decoder, a published middle -> ours. Several of ours cut a fused tensor into equal parts.
    spellings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def ours(self, published: str) -> list[str]:
        prefix = max((each for each in self.prefixes if published.startswith(each)), key=len, default="")
        names = [self.prefixes.get(prefix, "") + published.removeprefix(prefix)]
        for theirs, parts in self.spellings.items():
            if theirs in published:
                names = [name.replace(theirs, part) for name in names for part in parts]
        return names

    def published(self, ours: str) -> str:
        matching = (theirs for theirs, mine in self.prefixes.items() if ours.startswith(mine))
        prefix = max(matching, key=lambda theirs: len(self.prefixes[theirs]))
        name = prefix + ours.removeprefix(self.prefixes[prefix])
        if not ours.startswith("decoder."):  # decoders are spelled alike everywhere
            for theirs, parts in self.spellings.items():
                for part in parts:
                    name = name.replace(part, theirs)
        return name
