"""Scaled rope lengthens the context, and the answers there are transformers'."""

import json
import shutil

import numpy as np
import pytest
import torch

from tests.support.asking import chat, greedy, limited, photo
from tests.support.checkpoints.parts import edit_config
from tests.support.checkpoints.text import GEMMA3
from tests.support.fixtures import few_quick_graphs
from tests.support.transformers_side import Transformers
from tpu_mm import LLM
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig

TRAINED = 48
ONE_BUCKET = {"max_num_batched_tokens": 16, "max_num_seqs": 2}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}


@pytest.fixture
def scaled(checkpoint_of, tmp_path):
    def write(family, **changes):
        folder = shutil.copytree(checkpoint_of(family), tmp_path / family)
        edit_config(folder, max_position_embeddings=TRAINED, **changes)
        return folder

    return write


def tokens(count):
    return np.random.default_rng(0).integers(0, 256, count).tolist()


def assert_as_transformers(output, folder):
    """A new reference each time: transformers' dynamic rope keeps the longest length that it has seen."""
    ids = torch.tensor([output.prompt_token_ids])
    Transformers(folder).assert_matches(output, {"input_ids": ids, "attention_mask": torch.ones_like(ids)})


@pytest.mark.parametrize(
    ("family", "rope", "length"),
    [
        ("Qwen2", {"rope_type": "default", "rope_theta": 1e4}, 48),
        ("Qwen2", {"rope_type": "linear", "factor": 2.5, "rope_theta": 1e4}, 120),
        ("Qwen2", DYNAMIC, 192),
        ("Qwen2", YARN, 192),
        ("Qwen2", YARN | {"original_max_position_embeddings": 32}, 128),
        ("Qwen2", YARN | {"original_max_position_embeddings": 12}, 48),  # the published length is already scaled
        ("Gemma3Text", GEMMA3["rope_parameters"], 48),  # and so is Gemma 3's, and Llama 3's
        ("Llama", None, 48),
    ],
)
def test_the_context_is_the_scaled_length(family, rope, length, scaled):
    folder = scaled(family, **({"rope_parameters": rope} if rope else {}))
    assert EngineConfig(load_config({"model": folder})).shapes.max_model_len == length
    with pytest.raises(ValueError, match=f"more than the model's {length} positions"):
        LLM(folder, max_model_len=length + 1)


@pytest.mark.features
@pytest.mark.parametrize("kind", ["yarn", "linear"])
def test_a_prompt_past_the_trained_length_is_answered_as_in_transformers(kind, scaled):
    folder = scaled("Qwen3", rope_parameters=None, rope_scaling={"type": kind, "factor": 4.0})
    with few_quick_graphs():
        (output,) = LLM(folder, **ONE_BUCKET).generate([tokens(150)], greedy())
    assert_as_transformers(output, folder)


@pytest.mark.features
@pytest.mark.parametrize(
    ("family", "rope"),
    [
        ("Llama", DYNAMIC),
        pytest.param("Gemma3Text", GEMMA3["rope_parameters"] | {"full_attention": DYNAMIC}, marks=pytest.mark.slow),
    ],
)
def test_dynamic_rope_follows_each_prompts_length_through_chunks_caches_and_preemption(family, rope, scaled):
    folder = scaled(family, rope_parameters=rope)
    with few_quick_graphs():
        llm = LLM(folder, **ONE_BUCKET)
    # Each begins as the others do. One answer stays within the trained length, and one crosses it.
    for length in (20, 40, 100, 150, 41):
        assert_as_transformers(llm.generate([tokens(length)], greedy(16))[0], folder)
    assert llm.generate([tokens(150)], greedy())[0].num_cached_tokens == 144

    with limited(llm, num_kv_pages=9, max_model_len=96):  # so that a window has room for both to start
        outputs = llm.generate([tokens(60), tokens(61)], greedy(30))
        assert llm._engine.core.scheduler.num_preemptions
    for output in outputs:
        assert_as_transformers(output, folder)


@pytest.mark.features
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["yarn"])
def test_scaling_holds_beside_an_images_positions(kind, scaled, checkpoint_of):
    published = json.loads((checkpoint_of("Qwen25VL") / "config.json").read_text())["rope_scaling"]
    folder = scaled("Qwen25VL", rope_scaling=published | {"type": kind, "rope_type": kind, "factor": 4.0})
    messages = chat(photo("cat", (112, 84)), "What is in this picture? " * 4)
    with few_quick_graphs():
        (output,) = LLM(folder, **ONE_BUCKET, limit_mm_per_prompt={"video": 0}).chat(messages, greedy())
    assert len(output.prompt_token_ids) > 2 * TRAINED
    reference = Transformers(folder)
    reference.assert_matches(output, reference.inputs(messages))
