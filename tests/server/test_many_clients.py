"""No client can take the server from the others, and its log says what each got. One server has all these tests."""

import json
import os
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import openai
import pytest

from tests.support.asking import photo
from tests.support.media_files import image_file
from tests.support.processes import descendants, is_alive
from tests.support.servers import FAULTY, SPINNING_SCHEMA, part, says, serving, until

HELLO = says("Hello")
SECRET = "sauerkraut"


@pytest.fixture(scope="module")
def server(checkpoint_of, tmp_path_factory):
    limits = "--grammar-timeout=4", "--media-timeout=4", "--max-queued-requests=8"
    fault = str(tmp_path_factory.mktemp("many") / "fault")
    with serving(checkpoint_of("SmolVLM2"), *limits, command=FAULTY, FAULT=fault) as server:
        yield server


@pytest.fixture
def threads():
    with ThreadPoolExecutor(16) as pool:
        yield pool


def post(server, body, **headers):
    return server.request("/v1/chat/completions", {"messages": HELLO, "max_tokens": 2} | body, **headers)


def open_request(server, body, length=None):
    connection = socket.create_connection(("127.0.0.1", server.port))
    connection.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nX-Request-Id: raw\r\n")
    connection.sendall(b"Content-Length: %d\r\n\r\n%s" % (length or len(body), body))
    return connection


def with_photo(width):
    return {"messages": says(part("image", image_file(photo("cat", (width, 40)), "PNG")), "What is it?")}


def freeze_media_workers(server):
    """The next photo then meets a decoder that hangs."""
    assert post(server, with_photo(30)).status == 200
    workers = server.processes("media worker")
    for pid in workers:
        os.kill(pid, signal.SIGSTOP)
    return workers


def thaw(workers):
    for pid in filter(is_alive, workers):
        os.kill(pid, signal.SIGKILL)
    until(lambda: not any(map(is_alive, workers)))


def test_only_the_engines_process_runs_jax(server):
    def has_xla_threads(pid):
        return any("XLA" in path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/comm"))

    assert post(server, with_photo(31)).status == 200
    processes = [server.host.process.pid, *descendants(server.host.process.pid)]
    assert list(filter(has_xla_threads, processes)) == server.processes("tpu-mm engine") != []


def test_schemas_that_spin_cost_only_their_own_requests(server, threads):
    schemas = [SPINNING_SCHEMA, SPINNING_SCHEMA, SPINNING_SCHEMA | {"title": "other"}]
    spinning = [
        threads.submit(post, server, {"structured_outputs": {"json": one}, "max_tokens": 99}) for one in schemas
    ]
    until(lambda: len(server.processes("grammar worker")) >= 2)
    assert until(lambda: server.metrics()["vllm:num_requests_waiting"] == len(schemas))
    workers = server.processes("grammar worker")
    good = post(server, {"structured_outputs": {"regex": "[a-c]"}})
    assert (good.status, server.request("/health").status) == (200, 200)
    for response in (future.result() for future in spinning):
        assert response.status == 400 and "over 4 s" in response.json()["error"]["message"]
    until(lambda: not any(map(is_alive, workers)))
    server.assert_idle()


def test_a_crowd_with_one_spinning_schema_takes_one_worker(server, threads):
    idle = set(server.processes("grammar worker"))
    body = {"structured_outputs": {"json": SPINNING_SCHEMA | {"title": "crowd"}}}
    crowd = [threads.submit(post, server, body) for _ in range(16)]
    seen = set()
    while not all(future.done() for future in crowd):
        seen |= set(server.processes("grammar worker")) - idle
        time.sleep(0.1)
    assert len(seen) == 1 and {future.result().status for future in crowd} == {400}


def test_answers_that_wait_for_a_mask_give_up_their_slots_and_have_a_deadline(server, threads):
    body = {"structured_outputs": {"regex": "[0-9]{999}"}, "max_tokens": 80}
    stuck = [threads.submit(post, server, body) for _ in range(16)]
    until(lambda: server.metrics()["vllm:num_requests_running"] == 16)
    workers = server.processes("grammar worker")
    for pid in workers:
        os.kill(pid, signal.SIGSTOP)
    assert post(server, {}).status == 200 and not any(future.done() for future in stuck)
    failures = [response.json() for future in stuck if (response := future.result()).status != 200]
    thaw(workers)
    assert failures and all("over 4 s for one token" in failure["error"]["message"] for failure in failures)
    server.assert_idle()


def test_a_killed_grammar_worker_is_replaced_in_the_middle_of_an_answer(server):
    form = {"structured_outputs": {"regex": "[0-9]{6}-[a-z]{12}"}}
    expected = server.chat(HELLO, form, max_completion_tokens=40).choices[0].message.content
    text = ""
    for number, chunk in enumerate(server.chat(HELLO, form, max_completion_tokens=40, stream=True)):
        text += chunk.choices[0].delta.content
        if number == 3:
            thaw(server.processes("grammar worker") + server.processes("grammar parent"))
    assert text == expected


def test_a_decoder_that_hangs_has_a_deadline_and_text_passes_it(server, threads):
    workers = freeze_media_workers(server)
    stuck = [threads.submit(post, server, with_photo(50 + number)) for number in range(len(workers))]
    assert post(server, {}).status == 200 and not any(future.done() for future in stuck)
    for response in (future.result() for future in stuck):
        assert response.status == 400 and "--media-timeout" in response.json()["error"]["message"]
    until(lambda: not any(map(is_alive, workers)))
    assert post(server, with_photo(50)).status == 200


def test_a_decoder_that_crashes_costs_one_request(server, threads):
    thaw(freeze_media_workers(server))
    (worker,) = freeze_media_workers(server)
    doomed = threads.submit(post, server, with_photo(60))
    time.sleep(1)
    thaw([worker])
    assert doomed.result().status == 500 and "media worker died" in doomed.result().json()["error"]["message"]
    assert post(server, with_photo(60)).status == 200


@pytest.mark.parametrize("kind", ["grammar", "media"])
def test_a_job_ends_when_its_client_leaves(kind, server):
    if kind == "media":
        thaw(freeze_media_workers(server))
        workers, body = freeze_media_workers(server), with_photo(70)
    else:
        idle, body = (
            server.processes("grammar worker"),
            {"messages": HELLO, "structured_outputs": {"json": SPINNING_SCHEMA}},
        )
    with open_request(server, json.dumps(body).encode()):
        if kind == "grammar":
            workers = until(lambda: set(server.processes("grammar worker")) - set(idle))
        time.sleep(0.5)
    # Only a deadline or the client's leaving can end it, and a deadline would be logged as a 400.
    until(lambda: not any(map(is_alive, workers)))
    assert re.search(r'id="raw" status=499 .* cause="the client left"', until(lambda: last_line(server, "raw")))


def last_line(server, request_id):
    last = server.host.err.splitlines()[-3:]
    return next((line for line in reversed(last) if f"id={json.dumps(request_id)}" in line), None)


def test_connections_that_send_one_byte_take_no_place_in_the_queue(server):
    with ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(open_request(server, b"{", length=99))
        assert post(server, {}).status == 200


def test_a_short_request_does_not_wait_for_256_answers_and_too_many_answers_refuse_only_their_like(server):
    many = {"n": 256, "temperature": 1, "max_completion_tokens": 1000, "stream": True}
    with ExitStack() as stack:
        for _ in range(16):
            stack.enter_context(server.chat(HELLO, {"ignore_eos": True}, **many))
            if _ == 0:
                until(lambda: server.metrics()["vllm:num_requests_running"] == 16)
                finished = server.metrics()["vllm:request_success_total"]
                assert post(server, {}).status == 200
                assert server.metrics()["vllm:request_success_total"] == finished + 1
        with pytest.raises(openai.RateLimitError, match="too many answers"):
            server.chat(HELLO, **many)
        stack.enter_context(server.chat(HELLO, stream=True))
    server.assert_idle()


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"messages": says(SECRET)}, 200, None),
        ({"temperature": SECRET}, 400, "the field temperature"),
        ({SECRET: 1}, 400, "a field is unknown"),
        ({"messages": [{"role": "user", "content": "Hi", SECRET: 1}]}, 400, "a field is unknown or"),
        ({"model": SECRET}, 404, "the field model"),
        ({"messages": says(SECRET * 2000)}, 400, "too long"),
        ({"messages": says(part("image", f"https://{SECRET}:port/"))}, 400, "a file cannot be fetched or read"),
        ({"structured_outputs": {"regex": f"({SECRET}"}}, 400, "the schema, regex or choice"),
        ({"messages": [{"role": SECRET, "content": SECRET}]}, 400, "the prompt"),
    ],
)
def test_each_request_has_a_line_in_the_log_without_its_content(body, status, cause, server):
    request_id = f'my "id" {status} {cause}'
    response = post(server, body, **{"X-Request-Id": request_id})
    assert (response.status, response.headers["X-Request-Id"]) == (status, request_id)
    line = until(lambda: last_line(server, request_id))
    assert re.search(rf"\d\d:\d\d:\d\d.* POST /v1/chat/completions id=.* status={status} .* seconds=\d", line)
    if cause:
        assert re.search(f'cause="[^"]*{cause}', line)
    else:
        usage = response.json()["usage"]
        assert f"prompt_tokens={usage['prompt_tokens']} completion_tokens={usage['completion_tokens']}" in line
        assert response.json()["id"] == f"chatcmpl-{request_id}"
    assert SECRET not in server.host.err and "/health" not in server.host.err


def test_a_clients_path_and_id_cannot_forge_a_line(server):
    response = server.request("/x%0Aforged%1B", **{"X-Request-Id": "x" * 300})
    assert re.fullmatch("[0-9a-f]{32}", request_id := response.headers["X-Request-Id"])
    assert "GET /x%0Aforged%1B id=" in until(lambda: last_line(server, request_id))


def test_a_line_of_statistics_is_logged_under_load(server):
    post(server, {})
    server.host.says("generation throughput")
    assert re.search(r"[\d.]+ tokens/s, \d+ running, \d+ waiting, KV cache usage [\d.]+%", server.host.err)


def test_dashboards_and_the_gateway_find_their_series(server):
    before = server.metrics()
    reply = server.chat(says("No cache has this"), {"ignore_eos": True}, n=2, temperature=1, max_completion_tokens=3)
    server.assert_idle()
    added = {name: value - before[name] for name, value in server.metrics().items()}
    assert added["vllm:request_max_num_generation_tokens_count"] == 1
    assert added["vllm:request_max_num_generation_tokens_sum"] == 3
    assert added["vllm:iteration_tokens_total_count"] >= 3
    computed = 2 * reply.usage.prompt_tokens - added["vllm:prefix_cache_hits_total"]
    assert added["vllm:iteration_tokens_total_sum"] == computed + 2 * 2
    text = server.request("/metrics").data.decode()
    assert re.search(r'^vllm:cache_config_info\{block_size="16",.*num_gpu_blocks="\d+"\} 1.0$', text, re.MULTILINE)
    assert all('engine="0"' in line for line in text.splitlines() if line.startswith("vllm:"))


def test_every_process_ends_with_the_servers(server):
    """It comes last, as it ends the module's server."""
    assert post(server, with_photo(80)).status == 200
    processes = descendants(server.host.process.pid)
    assert {"tpu-mm engine", "media parent", "media worker", "grammar parent"} <= set(processes.values())
    with open_request(
        server, json.dumps({"messages": HELLO, "structured_outputs": {"json": SPINNING_SCHEMA}}).encode()
    ):
        spinning = until(lambda: set(server.processes("grammar worker")) - processes.keys())
        server.host.process.kill()
    until(lambda: not any(map(is_alive, [*processes, *spinning])))
