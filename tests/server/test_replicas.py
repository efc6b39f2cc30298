"""One server in front of two replicas on the CPU."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.test_operation import ask, running
from tests.support.asking import PHOTOS, run_command
from tests.support.processes import is_alive
from tests.support.servers import FAULTY, FEW_GRAPHS, part, serving, until


@pytest.fixture
def start(checkpoint_of, tmp_path):
    """With one slot each, so that two open requests are on different replicas."""
    model, fault = checkpoint_of("SmolVLM2"), str(tmp_path / "fault")
    return lambda *words: serving(model, "-dp", "2", "--max-num-seqs=1", *words, command=FAULTY, FAULT=fault)


def by_engine(server, name):
    families = text_string_to_metric_families(server.request("/metrics").data.decode())
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return {sample.labels["engine"]: sample.value for sample in samples}


@pytest.mark.slow
def test_the_metrics_the_queue_and_a_drain_cover_both_replicas(start):
    with start("--max-queued-requests=0") as server:
        for _ in range(2):
            server.impression(part("image", (PHOTOS / "cat.jpg").read_bytes()))
        assert by_engine(server, "vllm:generation_tokens_total") == {"0": 8, "1": 0}
        assert by_engine(server, "vllm:time_to_first_token_seconds_count") == {"0": 2, "1": 0}
        assert by_engine(server, "vllm:mm_cache_hits_total") == {"0": 1}
        assert by_engine(server, "vllm:cache_config_info") == {"0": 1, "1": 1}
        heads = [line for line in server.request("/metrics").data.splitlines() if line.startswith(b"# TYPE")]
        assert len(heads) == len(set(heads)), "Prometheus refuses a series that is declared twice"

        streams = [ask(server, stream=True) for _ in range(2)]
        until(lambda: by_engine(server, "vllm:num_requests_running") == {"0": 1, "1": 1})
        until(lambda: all(by_engine(server, "vllm:iteration_tokens_total_count").values()))
        with pytest.raises(openai.RateLimitError):
            ask(server)
        for stream in streams:
            stream.close()
        server.assert_idle()

        engines = server.processes("tpu-mm engine")
        streams = [ask(server, 40, stream=True, stream_options={"include_usage": True}) for _ in range(2)]
        os.kill(max(engines), signal.SIGTERM)
        until(lambda: server.request("/health").status == 503)
        first, second = (list(stream)[-1] for stream in streams)
        assert first.usage.completion_tokens == second.usage.completion_tokens == 40 and first.id != second.id
        server.host.exits(0)
        assert len(engines) == 2 and not any(map(is_alive, engines))


@pytest.mark.slow
def test_a_dead_replica_ends_the_server_and_fails_every_open_request(start):
    with start() as server, ThreadPoolExecutor(1) as threads:
        stream, whole = ask(server, stream=True), threads.submit(ask, server)
        running(server, 2)
        server.host.says("replica 1: prompt throughput")
        engines = server.processes("tpu-mm engine")
        os.kill(max(engines), signal.SIGKILL)
        with pytest.raises(openai.APIError, match=r"replica \d: the engine's process was killed by SIGKILL"):
            list(stream)
        assert whole.exception().status_code == 503
        assert "SIGKILL" in server.host.exits(1).last_words
        assert not any(map(is_alive, engines))


@pytest.mark.slow
def test_a_replica_that_hangs_is_noticed_though_the_other_lives(start, tmp_path):
    with start("--step-timeout=5") as server:
        (tmp_path / "fault").write_text("hang")
        with pytest.raises(openai.APIError, match="a step has taken over 5 s"):
            ask(server)
        server.host.exits(1)


@pytest.mark.slow
def test_a_cold_start_compiles_once_and_one_bundle_serves_both(checkpoint_of, tmp_path):
    model = checkpoint_of("Llama")
    words = "--data-parallel-size=2", "--max-num-seqs=1", "--max-num-batched-tokens=1", f"--bundle-dir={tmp_path}"
    with serving(model, *words) as server:
        assert server.host.err.count("This happens once") == 1, server.host.err
        reply = server.client.completions.create(model=server.model, prompt=["Hi"] * 2, temperature=1, seed=3)
        assert reply.choices[0].text == reply.choices[1].text != ""
        assert set(by_engine(server, "vllm:generation_tokens_total").values()) == {reply.usage.completion_tokens / 2}
        server.assert_idle()
    done = run_command("precompile", "--model", model, *FEW_GRAPHS, *words)
    assert done.returncode == 0 and "in bundle" in done.stdout and "compiling" not in done.stderr, done.stderr
