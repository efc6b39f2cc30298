"""Hosts that differ refuse to start, and name the difference."""

from collections.abc import Mapping
from typing import Any

from tpu_mm.errors import OptionError
from tpu_mm.hosts.group import Group

SHOWN = 3


def agree(group: Group, what: str, facts: Mapping[str, Any]) -> None:
    first, *others = group.gather(dict(facts))
    for host, theirs in enumerate(others, 1):
        if names := [name for name in first | theirs if first.get(name) != theirs.get(name)]:
            shown = "; ".join(
                f"{name} is {_shown(theirs.get(name))} on host {host} and {_shown(first.get(name))} on host 0"
                for name in names[:SHOWN]
            )
            more = f"; and {len(names) - SHOWN} more" if len(names) > SHOWN else ""
            raise OptionError(f"the hosts' {what} differ: {shown}{more}")


def _shown(value: Any) -> str:
    return "not set" if value is None else str(value)[:80]
