"""Each name's devices and hosts: in our table, and as libtpu describes them."""

import json
import subprocess
import sys

import pytest

from precompile.target import accelerator

# Devices and hosts. A two-core chip's name counts cores; v4 and v5p run a chip as one device, and tpu7x as two.
TARGETS = {
    "v4-2": (1, 1),
    "v4-8": (4, 1),
    "v4-16": (8, 2),
    "v4-32": (16, 4),
    "v4-128": (64, 16),
    "v5e-1": (1, 1),
    "v5e-4": (4, 1),
    "v5e-8": (8, 1),
    "v5e-16": (16, 4),
    "v5e-32": (32, 8),
    "v5e-256": (256, 64),
    "v5litepod-8": (8, 1),
    "v5litepod-16": (16, 4),
    "v5p-2": (1, 1),
    "v5p-8": (4, 1),
    "v5p-16": (8, 2),
    "v5p-64": (32, 8),
    "v5p-384": (192, 48),
    "v6e-1": (1, 1),
    "v6e-4": (4, 1),
    "v6e-8": (8, 1),
    "v6e-16": (16, 4),
    "v6e-64": (64, 16),
    "tpu7x-2": (2, 1),
    "tpu7x-8": (8, 1),
    "tpu7x-16": (16, 2),
    "tpu7x-128": (128, 16),
}
DESCRIBE = """
import json, sys
from precompile.target import named
targets = {name: named(name) for name in sys.argv[1:]}
print(json.dumps({name: [each.name, len(each.devices), each.hosts] for name, each in targets.items()}))
"""


def test_the_table_fixes_devices_and_hosts():
    assert {name: (accelerator(name).devices, accelerator(name).hosts) for name in TARGETS} == TARGETS


@pytest.mark.parametrize("name", ["v5e-8", "v6e-8"])
def test_eight_chips_are_one_host_or_two(name):
    assert [accelerator(name, hosts).host_grid for hosts in (None, 1, 2)] == [(2, 4, 1), (2, 4, 1), (2, 2, 1)]
    assert (accelerator(name, 2).name, accelerator(name, 2).devices, accelerator(name, 2).hosts) == (name, 8, 2)


@pytest.mark.parametrize(("name", "hosts", "has"), [("v6e-8", 4, "1 or 2"), ("v5e-4", 2, "1"), ("v4-16", 1, "2")])
def test_a_number_of_hosts_that_a_slice_never_has_is_refused(name, hosts, has):
    with pytest.raises(
        ValueError, match=f"--num-hosts is {hosts}, but {name} has {has}(; for one of them alone, name .*)?$"
    ):
        accelerator(name, hosts)


@pytest.mark.libtpu
def test_libtpu_describes_eight_chips_on_two_hosts():
    program = "from precompile.target import named; print(named('v6e-8', num_hosts=2).hosts)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["2"]


@pytest.mark.libtpu
def test_libtpu_describes_the_same():
    done = subprocess.run([sys.executable, "-c", DESCRIBE, *TARGETS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {name: [name.replace("litepod", "e"), *each] for name, each in TARGETS.items()}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("v5e-2", "v5e comes as v5e-1, v5e-4, v5e-8,"),
        ("v4", "v4 comes as v4-2, v4-8,"),
        ("v3-8", "such as v4-8, v5e-4,"),
    ],
)
def test_an_unknown_name_lists_those_that_exist(name, message):
    with pytest.raises(ValueError, match=message):
        accelerator(name)
