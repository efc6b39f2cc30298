"""Starts a server on a tiny model, and sends it mixed requests from many clients. It needs the dev extra.

A tenth of the requests are malformed, and a tenth disconnect. It fails on a wrong status, a hang, a compile, a page
that is not returned, or resident memory that has grown by over 10% since the first 200 requests.
"""

import argparse
import http.client
import json
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from tests.support.asking import film, photo
from tests.support.checkpoints import BUILDERS
from tests.support.media_files import image_file, video_file
from tests.support.servers import Server, part, says, serving

NUM_FIRST_REQUESTS = 200
MAX_GROWTH = 1.1  # of resident memory, after the first requests
HANG_SECONDS = 300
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
    body = valid_body(rng)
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
    expected_status = 400 if kind == "malformed" else 200
    is_whole = answer.endswith(b"data: [DONE]\n\n") if body["stream"] else b"usage" in answer
    if response.status != expected_status or (kind == "answered" and not is_whole):
        sys.exit(f"request {number}, which was to be {kind}, got {response.status}: {answer[-300:]!r}")
    return kind


def soak(server: Server, num_requests: int, num_clients: int) -> None:
    outcomes: Counter[str] = Counter()
    start = time.monotonic()

    def resident_mib_after(numbers: range) -> float:
        with ThreadPoolExecutor(num_clients) as threads:
            outcomes.update(threads.map(lambda number: send_request(server, number), numbers))
        server.assert_idle()
        return server.metrics()["process_resident_memory_bytes"] / 2**20

    first_mib = resident_mib_after(range(NUM_FIRST_REQUESTS))
    last_mib = resident_mib_after(range(NUM_FIRST_REQUESTS, num_requests))
    print(f"{dict(outcomes)} in {time.monotonic() - start:.0f} s, with no compile and every page returned")
    print(
        f"resident memory: {first_mib:.0f} MiB after {NUM_FIRST_REQUESTS} requests, and {last_mib:.0f} MiB at the end"
    )
    if last_mib > MAX_GROWTH * first_mib:
        sys.exit("resident memory has grown too much")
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
        with serving(arguments.model or folder, "--mm-processor-cache-gb=0.01") as server:
            soak(server, arguments.requests, arguments.clients)


if __name__ == "__main__":
    main()
