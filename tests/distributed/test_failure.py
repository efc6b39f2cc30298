"""How hosts meet and end. Each is a real process; test_slice.py has ones with a model."""

import signal
import socket
import time
from pathlib import Path

import pytest

from tests.support.tiers import slow_unless

BARE = Path(__file__).with_name("bare_host.py")
QUICK = {"TPU_MM_HOST_TIMEOUT": "2"}
DEADLINE = 30  # far less than the hosts would wait if they missed it, which is for ever


def met(hosts, count=3, *words, **variables):
    started = hosts.all(count, BARE, *words, **variables)
    for host in started:
        host.says(f"met {list(range(count))}")
    return started


@pytest.mark.parametrize("how", slow_unless([signal.SIGKILL], [signal.SIGKILL, signal.SIGSTOP]))
def test_a_follower_that_dies_or_freezes_is_named_by_the_others(how, hosts):
    driver, other, victim = met(hosts, **QUICK)
    driver.tell("wait in a collective")
    victim.process.send_signal(how)
    for host in (driver, other):
        assert "host 2 (" in host.exits(1, DEADLINE).last_words and "has died, or has been silent" in host.last_words
    assert "the call failed: host 2" in driver.out


@pytest.mark.parametrize("how", slow_unless([signal.SIGSTOP], [signal.SIGKILL, signal.SIGSTOP]))
def test_a_driver_that_dies_or_freezes_is_named(how, hosts):
    driver, follower = met(hosts, 2, **QUICK)
    driver.process.send_signal(how)
    assert "host 0 (127.0.0.1) has died" in follower.exits(1, DEADLINE).last_words


@pytest.mark.parametrize("stuck", slow_unless([2], [0, 2]))
def test_a_live_host_that_holds_up_a_step_is_named(stuck, hosts):
    started = met(hosts, **QUICK)
    for number, host in enumerate(started):
        host.tell("hang before the launch" if number == stuck else "wait in a collective")
    for host in started:
        assert f"a step has hung on host {stuck} (" in host.exits(1, DEADLINE).last_words
        assert host.last_words.count("host ") == 1


@pytest.mark.slow
def test_an_idle_slice_outlives_every_timeout_a_latecomer_and_a_stray_connection(hosts):
    started = met(hosts, 2, **QUICK)
    for host in started:
        host.tell("step")
    assert "had no room for this host" in hosts.one(1, 2, BARE, TPU_MM_JOIN_TIMEOUT="2").exits(1).last_words
    with socket.create_connection(tuple(hosts.coordinator.split(":"))) as health_check:
        health_check.sendall(b"GET / HTTP/1.1\r\n\r\n")
    time.sleep(9)  # with the latecomer's wait, past a follower's patience with a step: five timeouts
    assert [host.process.poll() for host in started] == [None, None]

    started[1].process.kill()  # and an idle driver still ends with its follower
    assert "host 1 (" in started[0].exits(1, DEADLINE).last_words


@pytest.mark.parametrize(
    ("how", "words"), [(signal.SIGINT, []), (signal.SIGINT, ["--like-the-command"]), (signal.SIGTERM, [])]
)
def test_a_signal_on_host_0_stops_them_all_in_the_middle_of_a_step(how, words, hosts):
    driver, follower = started = met(hosts, 2, *words)
    for host in started:
        host.tell("wait in a collective")
    driver.process.send_signal(how)
    driver.exits(-how, DEADLINE)
    assert "host 0 has stopped" in follower.exits(0, DEADLINE).last_words


@pytest.mark.parametrize(
    ("host", "action", "status", "said"),
    [
        (0, "exit", 0, "host 0 has stopped"),
        pytest.param(0, "crash", 1, "failed: division by zero", marks=pytest.mark.slow),
        (1, "fail", 1, "on fire"),
    ],
)
def test_the_others_share_a_hosts_outcome(host, action, status, said, hosts):
    started = met(hosts, 2)
    started[host].tell(action)
    started[host].exits(status, DEADLINE)
    assert said in started[1 - host].exits(status, DEADLINE).last_words


@pytest.mark.slow
@pytest.mark.parametrize("state", [signal.SIGCONT, signal.SIGSTOP], ids=["refusing", "silent"])
def test_the_next_run_meets_though_its_follower_first_reached_the_old_host_0(state, hosts):
    old, _ = met(hosts, 2)
    old.process.send_signal(state)
    early = hosts.one(1, 2, BARE)
    early.says("belongs to another run" if state == signal.SIGCONT else "meeting the others")
    time.sleep(1)
    old.process.kill()
    old.process.wait()
    for host in (hosts.one(0, 2, BARE, TPU_MM_JOIN_TIMEOUT=str(DEADLINE)), early):
        host.says("met [0, 1]")


@pytest.mark.slow
def test_a_host_that_never_comes_is_named(hosts):
    alone = hosts.one(1, 3, BARE, TPU_MM_JOIN_TIMEOUT="1")
    assert f"host 0 did not answer at {hosts.coordinator} within 1 s" in alone.exits(1).last_words
    present = hosts.one(1, 3, BARE)
    present.says("meeting the others")
    for host in (hosts.one(0, 3, BARE, TPU_MM_JOIN_TIMEOUT="2"), present):
        assert f"host 2 did not join {hosts.coordinator} within 2 s" in host.exits(1).last_words


@pytest.mark.parametrize(
    ("places", "said"),
    [([(0, 2), (1, 3)], "--num-hosts is 3 on host 1 and 2 on host 0"), ([(0, 3), (1, 3), (1, 3)], "two hosts have")],
)
def test_hosts_that_disagree_on_who_is_there_refuse_to_start(places, said, hosts):
    for host in [hosts.one(*place, BARE) for place in places]:
        assert host.process.wait(60) and said in host.last_words


def test_a_port_in_use_is_named(hosts):
    with socket.create_server(("127.0.0.1", int(hosts.coordinator.split(":")[1]))):
        assert "Address already in use" in hosts.one(0, 2, BARE).exits(1).last_words
