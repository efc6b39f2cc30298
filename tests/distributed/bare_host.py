"""A host with no model and no devices. It meets the others, and then does as each line of its input says."""

import signal
import sys
import threading

from tpu_mm.config.sources import load_config
from tpu_mm.engine.bootstrap import _meet
from tpu_mm.errors import HostError
from tpu_mm.process import show_logs

signal.signal(signal.SIGINT, signal.SIG_DFL if "--like-the-command" in sys.argv else signal.default_int_handler)
show_logs()
group = _meet(load_config({}))
forever = threading.Event().wait
actions = {
    "step": lambda: group.call(group.progress.counted(lambda: None)),
    "wait in a collective": lambda: group.call(group.progress.counted(forever)),
    "hang before the launch": lambda: group.call(forever),
    "fail": lambda: group.fail(RuntimeError("the disk is on fire")),
    "crash": lambda: 1 / 0,
    "exit": sys.exit,
}
try:
    print("met", group.gather(group.membership.host_id), flush=True)
    for line in sys.stdin:
        actions[line.strip()]()
        print("done:", line, flush=True)
except HostError as error:
    print("the call failed:", error, flush=True)
    raise
