"""The scripted engine's process, on a host that seems to have eight chips.

Where JAX would start libtpu, it writes its variables into the folder named by VARIABLES, and goes on with the CPU.
"""

import json
import os
from pathlib import Path

from jax._src import hardware_utils

from precompile.target import attached
from tests.support.scripted import run_scripted_engine
from tpu_mm.engine import config


def eight_chips():
    return 8, hardware_utils.TpuVersion.v6e


def record_and_take_the_cpu(tp_size):
    variables = {name: value for name, value in os.environ.items() if "TPU" in name}
    Path(os.environ["VARIABLES"], str(os.getpid())).write_text(json.dumps(variables))
    hardware_utils.num_available_tpu_chips_and_device_id = lambda: (0, None)
    return attached(tp_size)


if __name__ == "__main__":
    hardware_utils.num_available_tpu_chips_and_device_id = eight_chips
    config.attached = record_and_take_the_cpu
    run_scripted_engine()
