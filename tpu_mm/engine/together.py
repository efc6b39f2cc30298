"""Runs one command or script on every host: host 0 goes on with it, and the others follow its plans."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from precompile.errors import PrecompileError
from tpu_mm.config.options import Config
from tpu_mm.engine.logs import show_logs
from tpu_mm.errors import HostError, UserError
from tpu_mm.hosts.ending import end_with_this_process
from tpu_mm.hosts.group import Driver, Follower, Group
from tpu_mm.hosts.membership import find_membership

if TYPE_CHECKING:
    from tpu_mm.engine.slice import Slice

log = logging.getLogger(__name__)

_slice: "Slice | None" = None  # a process can join only one


def current_slice() -> "Slice | None":
    return _slice


@contextmanager
def on_every_host(config: Config, follow: bool = True) -> Iterator[None]:
    """Only host 0 runs the body, unless `follow` is off. An error in it ends every host."""
    global _slice
    show_logs()
    group = _slice.group if _slice else _meet(config)
    try:
        if group and not _slice:
            from tpu_mm.engine.slice import Slice  # after meeting, which should not wait for torch to import

            _slice = Slice(group, config, serving=follow)
        if _slice and follow and _slice.group.membership.host:
            _slice.follow()
        yield
    except BaseException as error:
        if group and not isinstance(error, BrokenPipeError):
            if isinstance(group, Follower) and not isinstance(error, UserError | PrecompileError | HostError):
                traceback.print_exc()
            group.fail(error)
        raise


def _meet(config: Config) -> Group | None:
    if not (membership := find_membership(config)):
        return None
    log.info("host %d of %d, meeting the others at %s", membership.host, membership.hosts, membership.coordinator)
    if membership.host:
        return Follower(membership, config.host_timeout, config.join_timeout)
    driver = Driver(membership, config.host_timeout, config.join_timeout)
    end_with_this_process(driver)
    return driver
