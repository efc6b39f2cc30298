"""JAX's coordination service, once the hosts' devices have joined."""

import re
from pathlib import Path

import pytest

from tests.support.processes import listening

JOINED = Path(__file__).with_name("joined_host.py")

pytestmark = pytest.mark.slow


def joined(hosts):
    started = hosts.all(2, JOINED)
    for host in started:
        host.says("joined")
    return started


def test_it_still_answers_on_its_port_and_ends_quietly(hosts):
    driver, follower = joined(hosts)
    for name, host in {"driver": driver, "follower": follower}.items():
        host.tell(name)
        host.says(f"{name} answered")
    assert ("127.0.0.1", int(hosts.coordinator.split(":")[1]) + 2) in listening(driver.process)
    driver.process.stdin.close()
    driver.process.stdin = None
    for host in (driver, follower):
        assert not re.search(r"^[WEF]\d{4} ", host.exits(0).err, re.MULTILINE)


def test_it_aborts_no_follower_when_host_0_dies_and_the_next_run_gets_its_port(hosts):
    driver, follower = joined(hosts)
    driver.process.kill()
    assert re.search(r"host 0 \(.*\) has died", follower.exits(1).last_words)
    joined(hosts)
