import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.checkpoints.parts import byte_tokenizer, sentencepiece_tokenizer
from tests.support.servers import FEW_OPTIONS
from tpu_mm import LLM, SamplingParams, StructuredOutputsParams
from tpu_mm.engine.detokenizer import Detokenizer

BYTES = byte_tokenizer()
texts = st.lists(st.sampled_from(["the", " ", "a", "é", "猫", "👩‍🚀", "\n", " the"]), min_size=1, max_size=12).map(
    "".join
)


def stream(tokenizer, prompt, tokens, **options):
    detokenizer, seen = Detokenizer(tokenizer, prompt, SamplingParams(**options)), []
    for token in tokens:
        stopped = detokenizer.add(token, True)
        seen.append(detokenizer.text)
        if stopped:
            break
    detokenizer.finish()
    return seen, detokenizer.text


@pytest.mark.parametrize("tokenizer", [BYTES, sentencepiece_tokenizer()], ids=["bytes", "sentencepiece"])
@given(prompt=texts, text=texts, stop=st.sampled_from([None, "a猫", "é t"]))
def test_streamed_text_only_grows_and_never_splits_a_character(tokenizer, prompt, text, stop):
    start, whole = tokenizer.encode(f"x{prompt}:"), tokenizer.encode(f"x{prompt}:{text}")
    seen, final = stream(tokenizer, start, whole[len(start) :], stop=stop)
    assert final == (text.partition(stop)[0] if stop else text)
    assert all(final.startswith(partial) for partial in seen)
    assert seen == sorted(seen, key=len)


@pytest.mark.parametrize("tokenizer", [BYTES, sentencepiece_tokenizer()], ids=["bytes", "sentencepiece"])
@given(prompt=texts, text=texts)
def test_a_prompt_that_ends_in_bytes_does_not_reach_the_answer(tokenizer, prompt, text):
    start, whole = tokenizer.encode(f"x{prompt}猫é猫"), tokenizer.encode(f"x{prompt}猫é猫{text}")
    assert stream(tokenizer, start, whole[len(start) :])[1] == text


@given(st.lists(st.integers(0, len(BYTES) - 1), max_size=30))
def test_any_tokens_end_as_the_tokenizer_decodes_them(tokens):
    assert stream(BYTES, BYTES.encode("x"), tokens)[1] == BYTES.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("tokenizer", [BYTES, sentencepiece_tokenizer()], ids=["bytes", "sentencepiece"])
@settings(max_examples=300)
@given(data=st.data(), stop=st.sampled_from([None, "a猫", "é t"]))
def test_tokens_added_at_once_give_the_text_of_tokens_added_in_turn(tokenizer, data, stop):
    encoded = texts.map(lambda text: tokenizer.encode(text, add_special_tokens=False))
    runs = data.draw(st.lists(encoded | st.lists(st.integers(0, len(tokenizer) - 1), max_size=3), max_size=5))
    start = tokenizer.encode("x")
    detokenizer = Detokenizer(tokenizer, start, SamplingParams(stop=stop))
    for run in runs:
        if not detokenizer.add_at_once(run) and any(detokenizer.add(token, True) for token in run):
            break
    detokenizer.finish()
    assert detokenizer.text == stream(tokenizer, start, [token for run in runs for token in run], stop=stop)[1]


@pytest.mark.parametrize("family", ["Llava", "Gemma3", "Fuyu", "Llama"])
def test_logprob_tokens_join_to_the_answers_text(family, checkpoint_of, scripted):
    llm, text = LLM(checkpoint_of(family), **FEW_OPTIONS), " the cat is true , isn 't it ."
    words = [token for piece, token in llm.get_tokenizer().get_vocab().items() if piece.startswith("▁")]
    form = StructuredOutputsParams(choice=[text])
    params = SamplingParams(max_tokens=60, logprobs=0, logit_bias=dict.fromkeys(words, 50), structured_outputs=form)
    (answer,) = llm.generate("Is it?", params)[0].outputs
    tokens = [top[token].decoded_token for token, top in zip(answer.token_ids, answer.logprobs, strict=True)]
    assert "".join(tokens[:-1]) == answer.text == text
