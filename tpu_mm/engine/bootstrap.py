"""Runs one command or script on every host: host 0 goes on with it, and the others follow its plans."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from tpu_mm.config.options import Config
from tpu_mm.distributed.cluster import find_membership, find_network
from tpu_mm.distributed.driver import Driver, end_with_this_process
from tpu_mm.distributed.follower import Follower
from tpu_mm.distributed.group import Group
from tpu_mm.process import show_logs

if TYPE_CHECKING:
    from tpu_mm.engine.executor import HostSession

log = logging.getLogger(__name__)

_slice: "HostSession | None" = None  # a process can join only one


def current_hosts() -> "HostSession | None":
    return _slice


def join_hosts(config: Config, follow: bool = True) -> None:
    """Returns only on host 0, or on a host that is alone, unless `follow` is off."""
    global _slice
    show_logs()
    if _slice or not (group := _meet(config)):
        return
    with group.all_or_none():
        from tpu_mm.engine.executor import HostSession  # after meeting, which should not wait for torch to import

        _slice = HostSession(group, config, serving=follow)
        if follow and group.membership.host:
            _slice.follow()


@contextmanager
def on_every_host(config: Config, follow: bool = True) -> Iterator[None]:
    """For a command: it joins the hosts, and an error in its body ends them all."""
    join_hosts(config, follow)
    with _slice.group.all_or_none() if _slice else nullcontext():
        yield


def _meet(config: Config) -> Group | None:
    if not (membership := find_membership(config)):
        return None
    log.info("host %d of %d, meeting the others at %s", membership.host, membership.hosts, membership.coordinator)
    network = find_network(membership, config)
    if membership.host:
        return Follower(network, config.host_timeout, config.join_timeout)
    driver = Driver(network, config.host_timeout, config.join_timeout)
    end_with_this_process(driver)
    return driver
