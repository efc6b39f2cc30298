"""Times a plan's way from host 0 to a follower, beside PyTorch's broadcast of the same plan by pickle over gloo.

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
from tpu_mm.cli.files import sample_photos
from tpu_mm.cli.table import print_table
from tpu_mm.config.sources import load_config
from tpu_mm.distributed import transport
from tpu_mm.distributed.cluster import Membership, Network
from tpu_mm.distributed.transport import Publisher, Subscriber
from tpu_mm.engine.config import EngineConfig
from tpu_mm.scheduling.output import EncoderInput, SchedulerOutput

LOOPBACK = Network(Membership(2, 0, "127.0.0.1:0"), ip_address("127.0.0.1"))
IMAGES, REQUESTS, REPEATS = (1, 4, 16, 64), 128, 15


def plans() -> dict[str, SchedulerOutput]:
    media, photo = EngineConfig(load_config({"mm_processor_kwargs": ONE_TILE})).mm_processor, sample_photos()[0]
    items = media.items({"image": [photo.rotate(angle) for angle in range(max(IMAGES))]})
    encodes = [EncoderInput("image", piece, np.arange(piece.num_embeds)) for item in items for piece in item.units]
    decode = SchedulerOutput(
        slots=list(range(REQUESTS)),
        num_scheduled_tokens=[1] * REQUESTS,
        new_pages=[(slot, [9999]) for slot in range(4)],
    )
    with_images = {
        f"{count} image{'s' * (count > 1)}": SchedulerOutput(encoder_inputs=encodes[:count]) for count in IMAGES
    }
    return {f"a decode step of {REQUESTS} requests": decode} | with_images


def join_gloo(rank: int, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{folder}/meeting", world_size=2, rank=rank)


def follow(port: int, folder: str, driver: Connection) -> None:
    subscriber = Subscriber(LOOPBACK, port)
    join_gloo(1, folder)
    receivers = {"ours": subscriber.receive, "peer": lambda: distributed.broadcast_object_list([None], 0)}
    for side in iter(driver.recv, None):
        driver.send("ready")
        receivers[side]()
        driver.send("received")


def seconds(follower: Connection, side: str, send: Callable[[], Any]) -> float:
    follower.send(side)
    follower.recv()
    start = time.perf_counter()
    send()
    follower.recv()
    return time.perf_counter() - start


def main(folder: str) -> None:
    publisher, (follower, theirs) = Publisher(LOOPBACK), multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=follow, args=(publisher.port, folder, theirs)).start()
    join_gloo(0, folder)
    publisher.admit(60)
    rows = []
    for name, plan in plans().items():
        sides = {"ours": partial(publisher.send, plan), "peer": partial(distributed.broadcast_object_list, [plan], 0)}
        times = [[seconds(follower, *side) for side in sides.items()] for _ in range(REPEATS)]
        ours, peer = map(statistics.median, zip(*times))
        rows.append(
            {
                "plan": name,
                "bytes": f"{sum(map(len, transport.encode_message(plan))):,}",
                "tpu-mm, ms": f"{ours * 1e3:.2f}",
                "PyTorch, ms": f"{peer * 1e3:.2f}",
                "speed ratio": f"{peer / ours:.1f}x",
            }
        )
    follower.send(None)
    print_table(rows)
    print(f"{cpu_name()}, {len(os.sched_getaffinity(0))} cores")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as meeting_place:
        main(meeting_place)
