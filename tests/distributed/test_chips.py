"""Which chips a lone process or a replica takes. The PCI bus is a stand-in, and libtpu never starts."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
from jax._src import hardware_utils
from jax._src.clusters import cloud_tpu_cluster

from precompile import extras, target
from tpu_mm.config.sources import load_config
from tpu_mm.distributed.chips import assign_chips, replica_chips_on
from tpu_mm.engine.bootstrap import join_hosts
from tpu_mm.errors import OptionError

# What Kubernetes gives worker 2 of a v6e-16.
IN_A_SLICE = {
    "TPU_WORKER_HOSTNAMES": "a,b,c,d",
    "TPU_PROCESS_ADDRESSES": "a:8471,b:8471,c:8471,d:8471",
    "TPU_PROCESS_PORT": "8471",
    "TPU_WORKER_ID": "2",
    "TPU_HOST_BOUNDS": "2,2,1",
    "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1",
}


@pytest.fixture
def host(monkeypatch):
    def set_up(num_chips, generation="v6e", **variables):
        chips = num_chips, hardware_utils.TpuVersion[generation]
        monkeypatch.setattr(hardware_utils, "num_available_tpu_chips_and_device_id", lambda: chips)
        monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", True)
        del os.environ["JAX_PLATFORMS"]
        os.environ.update(variables)

    with mock.patch.dict(os.environ):
        yield set_up


def changed_by(action):
    before = dict(os.environ)
    action()
    return {name: value for name, value in os.environ.items() if before.get(name) != value}


def joining(**options):
    return changed_by(lambda: join_hosts(load_config(options)))


def chips_of(dp_size, tp_size=None, **more):
    return assign_chips(load_config({"data_parallel_size": dp_size, "tensor_parallel_size": tp_size, **more}))


def test_a_lone_process_on_a_slice_is_told_that_it_is_the_whole_slice(host):
    host(4, **IN_A_SLICE)
    assert joining(num_hosts=1) == {
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_HOST_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "2,2,1",
        "TPU_PROCESS_ADDRESSES": "localhost:8476",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_PROCESS_PORT": "8476",
        "CLOUD_TPU_TASK_ID": "0",
        "TPU_WORKER_ID": "0",
    }
    assert joining(num_hosts=1) == joining() == {}, "a second engine in the process is alone too"


@pytest.mark.parametrize(("num_chips", "variables"), [(0, {}), (4, {"JAX_PLATFORMS": "cpu"})])
def test_nothing_is_set_for_the_cpu(num_chips, variables, host):
    host(num_chips, **variables)
    assert joining(num_hosts=1) == joining(data_parallel_size=9) == {}
    assert chips_of(3) == [[], [], []]


@pytest.mark.parametrize(
    ("assigned", "bounds", "port"),
    [(range(8), "2,4,1", "8476"), (range(4, 8), "2,2,1", "8480"), ([2, 3], "1,2,1", "8478"), ([5], "1,1,1", "8481")],
)
def test_the_task_that_fills_the_bundle_takes_the_chips_that_ray_assigns(assigned, bounds, port, host, monkeypatch):
    from ray._private.accelerators.tpu import TPUAcceleratorManager

    from tpu_mm.batch.replicas import _call_with_engine_config

    host(8)
    monkeypatch.setattr(TPUAcceleratorManager, "get_current_node_num_accelerators", lambda: 8)
    TPUAcceleratorManager.set_current_process_visible_accelerator_ids(list(map(str, assigned)))
    monkeypatch.setattr("tpu_mm.engine.config.create_engine_config", lambda config: dict(os.environ))
    seen = _call_with_engine_config(dict, load_config({"num_hosts": 1}))
    assert (seen["TPU_PROCESS_BOUNDS"], seen["TPU_PROCESS_PORT"]) == ("1,1,1", port)
    assert seen["TPU_CHIPS_PER_PROCESS_BOUNDS"] == seen["TPU_CHIPS_PER_HOST_BOUNDS"] == bounds
    assert ("ALLOW_MULTIPLE_LIBTPU_LOAD" in seen) == (len(assigned) < 8)


@pytest.mark.parametrize(("own", "expected"), [("1,4,1", "1,4,1"), ("2,4,1", "2,2,1")])
def test_the_users_bounds_stay_if_they_are_for_that_many_chips(own, expected, host):
    host(8, TPU_VISIBLE_CHIPS="0,1,2,3", TPU_CHIPS_PER_PROCESS_BOUNDS=own)
    assert joining(num_hosts=1)["TPU_CHIPS_PER_HOST_BOUNDS"] == expected == os.environ["TPU_CHIPS_PER_PROCESS_BOUNDS"]


@pytest.mark.parametrize(
    ("visible", "message"),
    [("0,1,2", "but 3 are visible"), ("0,8", "from 0 to 7"), ("1,1", "different chips"), ("all", "is 'all'")],
)
def test_chips_that_no_process_can_take_are_refused(visible, message, host):
    host(8, TPU_VISIBLE_CHIPS=visible)
    with pytest.raises(OptionError, match=message):
        joining(num_hosts=1)


@pytest.mark.parametrize(
    ("machine", "sizes", "expected"),
    [
        ((8, "v6e"), (8, None), [[0], [1], [2], [3], [4], [5], [6], [7]]),
        ((8, "v6e"), (2, None), [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ((8, "v6e"), (3, None), [[0, 1], [2, 3], [4, 5]]),
        ((8, "v5e"), (2, 1), [[0], [1]]),
        ((8, "v5e"), (2, 3), [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ((4, "v5p"), (2, 2), [[0, 1], [2, 3]]),
        ((4, "tpu7x"), (4, 2), [[0], [1], [2], [3]]),
    ],
)
def test_each_replica_gets_chips_of_its_own(machine, sizes, expected, host):
    host(*machine)
    assert chips_of(*sizes) == expected


@pytest.mark.parametrize("name", ["TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"])
def test_replicas_share_only_the_visible_chips(name, host):
    host(8, **{name: "4,5,6,7"})
    assert chips_of(2) == [[4, 5], [6, 7]]


def test_replicas_that_do_not_fit_are_refused(host):
    host(8)
    with pytest.raises(OptionError, match="--data-parallel-size is 9, but this host has 8 TPU chips"):
        chips_of(9)
    with pytest.raises(OptionError, match=r"size 3 with --tensor-parallel-size 4 does not fit: .* 2 device"):
        chips_of(3, 4)


def test_replicas_take_one_host_of_a_slice_only_when_told_to(host):
    host(4, **IN_A_SLICE)
    with pytest.raises(OptionError, match=r"--data-parallel-size .* this slice has 4; .* --num-hosts 1"):
        chips_of(2)
    with pytest.raises(OptionError, match=r"--data-parallel-size .* --num-hosts is 4; .* --num-hosts 1"):
        chips_of(2, num_hosts=4)
    with pytest.raises(OptionError, match=r"--data-parallel-size .* v6e-16 has 4; .* --num-hosts 1"):
        replica_chips_on("v6e-16", load_config({"data_parallel_size": 2}))
    assert chips_of(2, num_hosts=1) == [[0, 1], [2, 3]]
    assert replica_chips_on("v6e-16", load_config({"data_parallel_size": 2, "num_hosts": 1})) == 2


@pytest.mark.parametrize(
    ("name", "dp_size", "topology"),
    [("v6e-8", 2, "v6e:2x2"), ("v6e-8", 4, "v6e:1x2"), ("v6e-8", 8, "v6e:1x1"), ("v5p-8", 2, "v5p:1x2x1")],
)
def test_precompile_describes_the_chips_that_a_replica_will_see(name, dp_size, topology, host, monkeypatch):
    class Described(Exception):
        pass

    def describe(topology, platform, chips_per_host_bounds, **others):
        raise Described(topology, ",".join(map(str, chips_per_host_bounds)))

    from tpu_mm.cli import precompile

    whole = target.accelerator(name)
    host(whole.num_chips, whole.chip.name)
    monkeypatch.setitem(extras.PACKAGES, "tpu", "jax")  # as if libtpu were installed
    monkeypatch.setattr(target.topologies, "get_topology_desc", describe)
    on_the_device = joining(data_parallel_size=dp_size)
    with pytest.raises(Described) as caught:
        precompile.run(SimpleNamespace(plan_only=False, target=name), load_config({"data_parallel_size": dp_size}))
    assert caught.value.args == (topology, on_the_device["TPU_CHIPS_PER_PROCESS_BOUNDS"])
