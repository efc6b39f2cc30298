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

FIRST, GROWTH, HANG_SECONDS = 200, 1.1, 300
NAMES = ("cat", "coffee", "astronaut", "rocket")
FORMS = [{"regex": "[a-z]{1,9}"}, {"choice": ["yes", "no"]}, {"json": {"type": "array", "items": {"type": "integer"}}}]


def image(draw: random.Random) -> bytes:
    size = draw.randint(1, 400), draw.randint(1, 400)
    return image_file(photo(draw.choice(NAMES), size), draw.choice(["PNG", "JPEG", "WEBP"]))


def video(draw: random.Random) -> bytes:
    return video_file(film(draw.choice(NAMES), draw.randint(1, 8), (2 * draw.randint(16, 60), 48))[0], 2)


def sound_body(draw: random.Random) -> dict[str, Any]:
    media = [part("image", image(draw)) for _ in range(draw.choice([0, 0, 1, 1, 2]))]
    media += [part("video", video(draw))] if draw.random() < 0.15 else []
    text = " ".join(draw.choices(NAMES, k=draw.randint(1, 20)))
    body = {"messages": says(*media, text), "max_tokens": draw.randint(1, 32), "stream": draw.random() < 0.5}
    more = [{}, {}, {"n": 2}, {"logprobs": True, "top_logprobs": 3}, {"stop": ["e"]}, {"repetition_penalty": 1.2}]
    return body | draw.choice([*more, {"structured_outputs": draw.choice(FORMS)}])


def malformed_body(draw: random.Random) -> bytes:
    faults = [
        {"messages": says(part("image", image(draw)[:40]))},
        {"messages": says(part("video", draw.randbytes(500)))},
        {"messages": says("long " * 3000)},
        {"messages": says("Hi"), "temperature": -1},
        {"messages": says("Hi"), "structured_outputs": {"regex": "("}},
        {"messages": "Hi"},
    ]
    return draw.choice([*(json.dumps(fault).encode() for fault in faults), b'{"messages": ['])


def visit(server: Server, number: int) -> str:
    """What became of one request."""
    draw, kind = random.Random(number), {3: "malformed", 7: "disconnected"}.get(number % 10, "answered")
    body = sound_body(draw)
    if kind == "disconnected":
        body = {"messages": body["messages"], "stream": body["stream"], "ignore_eos": True}
    data = malformed_body(draw) if kind == "malformed" else json.dumps(body).encode()
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=HANG_SECONDS)) as connection:
        connection.request("POST", "/v1/chat/completions", data)
        if kind == "disconnected" and not body["stream"]:
            time.sleep(draw.expovariate(2))
            return kind
        with connection.getresponse() as response:
            answer = response.readline() if kind == "disconnected" else response.read()
    whole = kind != "answered" or (answer.endswith(b"data: [DONE]\n\n") if body["stream"] else b"usage" in answer)
    if response.status != (400 if kind == "malformed" else 200) or not whole:
        sys.exit(f"request {number}, which was to be {kind}, got {response.status}: {answer[-300:]!r}")
    return kind


def soak(server: Server, requests: int, clients: int) -> None:
    outcomes, memory, start = Counter[str](), [], time.monotonic()
    with ThreadPoolExecutor(clients) as threads:
        for numbers in (range(FIRST), range(FIRST, requests)):
            outcomes.update(threads.map(lambda number: visit(server, number), numbers))
            server.assert_idle()
            memory.append(server.metrics()["process_resident_memory_bytes"] / 2**20)
    print(f"{dict(outcomes)} in {time.monotonic() - start:.0f} s, with no compile and every page returned")
    print(f"resident memory: {memory[0]:.0f} MiB after {FIRST} requests, and {memory[1]:.0f} MiB at the end")
    if memory[1] > GROWTH * memory[0]:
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
