"""One request's decode step against its context, for a hybrid model and for each of its two kinds of layer alone.

The layers are Qwen3.5-0.8B's at half their width, with random weights.
"""

import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers as hf

from tpu_mm import LLM, SamplingParams
from tpu_mm.cli.bench import cpu_name
from tpu_mm.cli.table import print_table

CONTEXTS = (1000, 4000, 16000)
NUM_STEPS = 100
NUM_ROUNDS = 5
VOCAB_SIZE = 1024
RECURRENT = "linear_attention"
FULL = "full_attention"
MODELS = {
    "3 recurrent, 1 full": [RECURRENT, RECURRENT, RECURRENT, FULL],
    "3 recurrent": [RECURRENT, RECURRENT, RECURRENT],
    "1 full": [FULL],
}


def write_model(folder: Path, layer_types: list[str]) -> None:
    config = hf.Qwen3_5TextConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=512,
        intermediate_size=1792,
        num_attention_heads=4,
        num_key_value_heads=1,
        linear_num_key_heads=8,
        linear_num_value_heads=8,
        num_hidden_layers=len(layer_types),
        layer_types=layer_types,
    )
    torch.manual_seed(0)
    hf.Qwen3_5ForCausalLM(config).save_pretrained(folder)
    vocab = {str(token_id): token_id for token_id in range(VOCAB_SIZE - 1)}  # the tokenizer adds its end token
    hf.GPT2Tokenizer(vocab=vocab, merges=[]).save_pretrained(folder)


def start_engine(folder: Path) -> LLM:
    """With a graph for one token and one for a full step, since compiling the others would take most of the time."""
    with patch("tpu_mm.runner.shape_planner.bucket_sizes", lambda _, largest, gap=0: tuple(sorted({1, largest}))):
        return LLM(
            folder / "model",
            bundle_dir=str(folder / "bundle"),
            max_model_len=max(CONTEXTS) + NUM_STEPS + 1,
            max_num_seqs=1,
            num_gpu_blocks_override=4096,  # so that the prefix cache keeps every prompt
        )


def step_seconds(llm: LLM) -> dict[int, float]:
    """By context: the time of a long answer less that of one token, both from the prefix cache, at their fastest."""
    token_ids = np.random.default_rng(0).integers(VOCAB_SIZE, size=max(CONTEXTS)).tolist()

    def answer_seconds(context: int, num_tokens: int) -> float:
        params = SamplingParams(temperature=0, max_tokens=num_tokens, ignore_eos=True)
        start = time.perf_counter()
        llm.generate([{"prompt_token_ids": token_ids[:context]}], params, use_tqdm=False)
        return time.perf_counter() - start

    short = dict.fromkeys(CONTEXTS, np.inf)
    long = dict.fromkeys(CONTEXTS, np.inf)
    for _ in range(NUM_ROUNDS):  # the contexts take turns, so that a busy spell of the machine hits them all
        for context in CONTEXTS:
            short[context] = min(short[context], answer_seconds(context, 1))
            long[context] = min(long[context], answer_seconds(context, 1 + NUM_STEPS))
    return {context: (long[context] - short[context]) / NUM_STEPS for context in CONTEXTS}


def table_row(name: str, layer_types: list[str]) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as scratch:
        write_model(Path(scratch) / "model", layer_types)
        seconds = step_seconds(start_engine(Path(scratch)))
    growth = seconds[max(CONTEXTS)] - seconds[min(CONTEXTS)]
    by_context = {f"{context:,} tokens, ms": f"{1000 * seconds[context]:.2f}" for context in CONTEXTS}
    return {"layers": name, **by_context, "growth, ms": f"{1000 * growth:+.2f}"}


if __name__ == "__main__":
    rows = [table_row(name, layer_types) for name, layer_types in MODELS.items()]
    print(cpu_name())
    print_table(rows)
