"""One model over two real processes, with two CPU devices each."""

import json
import pickle
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from precompile.bundle import Bundle, Entry
from tests.support.asking import NOISE, PHOTOS, all_logprobs, flags, greedy, questions
from tests.support.processes import free_port, listening, private_network, running_hosts
from tpu_mm import LLM

SCRIPT, COMMAND = Path(__file__).with_name("script.py"), ("-m", "tpu_mm")
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FEW_GRAPHS = {"max_model_len": 256, "max_num_batched_tokens": 4, "max_num_seqs": 1}

pytestmark = pytest.mark.slow


def script(options, *more):
    return SCRIPT, json.dumps(options, default=str), *more


def assert_answers(driver, expected):
    report = json.loads(driver.out.splitlines()[0])
    assert report["devices"] == [2, 4]
    for (tokens, logprobs), output in zip(report["answers"], expected, strict=True):
        assert tokens == output.outputs[0].token_ids
        np.testing.assert_allclose(logprobs, all_logprobs(output), atol=NOISE, rtol=0)
    return report


def assert_compiled_nothing(*hosts):
    for host in hosts:
        assert "compil" not in host.err.lower()


def rewrite(bundle, graph, change):
    (path,) = (bundle / graph).iterdir()
    key, stored = json.loads(path.read_bytes().split(b"\n")[1])["key"], Bundle(str(bundle))
    stored.write(graph, key, change(stored.read(graph, key)))


@pytest.fixture(scope="module")
def first_run(checkpoint_of, tmp_path_factory):
    """It fills a bundle. Returns the options and host 0."""
    options = FEW_GRAPHS | {"model": checkpoint_of("Qwen2VL"), "tensor_parallel_size": 4}
    options["bundle_dir"] = tmp_path_factory.mktemp("bundle")
    with running_hosts() as hosts:
        driver, follower = hosts.all(2, *script(options))
        driver.exits(0)
        assert follower.exits(0).out == "", "a follower's LLM() must not return"
        yield options, driver


@pytest.fixture
def options(first_run):
    return first_run[0]


@pytest.fixture
def expected(llm_of):
    return llm_of("Qwen2VL").chat(questions(), greedy(12, prompt_logprobs=0))


@pytest.fixture
def own_bundle(options, tmp_path):
    return shutil.copytree(options["bundle_dir"], tmp_path / "bundle")


def test_two_hosts_answer_as_one_device_does(first_run, expected):
    assert_answers(first_run[1], expected)


def test_the_bundle_reloads_and_a_follower_killed_mid_request_ends_the_driver(options, expected, hosts):
    driver, follower = hosts.all(2, *script(options, "--for-ever"), JAX_LOG_COMPILES="1")
    driver.says("stepping\n" * 5)
    assert_answers(driver, expected)
    assert_compiled_nothing(driver, follower)
    follower.process.kill()
    assert re.search(r"the request failed: host 1 \(.*\) has died", driver.exits(1, within=30).out)


def test_off_loopback_hosts_with_a_secret_answer_and_listen_only_on_its_address(options, expected, hosts):
    with private_network("10.9.0.1", "10.9.0.2") as hosts.prefix:
        hosts.coordinator = "10.9.0.2:8476"
        driver, follower = hosts.all(2, *script(options, "--for-ever"), TPU_MM_HOST_SECRET="open sesame, said Ali")
        driver.says("stepping\n")
        assert_answers(driver, expected)
        assert {address for host in (driver, follower) for address, _ in listening(host.process)} == {"10.9.0.2"}
        assert {8476, 8477, 8478} < {port for _, port in listening(driver.process)}, "the rest are gloo's"
        assert "sesame" not in driver.err + follower.err


def test_what_one_host_cannot_load_all_compile(options, own_bundle, expected, hosts):
    """With JAX's process indices permuted, too."""
    rewrite(own_bundle, "sample-1", lambda entry: Entry(entry.facts, pickle.dumps((b"", None, None))))
    bundles, permuted = [options["bundle_dir"], own_bundle], f"127.0.0.1:{free_port()}"
    started = [hosts.one(n, 2, *script(options | {"bundle_dir": bundles[n]}), PERMUTED_AT=permuted) for n in (0, 1)]
    for host in started:
        compiled = re.findall(r"compiling graph (.*)", host.exits(0).err)
        assert len(compiled) == 1 and compiled[0].startswith("sample-1: on host 1, its entry does not load")
    assert assert_answers(started[0], expected)["process_index"] == 1


def test_a_kernel_that_is_wrong_on_one_host_is_used_on_none(options, own_bundle, expected, hosts):
    """The bundle has only the XLA kernels' graphs, so a host that kept its own kernels would compile."""
    kernels = ["sound", "wrong decoder"]
    started = [hosts.one(n, 2, *script(options | {"bundle_dir": own_bundle}), KERNELS=kernels[n]) for n in (0, 1)]
    for host in started:
        assert host.exits(0).err.count("failed its check: on host 1, paged attention") == 1
    assert_compiled_nothing(*started)
    assert_answers(started[0], expected)
    (verdict,) = (own_bundle / "kernel-check").iterdir()
    assert b"on host 1" in verdict.read_bytes()


def test_a_refused_engine_costs_nothing_and_the_next_has_its_own_bundle(options, own_bundle, expected, hosts):
    shutil.rmtree(own_bundle / "seat")
    words = script(options, "--another", json.dumps({"bundle_dir": str(own_bundle), "seed": 1}))
    driver, follower = (host.exits(0) for host in hosts.all(2, *words))
    assert "refused: the model /no/such/model is not a folder" in driver.err
    assert f"compiling graph seat: on host 1, {own_bundle} has no build of it" in follower.err
    assert_answers(driver, expected)


def test_ctrl_c_in_a_scripts_compile_stops_the_follower(options, own_bundle, hosts):
    shutil.rmtree(own_bundle / "decode-4")
    driver, follower = hosts.all(2, *script(options | {"bundle_dir": own_bundle}))
    driver.says("compiling graph decode-4")
    driver.process.send_signal(signal.SIGINT)
    assert "host 0 has stopped" in follower.exits(0, within=30).last_words
    driver.exits(-signal.SIGINT)


def refusal(hosts, options, **on_host_1):
    started = [
        hosts.one(n, 2, *COMMAND, "warmup", *flags(each)) for n, each in enumerate([options, options | on_host_1])
    ]
    assert [host.process.wait(300) in (1, 2) for host in started] == [True, True]
    return [host.last_words for host in started]


def test_hosts_whose_options_differ_refuse_to_start(options, hosts):
    for words in refusal(hosts, options, max_model_len=128):
        assert "the hosts' configs differ: --max-model-len is 128 on host 1 and 256 on host 0" in words


def test_hosts_whose_weights_differ_refuse_to_start(options, hosts, tmp_path):
    file = shutil.copytree(options["model"], tmp_path / "tuned") / "model.safetensors"
    weights = load_file(file)
    weights["model.layers.1.mlp.up_proj.weight"][5, 5] += 1
    save_file(weights, file)
    for words in refusal(hosts, options, model=file.parent):
        assert "the hosts' weights differ: the digest of model.safetensors is" in words


def test_hosts_whose_model_configs_differ_refuse_to_start(options, hosts, tmp_path):
    file = shutil.copytree(options["model"], tmp_path / "other") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"rms_norm_eps": 0.5}))
    for words in refusal(hosts, options, model=file.parent):
        assert re.search(r"the hosts' models differ: \S*rms_norm_eps is 0.5 on host 1", words)


def test_hosts_whose_bundles_differ_refuse_to_start(options, own_bundle, hosts):
    rewrite(own_bundle, "decode-4", lambda entry: Entry(entry.facts | {"program": "another"}, entry.payload))
    for words in refusal(hosts, options, bundle_dir=own_bundle):
        assert "the hosts' bundles differ: graph decode-4 on host 1" in words


@pytest.mark.parametrize(
    ("words", "said"),
    [(["check"], "passed: in float32"), (["precompile", "--target=cpu"], "devices: 4, hosts: 2")],
    ids=["check", "precompile"],
)
def test_other_commands_run_on_every_host(words, said, options, hosts):
    driver, follower = hosts.all(2, *COMMAND, *words, *flags(options), "--require-bundle")
    assert said in driver.exits(0).out and follower.exits(0).out == ""


def test_sigterm_stops_a_slice_that_is_generating_from_a_bucket(options, gcs, hosts):
    remote = options | {"model": gcs.put_folder("model", options["model"])}
    words = "generate", *flags(remote), "--image", PHOTOS / "cat.jpg", "--ignore-eos", '--logit-bias={"64": 99}', "Hi"
    driver, follower = hosts.all(2, *COMMAND, *words)
    driver.says("aaa")
    driver.process.send_signal(signal.SIGTERM)
    assert driver.process.wait(30) in (0, -signal.SIGTERM) and set(driver.out) <= set("a\n")
    follower.exits(0, within=30)


@pytest.mark.exhaustive
def test_real_weights_give_the_same_tokens_however_they_are_split(hosts, tmp_path):
    """SmolVLM has 9 query heads, 3 KV heads and a tower of 12. Four devices divide only the tower's."""
    options = {"model": SMOLVLM, "max_model_len": 512, "max_num_batched_tokens": 4, "max_num_seqs": 1}
    options["mm_processor_kwargs"] = {"size": {"longest_edge": 512}}
    single = LLM(**options)
    expected, size = (
        single.chat(questions(), greedy(12, prompt_logprobs=0)),
        single._engine.engine_config.checkpoint.weight_files()[0].listed.size,
    )
    assert "cat" in expected[0].outputs[0].text.lower()
    del single

    options["tensor_parallel_size"] = 4
    for output, other in zip(LLM(**options).chat(questions(), greedy(12, prompt_logprobs=0)), expected, strict=True):
        assert output.outputs[0].token_ids == other.outputs[0].token_ids

    options["bundle_dir"] = tmp_path
    driver, follower = (host.exits(0) for host in hosts.all(2, *script(options)))
    assert_answers(driver, expected)

    variables = {"PERMUTED_AT": f"127.0.0.1:{free_port()}", "JAX_LOG_COMPILES": "1"}
    driver, follower = (host.exits(0) for host in hosts.all(2, *script(options, "--show-reads"), **variables))
    assert assert_answers(driver, expected)["process_index"] == 1
    assert_compiled_nothing(driver, follower)
    for host in (driver, follower):  # the first start has kept the files' digests
        assert 0.4 < sum(map(int, re.findall(r"read (\d+) bytes of weights", host.err))) / size < 0.6


@pytest.mark.exhaustive
def test_hosts_quantise_their_shares_as_one_device_does_the_whole(checkpoint_of, hosts):
    options = FEW_GRAPHS | {"model": checkpoint_of("Qwen2VL"), "quantization": "int8"}
    driver, _ = hosts.all(2, *script(options | {"tensor_parallel_size": 4}))
    assert_answers(driver.exits(0), LLM(**options).chat(questions(), greedy(12, prompt_logprobs=0)))
