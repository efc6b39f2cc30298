"""`LLM.embed` and `LLM.score`: against transformers, and with each way to choose the pooling."""

import asyncio
import json
import shutil

import numpy as np
import pytest
import torch
import transformers as hf

from tests.support.asking import chat, flags, greedy, limited, photo
from tests.support.checkpoints import BUILDERS, ENGINE_OPTIONS
from tests.support.checkpoints.embedding import EMBEDDERS, write_pooling
from tests.support.checkpoints.text import text_model
from tests.support.conversations import conversations, min_step_tokens
from tests.support.fixtures import SMALL, few_quick_graphs
from tests.support.tiers import exhaustive_unless
from tests.support.transformers_side import TOLERANCE
from tpu_mm import LLM, AsyncLLM, EngineArgs, PoolingParams
from tpu_mm.cli.main import run
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.inputs.chat import Chat
from tpu_mm.scheduling.scheduler import MediaShare, StepBudget

QWEN = "Qwen3-Embedding"
TEXTS = ["Hi", "What is the weather like there at this time of the year, in the hills?", "Ünïcödé 猫"]
ONE_BUCKET = SMALL | {"max_num_batched_tokens": 16}
RAW = PoolingParams(use_activation=False)


def start(folder, **options):
    with few_quick_graphs():
        return LLM(folder, **ONE_BUCKET | options)


def vectors(outputs):
    return np.array([output.outputs.embedding for output in outputs])


def normalised(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def hidden_states(folder, outputs):
    """[tokens, width] for each output's prompt."""
    model, report = hf.AutoModel.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    with torch.inference_mode():
        return [model(torch.tensor([output.prompt_token_ids])).last_hidden_state[0].numpy() for output in outputs]


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=TOLERANCE, rtol=0)


def pooling_of(folder, **options):
    return EngineConfig(load_config({"model": folder, **options})).summary().get("pooler-config")


@pytest.fixture
def embedder(checkpoint_of, scripted):
    return LLM(checkpoint_of(QWEN), **ONE_BUCKET)


@pytest.mark.families
@pytest.mark.parametrize("name", exhaustive_unless([QWEN], [], EMBEDDERS))
def test_a_published_embedder_matches_transformers(name, checkpoint_of, compiles):
    llm = start(checkpoint_of(name))
    compiles.clear()
    prompts = [*TEXTS, list(range(256))]
    outputs = llm.embed(prompts)
    raw = llm.embed(prompts, pooling_params=RAW)
    scores = [output.outputs.score for output in llm.score(TEXTS[0], TEXTS)]
    assert compiles == [] and raw[1].num_cached_tokens > 0
    assert [output.prompt_token_ids for output in outputs[:3]] == llm.get_tokenizer()(TEXTS)["input_ids"]

    last = np.array([states[-1] for states in hidden_states(checkpoint_of(name), outputs)])
    assert_close(vectors(raw), last)
    assert_close(vectors(outputs), normalised(last))
    assert_close(scores, normalised(last[:3]) @ normalised(last[0]))


@pytest.mark.features
@pytest.mark.parametrize("family", exhaustive_unless(["Qwen3VL"], ["Gemma4E"], BUILDERS))
def test_any_decoder_averages_text_and_media_in_chunks(family, checkpoint_of, transformers_of, compiles):
    """A mean has every position's hidden state in it, so the prefix cache must serve none."""
    options = {"max_num_batched_tokens": 256} | ENGINE_OPTIONS.get(family, {})
    llm = start(checkpoint_of(family), convert="embed", pooler_config={"pooling_type": "MEAN"}, **options)
    reference = transformers_of(family)
    chats = conversations(family)[2:4] + conversations(family)[5:6]
    expected = [reference.read(reference.inputs(messages)).hidden_states.mean(axis=0) for messages in chats]
    compiles.clear()
    with limited(llm, max_num_batched_tokens=max(min_step_tokens(llm, chats), 30)):
        outputs = llm.embed([Chat(messages) for messages in chats * 2], pooling_params=RAW)
    assert compiles == [] and not any(output.num_cached_tokens for output in outputs)
    assert_close(vectors(outputs), expected * 2)


@pytest.mark.slow
def test_the_first_token_on_four_devices(checkpoint_of, tmp_path):
    folder = shutil.copytree(checkpoint_of("GPT2Model"), tmp_path / "model")
    write_pooling(folder, "cls_token", after=())
    outputs = start(folder, tensor_parallel_size=4).embed(TEXTS)
    assert_close(vectors(outputs), [states[0] for states in hidden_states(folder, outputs)])


def test_a_mean_survives_preemption(checkpoint_of, scripted):
    options = {"convert": "embed", "pooler_config": {"pooling_type": "MEAN"}}
    llm = LLM(checkpoint_of("Llama"), **ONE_BUCKET, **options)
    expected = llm.embed(TEXTS[1])
    with limited(llm) as steps:
        scheduler = llm._engine.core.scheduler
        schedule = scheduler.schedule

        def preempt_once(*arguments):
            if len(steps) == 2 and not scheduler.num_preemptions:
                scheduler._preempt(scheduler.running[0], StepBudget(MediaShare.FULL))
            return schedule(*arguments)

        scheduler.schedule = preempt_once
        outputs = llm.embed(TEXTS[1])
    assert [new.num_computed_tokens for step in steps for new in step.new_requests] == [0, 32]
    np.testing.assert_allclose(vectors(outputs), vectors(expected), atol=1e-6)


@pytest.mark.parametrize(
    ("switch", "after", "overrides", "expected"),
    [
        ("lasttoken", ["Normalize"], None, ["LAST", True]),
        ("mean_tokens", [], None, ["MEAN", False]),
        ("cls_token", ["Normalize"], {"normalize": False}, ["CLS", False]),
        ("max_tokens", [], {"pooling_type": "mean"}, ["MEAN", False]),
        ("max_tokens", [], None, "pools by max_tokens, which is not supported"),
        ("lasttoken", ["Dense"], None, "has a Dense module, which is not supported"),
        ("lasttoken", [], {"pooling_type": "ALL"}, "pooling_type in --pooler-config is ALL"),
        ("lasttoken", [], {"normalize": "no"}, "normalize in --pooler-config must be true or false"),
        ("lasttoken", [], {"step_tag_id": 1}, "--pooler-config has step_tag_id"),
    ],
)
def test_the_files_choose_the_pooling_and_an_option_overrides_them(
    switch, after, overrides, expected, checkpoint_of, tmp_path
):
    folder = shutil.copytree(checkpoint_of("Qwen3"), tmp_path / "model")
    write_pooling(folder, switch, after=after)
    assert pooling_of(folder, runner="generate") is None
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            pooling_of(folder, pooler_config=overrides)
    else:
        assert list(pooling_of(folder, pooler_config=overrides).values()) == expected


def test_newer_files_name_their_mode_and_damaged_ones_are_named(checkpoint_of, tmp_path):
    folder = shutil.copytree(checkpoint_of(QWEN), tmp_path / "model")
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": "mean"}))
    assert pooling_of(folder)["pooling_type"] == "MEAN"
    for name in ("1_Pooling/config.json", "modules.json"):
        (folder / name).write_text("[1")
        with pytest.raises(ValueError, match=f"cannot read {name}"):
            pooling_of(folder)


@pytest.mark.parametrize("option", [{"runner": "pooling"}, {"convert": "embed"}, {"task": "embed"}])
def test_with_no_files_it_is_the_last_token_normalised(option, checkpoint_of):
    assert pooling_of(checkpoint_of("Llama"), **option) == {"pooling_type": "LAST", "normalize": True}


def test_dimensions_are_cut_before_the_vector_is_normalised(embedder):
    raw = vectors(embedder.embed(TEXTS, pooling_params=PoolingParams(normalize=False)))
    short = embedder.embed(TEXTS, pooling_params=PoolingParams(dimensions=8))
    assert_close(vectors(short), normalised(raw[:, :8]))
    (encoded,) = embedder.encode(TEXTS[0], pooling_task="embed")
    assert_close(encoded.outputs.data, normalised(raw[0]))
    assert isinstance(encoded.outputs.data, torch.Tensor) and short[0].outputs.hidden_size == 8


def test_a_text_that_is_cut_keeps_its_start_and_the_token_that_is_pooled(embedder):
    tokenizer = embedder.get_tokenizer()
    token_ids = tokenizer.encode(TEXTS[1] * 9)
    assert token_ids[-1] == tokenizer.eos_token_id
    for options, expected in [
        ({"truncate_prompt_tokens": 9}, [*token_ids[:8], token_ids[-1]]),
        ({"truncate_prompt_tokens": -1}, [*token_ids[:255], token_ids[-1]]),
        ({"tokenization_kwargs": {"truncation": True, "max_length": 9, "truncation_side": "left"}}, token_ids[-9:]),
        ({"tokenization_kwargs": {"truncate_prompt_tokens": 9, "add_special_tokens": False}}, token_ids[:9]),
    ]:
        assert embedder.embed(TEXTS[1] * 9, **options)[0].prompt_token_ids == expected


def test_scores_pair_one_query_or_a_list_with_text_or_media(checkpoint_of, scripted):
    llm = LLM(checkpoint_of("Llava"), **SMALL, runner="pooling")
    pictures = [{"prompt": "<image>", "multi_modal_data": {"image": photo(name)}} for name in ("cat", "coffee")]
    first, second, cat, coffee = vectors(llm.embed([*TEXTS[:2], *pictures]))
    assert_close([each.outputs.score for each in llm.score(TEXTS[0], pictures)], [first @ cat, first @ coffee])
    assert_close([each.outputs.score for each in llm.score(TEXTS[:2], pictures)], [first @ cat, second @ coffee])

    parts = [{"content": chat(photo(name))[0]["content"]} for name in ("cat", "coffee")]
    same, other = llm.score(parts[0], parts)
    assert same.outputs.score == pytest.approx(1) and other.outputs.score < 0.99
    assert same.prompt_token_ids[0] == llm.get_tokenizer().bos_token_id


def test_a_classifier_with_one_label_scores_both_texts_together(tmp_path, scripted):
    text_model("Qwen3", tmp_path, classifier=True, num_labels=1)
    llm = LLM(tmp_path, **ONE_BUCKET)
    (scored,) = llm.score("Where?", "There.")
    assert scored.outputs.score == llm.classify("Where?There.")[0].outputs.probs[0]
    assert llm.supported_tasks == ("classify", "score")


def test_async_llm_embeds_as_llm_does(embedder, checkpoint_of):
    engine = AsyncLLM.from_engine_args(EngineArgs(checkpoint_of(QWEN), **ONE_BUCKET))

    async def embed(text):
        (output,) = [output async for output in engine.encode(text, PoolingParams(), request_id=text)]
        assert output.finished and output.request_id == text
        return output.outputs.data.numpy()

    async def embed_all():
        return await asyncio.gather(*map(embed, TEXTS))

    try:
        assert_close(asyncio.run(embed_all()), vectors(embedder.embed(TEXTS)))
    finally:
        engine.shutdown()


def test_the_wrong_call_or_option_is_refused_by_name(embedder, checkpoint_of):
    writer = LLM(checkpoint_of("Llama"), **ONE_BUCKET)
    for call, message in [
        (lambda: embedder.generate("Hi", greedy()), "runs as an embedding model, and writes no text"),
        (lambda: embedder.classify("Hi"), "is not a classifier"),
        (lambda: writer.embed("Hi"), "start it with --runner pooling"),
        (lambda: writer.score("Hi", "Ho"), "start it with --runner pooling"),
        (lambda: embedder.embed(["Hi", [1] * 257]), "prompt 2 of 2: .* 257 tokens, and --max-model-len is 256$"),
        (lambda: embedder.embed("Hi", pooling_params=PoolingParams(dimensions=97)), "dimensions is 97, .* have 96"),
        (lambda: embedder.embed("Hi", tokenization_kwargs={"padding": True}), "tokenization_kwargs has padding"),
        (lambda: embedder.encode("Hi", pooling_task="token_embed"), "task must be embed or classify"),
        (lambda: embedder.score(TEXTS[:2], TEXTS), "2 queries and 3 documents"),
        (lambda: embedder.score("Hi", []), "0 documents"),
        (lambda: pooling_of(checkpoint_of("Whisper"), convert="embed"), "--convert is embed, .* only transcribes"),
        (lambda: pooling_of(checkpoint_of("LlamaModel"), runner="generate"), "has no head, and only embeds"),
        (lambda: pooling_of(checkpoint_of("Llama"), runner="generate", convert="embed"), "ask for different tasks"),
        (lambda: pooling_of(checkpoint_of("Llama"), pooler_config={"normalize": True}), "is for an embedding model"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_warmup_embeds_a_text(checkpoint_of, scripted, capsys):
    assert run(["warmup", *flags(ONE_BUCKET | {"model": checkpoint_of(QWEN)})]) == 0
    assert "it embedded a text in 96 dimensions" in capsys.readouterr().out
