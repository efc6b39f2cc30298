"""Times a scheduler output's way from host 0 to a follower, beside PyTorch's broadcast of it by pickle over gloo.

Run it with the project's Python. The two processes are on this machine, so no network's bandwidth is in the figures.
"""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from ipaddress import ip_address
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch.distributed as distributed

from tpu_mm.cli.bench import ONE_TILE, cpu_name
from tpu_mm.cli.questions import sample_photos
from tpu_mm.cli.table import print_table
from tpu_mm.config.sources import load_config
from tpu_mm.distributed.cluster import Membership, Network
from tpu_mm.distributed.serialization import encode_message
from tpu_mm.distributed.transport import Publisher, Subscriber
from tpu_mm.engine.config import EngineConfig
from tpu_mm.scheduling.output import EncoderInput, NewPages, SchedulerOutput

LOOPBACK = Network(Membership(num_hosts=2, host_id=0, coordinator="127.0.0.1:8476"), ip_address("127.0.0.1"))
IMAGE_COUNTS = (1, 4, 16, 64)
NUM_REQUESTS = 128
NUM_REPEATS = 15


def scheduler_outputs() -> dict[str, SchedulerOutput]:
    """A decode step, and steps that encode more and more images."""
    decode_step = SchedulerOutput(
        slots=list(range(NUM_REQUESTS)),
        num_scheduled_tokens=[1] * NUM_REQUESTS,
        new_pages=[NewPages(slot, [9999]) for slot in range(4)],
    )
    outputs = {f"a decode step of {NUM_REQUESTS} requests": decode_step}

    mm_processor = EngineConfig(load_config({"mm_processor_kwargs": ONE_TILE})).mm_processor
    photo = sample_photos()[0]
    images = [photo.rotate(angle) for angle in range(max(IMAGE_COUNTS))]
    encoder_inputs = []
    for item in mm_processor.items({"image": images}):
        encoder_inputs += [EncoderInput("image", unit, np.arange(unit.num_embeds)) for unit in item.units]
    for num_images in IMAGE_COUNTS:
        name = "1 image" if num_images == 1 else f"{num_images} images"
        outputs[name] = SchedulerOutput(encoder_inputs=encoder_inputs[:num_images])
    return outputs


def join_gloo(rank: int, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{folder}/meeting", world_size=2, rank=rank)


def follow(port: int, folder: str, driver: Connection) -> None:
    """Receive one broadcast each time that the driver names a side, until it sends None."""
    subscriber = Subscriber(LOOPBACK, port)
    join_gloo(1, folder)
    receivers = {"ours": subscriber.receive, "peer": lambda: distributed.broadcast_object_list([None], 0)}
    for side in iter(driver.recv, None):
        driver.send("ready")
        receivers[side]()
        driver.send("received")


def time_broadcast(follower: Connection, side: str, send: Callable[[], Any]) -> float:
    follower.send(side)
    follower.recv()
    start = time.perf_counter()
    send()
    follower.recv()
    return time.perf_counter() - start


def main(folder: str) -> None:
    publisher = Publisher(LOOPBACK)
    follower, driver = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=follow, args=(publisher.port, folder, driver))
    process.start()
    join_gloo(0, folder)
    publisher.accept(60)
    rows = []
    for name, output in scheduler_outputs().items():
        our_times = []
        peer_times = []
        for _ in range(NUM_REPEATS):
            our_times.append(time_broadcast(follower, "ours", partial(publisher.send, output)))
            peer_times.append(time_broadcast(follower, "peer", partial(distributed.broadcast_object_list, [output], 0)))
        our_seconds = statistics.median(our_times)
        peer_seconds = statistics.median(peer_times)
        num_bytes = sum(len(frame) for frame in encode_message(output))
        rows.append(
            {
                "scheduler output": name,
                "bytes": f"{num_bytes:,}",
                "tpu-mm, ms": f"{our_seconds * 1e3:.2f}",
                "PyTorch, ms": f"{peer_seconds * 1e3:.2f}",
                "speed ratio": f"{peer_seconds / our_seconds:.1f}x",
            }
        )
    follower.send(None)
    print_table(rows)
    print(f"{cpu_name()}, {len(os.sched_getaffinity(0))} cores")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as meeting_folder:
        main(meeting_folder)
