"""The tpu-mm command, with the module that its first argument names as the engine's process."""

import os
import sys

from tpu_mm.cli.main import main
from tpu_mm.engine import core_client

if __name__ == "__main__":
    core_client.ENGINE_MODULE = sys.argv.pop(1)
    os.environ.pop("VLLM_ENABLE_V1_MULTIPROCESSING", None)  # the `scripted` fixture sets it for the tests' own process
    main()
