"""A mixture of experts over two real processes, with two CPU devices each."""

import pytest

from tests.distributed.test_slice import FEW_GRAPHS, assert_answers, script
from tests.support.asking import greedy, questions
from tpu_mm import LLM

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"quantization": "int8"}, id="width"),
        pytest.param({"enable_expert_parallel": True}, id="whole", marks=pytest.mark.exhaustive),
    ],
)
def test_hosts_give_the_answers_of_one_device(options, checkpoint_of, hosts):
    """Six experts over four devices: the hosts read four and two of them, and trade if they split the width."""
    options = FEW_GRAPHS | options | {"model": checkpoint_of("Qwen3VLMoe")}
    driver, _ = hosts.all(2, *script(options | {"tensor_parallel_size": 4}))
    assert_answers(driver.exits(0), LLM(**options).chat(questions(), greedy(12, prompt_logprobs=0)))
