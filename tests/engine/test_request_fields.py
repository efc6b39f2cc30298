"""vLLM's further fields of a request, and its methods that we lack."""

import asyncio
import re

import pytest

from tests.support.asking import assert_same, chat, greedy, photo
from tests.support.fixtures import SMALL
from tests.support.scripted import start_runner
from tpu_mm import LLM, AsyncLLM, EngineArgs, SamplingParams, StructuredOutputsParams

TEXT = "What is the weather like there at this time of the year, in the hills?"
PICTURE = {"prompt": "<image>What is it?", "multi_modal_data": {"image": photo("cat")}}


@pytest.fixture(scope="module")
def llm(checkpoint_of):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tpu_mm.engine.core.start_runner", start_runner)
        return LLM(checkpoint_of("Llava"), **SMALL)


def texts(llm, params, prompt="Hi"):
    return [answer.text for answer in llm.generate(prompt, params)[0].outputs]


def test_a_bad_word_is_never_completed_and_its_letters_stay_free(llm):
    letters = llm.get_tokenizer().convert_tokens_to_ids(["▁", "x", "y"])
    options = {"n": 4, "seed": 0, "temperature": 50, "max_tokens": 100, "allowed_token_ids": letters}
    assert all(" xy" in text for text in texts(llm, SamplingParams(**options)))
    for text in texts(llm, SamplingParams(**options, bad_words=["xy"])):
        assert " xy" not in text and " xx" in text and " y" in text


def test_a_bad_word_counts_only_within_the_answer_and_holds_beside_a_grammar(llm, checkpoint_of, scripted):
    y = llm.get_tokenizer().convert_tokens_to_ids("y")
    assert texts(llm, greedy(1, logit_bias={y: 100}, bad_words=["xy"]), prompt="a x") == ["y"]
    byte_level = LLM(checkpoint_of("Llama"), **SMALL)
    options = {"structured_outputs": StructuredOutputsParams(regex="a[xy]"), "temperature": 0}
    (preferred,) = texts(byte_level, SamplingParams(**options))
    assert {preferred, *texts(byte_level, SamplingParams(**options, bad_words=[preferred[1]]))} == {"ax", "ay"}


def test_a_prompt_that_is_cut_is_answered_as_its_kept_tokens_are(llm):
    token_ids = llm.get_tokenizer().encode(TEXT * 9)
    for options, kept in [
        ({"truncate_prompt_tokens": 9}, token_ids[-9:]),
        ({"truncate_prompt_tokens": 9, "truncation_side": "right"}, token_ids[:9]),
        ({"truncate_prompt_tokens": -1}, token_ids[-248:]),
    ]:
        expected = llm.generate(kept, greedy(8))
        assert_same(llm.generate([TEXT * 9, token_ids], greedy(8, **options)), expected * 2)
        assert_same(llm.generate(TEXT * 9, greedy(8), tokenization_kwargs=options), expected)


def test_a_chat_is_cut_too_and_a_prompt_that_fits_is_left_alone(llm):
    (whole,) = llm.chat(chat(TEXT), greedy())
    assert llm.chat(chat(TEXT), greedy(truncate_prompt_tokens=9))[0].prompt_token_ids == whole.prompt_token_ids[-9:]
    fitting = greedy(truncate_prompt_tokens=200)
    assert_same(llm.chat(chat(TEXT), fitting), [whole])
    assert_same(llm.generate([TEXT, PICTURE], fitting), llm.generate([TEXT, PICTURE], greedy()))


def test_only_prompts_with_the_same_salt_share_cached_tokens(llm):
    llm.reset_prefix_cache()
    outputs = [llm.generate({"prompt": TEXT, "cache_salt": salt}, greedy())[0] for salt in ("a", "b", None, "a")]
    assert [output.num_cached_tokens > 0 for output in outputs] == [False, False, False, True]
    assert_same(outputs, outputs[:1] * 4)


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= "SELECT" column ("," column)?\ncolumn ::= "id" | "name"',
        'start: "SELECT" column ("," column)?\ncolumn: "id" | "name"',
    ],
    ids=["GBNF", "Lark"],
)
def test_an_answer_follows_a_grammar(grammar, llm):
    params = SamplingParams(n=16, seed=0, max_tokens=40, structured_outputs=StructuredOutputsParams(grammar=grammar))
    answers = {text.strip() for text in texts(llm, params)}
    assert len(answers) > 1 and all(re.fullmatch("SELECT(id|name)(,(id|name))?", text) for text in answers)


def test_json_has_no_free_white_space_whatever_is_asked(llm):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    for disabled in (True, False):
        form = StructuredOutputsParams(json=schema, disable_any_whitespace=disabled)
        assert texts(llm, SamplingParams(structured_outputs=form)) == ["[1, 1]"]


def test_a_whole_number_may_be_written_as_a_float(llm):
    params = SamplingParams(max_tokens=100.0, min_tokens=100.0, n=2.0, seed=1.0, top_k=5.0, prompt_logprobs=1.0)
    assert [len(answer.token_ids) for answer in llm.generate("Hi", params)[0].outputs] == [100, 100]


def test_an_urgent_request_takes_the_only_slot_from_one_that_runs(checkpoint_of, scripted):
    options = {"max_num_seqs": 1, "max_model_len": 2048, "scheduling_policy": "priority"}
    engine = AsyncLLM.from_engine_args(EngineArgs(checkpoint_of("Llama"), **options))

    async def finish_reason(outputs):
        return [output async for output in outputs][-1].outputs[0].finish_reason

    async def run():
        long = engine.generate("Hi", greedy(2000), "long")
        await anext(long)
        urgent = await finish_reason(engine.generate("Ho", greedy(1), "urgent", priority=-1))
        await engine.abort("long")
        return urgent, await finish_reason(long)

    try:
        assert asyncio.run(run()) == ("length", "abort")
    finally:
        engine.shutdown()


def test_a_bad_value_is_refused_by_name(llm):
    broken = SamplingParams(structured_outputs=StructuredOutputsParams(grammar="root ::= missing"))
    for call, message in [
        (lambda: llm.generate("Hi", greedy(truncate_prompt_tokens=257)), "truncate_prompt_tokens is 257, more than"),
        (lambda: llm.generate("Hi", greedy(256, truncate_prompt_tokens=-1)), "max_tokens leaves no room"),
        (lambda: llm.generate(PICTURE, greedy(truncate_prompt_tokens=9)), "cannot cut a prompt with media"),
        (lambda: llm.generate({"prompt": "Hi", "cache_salt": ""}), "cache_salt must be a string"),
        (lambda: llm.generate(["a", "b"], priority=[1]), "priority must be a list with a number for each"),
        (lambda: llm.generate("Hi", priority=["high"]), "priority must be a whole number"),
        (lambda: llm.generate("Hi", broken), "cannot be used: .*missing"),
        (lambda: SamplingParams(max_tokens=100.5), "max_tokens must be a whole number"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert len(llm.generate(["a", "b"], priority=[1, 0.0])) == 2


def test_a_method_that_we_lack_says_so_and_a_typo_does_not(llm):
    with pytest.raises(NotImplementedError, match=r"tpu-mm lacks vLLM's LLM\.beam_search: use generate"):
        llm.beam_search(["Hi"], None)
    with pytest.raises(AttributeError, match="'LLM' object has no attribute 'genrate'"):
        llm.genrate("Hi")
    assert not hasattr(llm, "sleep")
