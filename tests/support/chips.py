"""A machine with TPU chips, as far as a PCI bus shows them. It has no network, so no metadata server can be asked."""

import os
import shlex

GOOGLE = "0x1ae0"
DEVICE_IDS = {"v4": "0x005e", "v5e": "0x0063", "v5p": "0x0062", "v6e": "0x006f", "tpu7x": "0x0076"}
NETWORK_CARD = "0x0042"  # every Google Cloud VM may have one, under the same vendor id


def unshare(*namespaces):
    """The start of a command that runs the rest in new namespaces."""
    return ["unshare", *namespaces, *(["--map-root-user"] if os.geteuid() else [])]


def with_pci_devices(device_ids, folder, network=False):
    """The start of a command that runs the rest on a machine with these devices of Google's."""
    bus = folder / "pci"
    for number, device_id in enumerate(device_ids):
        device = bus / f"0000:00:{number:02}.0"
        device.mkdir(parents=True)
        (device / "vendor").write_text(f"{GOOGLE}\n")
        (device / "device").write_text(f"{device_id}\n")
    script = f'mount --bind {shlex.quote(str(bus))} /sys/bus/pci/devices && exec "$@"'
    return [*unshare("--mount", *([] if network else ["--net"])), "sh", "-c", script, "sh"]


def on_tpu_vm(generation, folder):
    return with_pci_devices([DEVICE_IDS[generation]] * 4 + [NETWORK_CARD], folder)
