"""tpu-mm with slow steps, which fail or hang once the file named by FAULT says so.

On one host it is scripted. Several hosts run the real graphs.
"""

import os
import threading
import time
from pathlib import Path

from tests.support.scripted import run_scripted_command
from tpu_mm.runner.model_runner import ModelRunner

FAULT, usual = Path(os.environ["FAULT"]), ModelRunner.execute_model


def start(runner, plan):
    time.sleep(0.05)
    if FAULT.exists() and FAULT.read_text() == "hang":
        threading.Event().wait()
    if FAULT.exists() and FAULT.read_text() == "fail":
        raise RuntimeError("the device is on fire")
    return usual(runner, plan)


if __name__ == "__main__":
    ModelRunner.execute_model = start
    run_scripted_command()
