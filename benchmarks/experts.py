"""The time of one request's decode step with 8 experts and with 64, of which each token takes the same number.

Both models have random weights, and experts that are most of what a step reads. They take about 2 GB of memory.
"""

import argparse
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from tests.support.checkpoints.experts import qwen3_moe
from tpu_mm import LLM, SamplingParams
from tpu_mm.cli.table import print_table

EXPERT_COUNTS = (8, 64)
FIELDS = {
    "hidden_size": 1024,
    "moe_intermediate_size": 512,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
OPTIONS = {"max_model_len": 256, "max_num_batched_tokens": 1, "max_num_seqs": 1, "enable_prefix_caching": False}
NUM_TOKENS = 32
NUM_ROUNDS = 7


def start(num_experts: int, scratch: Path, dtype: str) -> LLM:
    folder = scratch / f"{num_experts}-experts"
    qwen3_moe(folder, layout=None, num_experts=num_experts, **FIELDS)
    return LLM(folder, **OPTIONS, dtype=dtype, bundle_dir=str(scratch / "bundle"))


def step_seconds(llm: LLM, seed: int) -> float:
    """The median time between two tokens. They are sampled, so that the choice of experts keeps changing."""
    engine = llm._engine
    params = SamplingParams(max_tokens=NUM_TOKENS, ignore_eos=True, temperature=2, seed=seed)
    engine.add_request(engine.input_processor.process_inputs("Count up.", params))
    times = []
    while engine.has_unfinished_requests:
        if engine.step():
            times.append(time.perf_counter())
    return statistics.median(later - earlier for earlier, later in pairwise(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="auto")
    dtype = parser.parse_args().dtype
    with tempfile.TemporaryDirectory() as scratch:
        llms = {count: start(count, Path(scratch), dtype) for count in EXPERT_COUNTS}
        # The two take turns, so that a change in the machine's load slows both.
        rounds = [{count: step_seconds(llm, seed) for count, llm in llms.items()} for seed in range(NUM_ROUNDS)]

    rows = []
    for count, llm in llms.items():
        engine_config = llm._engine.engine_config
        layout = engine_config.layout
        ratios = [seconds[count] / seconds[EXPERT_COUNTS[0]] for seconds in rounds]
        rows.append(
            {
                "experts": count,
                "weights, MB": round(layout.bytes_per_device(engine_config.shapes.dtype) / 1e6),
                "read by a step, MB": round(layout.bytes_per_token(engine_config.shapes.dtype) / 1e6),
                "step, ms": f"{statistics.median(seconds[count] for seconds in rounds) * 1e3:.1f}",
                "ratio": f"{statistics.median(ratios):.2f}",
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
