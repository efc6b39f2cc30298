"""Starts a server on a tiny model, and sends it mixed requests from many clients. It needs the dev extra.

A tenth of the requests are malformed, a tenth disconnect, and some are of the kinds that could cost the others: a
schema that never compiles, 256 answers, a long logit_bias, a large photo, or a body that stops coming. A worker process
is killed every few seconds.

It fails on a wrong status, a hang, a compile, a page that is not returned, or memory that has grown by over 10% since
the first 200 requests. Only a request whose own worker was killed may get a 500.
"""

import argparse
import http.client
import json
import os
import random
import signal
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from tests.support.asking import film, photo
from tests.support.checkpoints import BUILDERS
from tests.support.media_files import image_file, video_file
from tests.support.processes import memory_mib
from tests.support.servers import SPINNING_SCHEMA, Server, part, says, serving

NUM_FIRST_REQUESTS = 200
MAX_GROWTH = 1.1  # of the memory of all the server's processes, after the first requests
HANG_SECONDS = 300
KILL_INTERVAL_SECONDS = 3
WORKER_DIED = b"worker died while it worked on this request"
NAMES = ("cat", "coffee", "astronaut", "rocket")
STRUCTURES = [
    {"regex": "[a-z]{1,9}"},
    {"choice": ["yes", "no"]},
    {"json": {"type": "array", "items": {"type": "integer"}}},
]


def image(rng: random.Random) -> bytes:
    size = rng.randint(1, 400), rng.randint(1, 400)
    return image_file(photo(rng.choice(NAMES), size), rng.choice(["PNG", "JPEG", "WEBP"]))


def video(rng: random.Random) -> bytes:
    return video_file(film(rng.choice(NAMES), rng.randint(1, 8), (2 * rng.randint(16, 60), 48))[0], 2)


def valid_body(rng: random.Random) -> dict[str, Any]:
    media = [part("image", image(rng)) for _ in range(rng.choice([0, 0, 1, 1, 2]))]
    if rng.random() < 0.15:
        media.append(part("video", video(rng)))
    text = " ".join(rng.choices(NAMES, k=rng.randint(1, 20)))
    body = {"messages": says(*media, text), "max_tokens": rng.randint(1, 32), "stream": rng.random() < 0.5}
    more = [{}, {}, {"n": 2}, {"logprobs": True, "top_logprobs": 3}, {"stop": ["e"]}, {"repetition_penalty": 1.2}]
    return body | rng.choice([*more, {"structured_outputs": rng.choice(STRUCTURES)}])


def costly_body(rng: random.Random) -> dict[str, Any]:
    large_photo = image_file(photo(rng.choice(NAMES), (4000, rng.randint(2000, 3000))), "JPEG")
    bodies = [
        {"messages": says("Hi"), "n": 256},
        {"messages": says("Hi"), "n": 16, "logit_bias": {str(token): rng.random() for token in range(256)}},
        {"messages": says(part("image", large_photo), "Hi")},
    ]
    return rng.choice(bodies) | {"max_tokens": 4, "stream": rng.random() < 0.5}


def malformed_body(rng: random.Random) -> bytes:
    faults = [
        {"messages": says(part("image", image(rng)[:40]))},
        {"messages": says(part("video", rng.randbytes(500)))},
        {"messages": says("long " * 3000)},
        {"messages": says("Hi"), "temperature": -1},
        {"messages": says("Hi"), "structured_outputs": {"regex": "("}},
        {"messages": "Hi"},
    ]
    bodies = [json.dumps(fault).encode() for fault in faults]
    bodies.append(b'{"messages": [')
    return rng.choice(bodies)


def send_request(server: Server, number: int) -> str:
    """Sends one request, checks its response, and returns its kind."""
    rng = random.Random(number)
    kind = {3: "malformed", 7: "disconnected"}.get(number % 10, "answered")
    kind = {11: "spinning", 21: "stalled", 31: "costly", 41: "costly"}.get(number % 100, kind)
    if kind == "stalled":
        with socket.create_connection(("127.0.0.1", server.port)) as stalled:
            stalled.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{")
            time.sleep(2)
        return kind
    body = costly_body(rng) if kind == "costly" else valid_body(rng)
    if kind == "spinning":
        body["structured_outputs"] = {"json": SPINNING_SCHEMA}
    if kind == "disconnected":
        body = {"messages": body["messages"], "stream": body["stream"], "ignore_eos": True}
    data = malformed_body(rng) if kind == "malformed" else json.dumps(body).encode()
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=HANG_SECONDS)) as connection:
        connection.request("POST", "/v1/chat/completions", data)
        if kind == "disconnected" and not body["stream"]:
            time.sleep(rng.expovariate(2))
            return kind
        with connection.getresponse() as response:
            answer = response.readline() if kind == "disconnected" else response.read()
    if WORKER_DIED in answer:
        return "lost with its worker"
    expected_status = 400 if kind in ("malformed", "spinning") else 200
    is_whole = answer.endswith(b"data: [DONE]\n\n") if body["stream"] else b"usage" in answer
    if response.status != expected_status or (kind in ("answered", "costly") and not is_whole):
        sys.exit(f"request {number}, which was to be {kind}, got {response.status}: {answer[-300:]!r}")
    return kind


def kill_workers(server: Server, stop: threading.Event, outcomes: Counter[str]) -> None:
    rng = random.Random(0)
    while not stop.wait(KILL_INTERVAL_SECONDS):
        if workers := server.processes("media worker") + server.processes("grammar worker"):
            with suppress(ProcessLookupError):
                os.kill(rng.choice(workers), signal.SIGKILL)
                outcomes["workers killed"] += 1


def soak(server: Server, num_requests: int, num_clients: int) -> None:
    outcomes: Counter[str] = Counter()
    start = time.monotonic()

    def mib_after(numbers: range) -> float:
        stop = threading.Event()
        with ThreadPoolExecutor(num_clients + 1) as threads:
            killer = threads.submit(kill_workers, server, stop, outcomes)
            try:
                kinds = list(threads.map(lambda number: send_request(server, number), numbers))
            finally:
                stop.set()
        killer.result()
        outcomes.update(kinds)
        server.assert_idle()
        return memory_mib(server.host.process.pid)

    first_mib = mib_after(range(NUM_FIRST_REQUESTS))
    last_mib = mib_after(range(NUM_FIRST_REQUESTS, num_requests))
    print(f"{dict(outcomes)} in {time.monotonic() - start:.0f} s, with no compile and every page returned")
    print(f"memory: {first_mib:.0f} MiB after {NUM_FIRST_REQUESTS} requests, and {last_mib:.0f} MiB at the end")
    if outcomes["lost with its worker"] > outcomes["workers killed"]:
        sys.exit("more requests were lost than workers were killed")
    if last_mib > MAX_GROWTH * first_mib:
        sys.exit("memory has grown too much")
    print("passed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--model", help="one that takes images and video (default: a tiny random SmolVLM2)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not arguments.model:
            BUILDERS["SmolVLM2"](Path(folder))
        # A cache that is small enough to be full after the first requests, so that its filling is not taken for a leak.
        with serving(arguments.model or folder, "--mm-processor-cache-gb=0.01", "--grammar-timeout=5") as server:
            soak(server, arguments.requests, arguments.clients)


if __name__ == "__main__":
    main()
