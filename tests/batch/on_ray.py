"""Run in a network namespace of its own: starts a cluster, runs the command on it, and kills a replica in mid-job."""

import fcntl
import os
import re
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import ray

from tests.support.servers import until

SET_FLAGS, UP = 0x8914, 0x49


def start_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sH14x", b"lo", UP))


def main(output, *words):
    start_loopback()
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        open(log := Path(folder, "log"), "w") as file,
    ):
        options = {"include_dashboard": False, "object_store_memory": 2**28, "log_to_driver": False}
        address = ray.init("local", num_cpus=2, _temp_dir=folder, **options).address_info["gcs_address"]
        command = [sys.executable, "-m", "tpu_mm", *words, "--ray-address", address, "--replicas=2"]
        job = subprocess.Popen(command, stderr=file)

        def replicas():
            return re.findall(r"replica is ready .* process (\d+)", log.read_text())

        try:
            until(lambda: job.poll() is not None or (len(replicas()) == 2 and Path(output).stat().st_size > 10**5))
            assert job.poll() is None
            os.kill(int(replicas()[0]), signal.SIGKILL)
            print("killed at", Path(output).read_text().count("\n"), flush=True)
            assert job.wait(600) == 0
        finally:
            job.kill()
            print(log.read_text(), file=sys.stderr)
            ray.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
