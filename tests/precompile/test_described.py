"""Targets that are known from their table alone."""

import pytest

from precompile.described import described
from precompile.errors import BadTarget
from precompile.target import CHIPS, slices_of


@pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)
def test_each_slice_has_its_tables_devices_and_hosts(chip):
    for offer in slices_of(chip)[:8]:
        target = described(offer.name)
        assert (target.name, target.platform, target.chip) == (offer.name, "tpu", chip)
        assert (target.mesh.size, target.hosts) == (offer.devices, offer.hosts)
        assert target.mesh.abstract_device.device_kind == chip.kind


def test_a_part_of_one_host_can_be_used_and_a_part_of_several_cannot():
    assert [described("v5e-4", size).name for size in (1, 2)] == ["v5e-1", "v5e-4"]
    with pytest.raises(BadTarget, match="v5e-16 spans 4 hosts"):
        described("v5e-16", 4)
