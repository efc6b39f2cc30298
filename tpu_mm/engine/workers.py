"""Worker processes, for work that a client's input can make crash or run for ever. Unlike threads, they can be killed.

Loading a tokenizer or a processor takes seconds. So a template process loads it once, and each worker is a fork of the
template, which takes milliseconds. Run as a module, this file is the template.
"""

import gc
import itertools
import logging
import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

from precompile.errors import first_line
from tpu_mm.engine.channel import Channel, name_this_process, start_child
from tpu_mm.errors import EngineDeadError, WorkerCrashed
from tpu_mm.process import Priority, lower_priority, show_logs

log = logging.getLogger("tpu_mm.engine.workers")

Serve = Callable[[Channel], None]  # a worker's whole life

MAX_LOAD_SECONDS = 600
MAX_FORK_SECONDS = 30
PARENT_POLL_SECONDS = 0.5
# To the template: a worker's number and its priority. With a socket it starts that worker, and without one it kills it.
ORDER = struct.Struct("qq")
# A fork has only the thread that made it, so the template must start no other. It must never open a TPU either.
TEMPLATE_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "JAX_PLATFORMS": "cpu",
}


class Worker:
    """One thread talks to it, and any thread may kill it.

    `send` and `receive` raise WorkerCrashed, or TimeoutError if the worker is silent for longer than its deadline.
    """

    def __init__(self, name: str, channel: Channel, order_kill: Callable[[], None]) -> None:
        self.channel = channel
        self._name = name
        self._order_kill = order_kill

    @property
    def has_died(self) -> bool:
        """For an idle worker, which sends nothing."""
        poll = select.poll()
        poll.register(self.channel.socket, select.POLLIN)
        return bool(poll.poll(0))

    def send(self, message: Any) -> None:
        try:
            self.channel.send(message)
        except EOFError:
            raise self._crashed() from None

    def receive(self) -> Any:
        try:
            return self.channel.receive()
        except EOFError:
            raise self._crashed() from None

    def kill(self) -> None:
        self.channel.hang_up()
        self._order_kill()

    def close(self) -> None:
        """For the thread that talks to it."""
        self.kill()
        self.channel.socket.close()

    def _crashed(self) -> WorkerCrashed:
        return WorkerCrashed(f"the {self._name} worker died while it worked on this request")


class WorkerFactory:
    """Starts one kind of worker. `load` is pickled and then called in the template, where it returns a `Serve`."""

    def __init__(self, name: str, load: Callable[[], Serve], deadline_seconds: float) -> None:
        self.failure: str | None = None  # why no worker can start, once that has happened
        self._name = name
        self._deadline_seconds = deadline_seconds
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._pickled_load = pickle.dumps(load)
        self._template = Template(name, self._pickled_load)
        self._is_closed = False

    def start_worker(self, priority: Priority) -> Worker:
        """It waits for the template to load. A template that has died or hung is started again."""
        try:
            return self._start_worker(priority)
        except WorkerCrashed:  # the template may have died while the order was on its way
            return self._start_worker(priority)

    def close(self) -> None:
        """Kills every worker."""
        with self._lock:
            self._is_closed = True
            self._template.close()

    def _start_worker(self, priority: Priority) -> Worker:
        with self._lock:
            if self._is_closed:
                raise EngineDeadError("the engine has been shut down")
            if self._template.has_died:
                self._template.close()
                self._template = Template(self._name, self._pickled_load)
            template = self._template
            number = next(self._numbers)
        own_end, worker_end = socket.socketpair()
        with worker_end:
            template.order(number, priority, worker_end)
        worker = Worker(self._name, Channel(own_end), order_kill=partial(template.order, number))
        timeout = MAX_FORK_SECONDS if template.has_loaded else MAX_LOAD_SECONDS
        try:
            own_end.settimeout(timeout)
            load_error = worker.receive()
        except TimeoutError:
            if template.has_loaded:  # so it has hung since
                worker.close()
                template.close()
                raise WorkerCrashed(f"no {self._name} worker has started within {timeout} s") from None
            load_error = f"loading took over {MAX_LOAD_SECONDS} s"
        except WorkerCrashed:
            worker.close()
            raise
        if load_error:
            worker.close()
            self.failure = f"no {self._name} worker can start: {load_error}"
            raise EngineDeadError(self.failure)
        template.has_loaded = True
        own_end.settimeout(self._deadline_seconds)
        return worker


class Template:
    """A template process. It and its workers end when this object does."""

    def __init__(self, name: str, pickled_load: bytes) -> None:
        self.has_loaded = False  # whether it has started a worker
        self._orders, template_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        # Through a file, since a socket would not take it until Python has started there.
        with template_end, tempfile.TemporaryFile() as file:
            pickle.dump(name, file)
            file.write(pickled_load)
            file.seek(0)
            process = start_child(__name__, template_end.fileno(), file.fileno(), variables=TEMPLATE_VARIABLES)
        self.close = weakref.finalize(self, _kill_group, process, self._orders, owner_pid=os.getpid())

    @property
    def has_died(self) -> bool:
        poll = select.poll()
        with suppress(ValueError):  # it has been closed
            poll.register(self._orders, select.POLLIN)
            return bool(poll.poll(0))
        return True

    def order(self, number: int, priority: int = 0, worker_end: socket.socket | None = None) -> None:
        try:
            socket.send_fds(self._orders, [ORDER.pack(number, priority)], [worker_end.fileno()] if worker_end else [])
        except OSError:  # it has died, and only this can still stop its workers
            self.close()


def _kill_group(process: "subprocess.Popen[bytes]", orders: socket.socket, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child inherits the finaliser
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    orders.close()


def log_bug(where: str, error: BaseException) -> str:
    """Logs an exception's type and place, and returns them in short. Its own words may quote the request."""
    message = f"{where} failed with {type(error).__name__}"
    log.error("%s at\n%s", message, "".join(traceback.format_tb(error.__traceback__)))
    return message


def _run_template(orders: socket.socket, load_descriptor: int) -> NoReturn:
    # A service manager signals every process at once, and the server needs its workers while it drains.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    show_logs()
    serve: Serve | str
    with open(load_descriptor, "rb") as file:
        name = pickle.load(file)
        name_this_process(f"{name} parent")
        gc.disable()
        try:
            with _ending_with_parent(orders):
                serve = pickle.load(file)()
        except Exception as error:
            serve = first_line(error)
    gc.freeze()  # or a collection would copy every page that a worker shares with the template
    gc.enable()

    pids: dict[int, int] = {}  # by the workers' numbers
    with suppress(ConnectionError):
        while True:
            order, descriptors, _, _ = socket.recv_fds(orders, ORDER.size, maxfds=1)
            if not order:
                break
            worker_number, priority = ORDER.unpack(order)
            if descriptors:
                with socket.socket(fileno=descriptors[0]) as end:
                    pids[worker_number] = os.fork()
                    if not pids[worker_number]:
                        orders.close()
                        _run_worker(name, serve, Channel(end), Priority(priority))
            elif pid := pids.pop(worker_number, None):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
    os.killpg(0, signal.SIGKILL)  # the parent has ended
    sys.exit()


@contextmanager
def _ending_with_parent(orders: socket.socket) -> Iterator[None]:
    """Loading reads no order, so it would not notice that the parent has gone. A timer looks, as no thread may."""
    poll = select.poll()
    poll.register(orders, select.POLLHUP)

    def look(*_: object) -> None:
        if poll.poll(0):
            os._exit(0)

    signal.signal(signal.SIGALRM, look)
    signal.setitimer(signal.ITIMER_REAL, PARENT_POLL_SECONDS, PARENT_POLL_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _run_worker(name: str, serve: Serve | str, channel: Channel, priority: Priority) -> NoReturn:
    """Its first message is None, or the reason that the template could not load."""
    try:
        name_this_process(f"{name} worker")
        lower_priority(priority)
        channel.socket.setblocking(True)
        if isinstance(serve, str):
            channel.send(serve)
        else:
            channel.send(None)
            serve(channel)
    except EOFError:
        pass
    except BaseException as error:
        log_bug(f"the {name} worker", error)
    finally:
        os._exit(0)


if __name__ == "__main__":
    _run_template(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
