"""The engine's process, with slow steps, which fail or hang once the file named by FAULT says so.

On one host it is scripted. Several hosts run the real graphs.
"""

import os
import threading
import time
from pathlib import Path

from tests.support.scripted import run_scripted_engine
from tpu_mm.runner.model_runner import ModelRunner

FAULT = Path(os.environ["FAULT"])
execute_model = ModelRunner.execute_model


def faulty_execute_model(runner, scheduler_output):
    time.sleep(0.05)
    if FAULT.exists() and FAULT.read_text() == "hang":
        threading.Event().wait()
    if FAULT.exists() and FAULT.read_text() == "fail":
        raise RuntimeError("the device is on fire")
    return execute_model(runner, scheduler_output)


if __name__ == "__main__":
    ModelRunner.execute_model = faulty_execute_model
    run_scripted_engine()
