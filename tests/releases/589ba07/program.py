"""A user's program, which uses what docs/python.md listed. Its argument is a photo of a cat."""

import base64
import json
import sys
from pathlib import Path

from PIL import Image

from tpu_mm import (
    LLM,
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    PoolingParams,
    RequestOutput,
    SamplingParams,
    TextPrompt,
    TokensPrompt,
)
from tpu_mm.sampling_params import StructuredOutputsParams


def show(title, output):
    assert isinstance(output, RequestOutput) and output.finished and output.request_id and output.metrics is None
    for answer in output.outputs:
        assert isinstance(answer, CompletionOutput)
        ending = answer.finish_reason, answer.stop_reason
        print(title, answer.index, len(output.prompt_token_ids), json.dumps(answer.text), *ending)


def ask(part, text):
    return [{"role": "user", "content": [part, {"type": "text", "text": text}]}]


llm = LLM(config=Path(__file__).with_name("config.yaml"), dtype="float32", trust_remote_code=True, swap_space=0)
photo = Image.open(sys.argv[1])
pil = {"type": "image_pil", "image_pil": photo}
url = "data:image/jpeg;base64," + base64.b64encode(Path(sys.argv[1]).read_bytes()).decode()
greedy = SamplingParams(temperature=0, max_tokens=12)

(chat,) = llm.chat(ask(pil, "What animal is this?"), greedy, use_tqdm=False)
show("chat", chat)
print("prompt", json.dumps(chat.prompt))
show("url", llm.chat(ask({"type": "image_url", "image_url": {"url": url}}, "What animal is this?"), greedy)[0])

media = {"image": photo}
prompts = [
    TextPrompt(prompt=chat.prompt, multi_modal_data=media),
    TokensPrompt(prompt_token_ids=chat.prompt_token_ids, multi_modal_data=media),
]
for output in llm.generate(prompts, [greedy, greedy], use_tqdm=False):
    show("generate", output)
    print("cached", output.num_cached_tokens > 0)
llm.reset_prefix_cache()
llm.reset_mm_cache()
print("cached after a reset", llm.generate(prompts[0], greedy)[0].num_cached_tokens)

for form in ({"choice": ["dog", "cat"]}, {"regex": " ?(Dog|Cat)"}, {"json": {"enum": ["dog", "cat"]}}):
    params = SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(**form))
    show("form", llm.chat(ask(pil, "What animal is this?"), params)[0])

counting = "1, 2, 3, 4,"
comma = llm.get_tokenizer().convert_tokens_to_ids(",")
for options in (
    {"temperature": 0, "stop": ["7"], "include_stop_str_in_output": True},
    {"temperature": 0, "stop_token_ids": [comma], "min_tokens": 1},
    {"temperature": 0, "logit_bias": {comma: 100}, "max_tokens": 3, "ignore_eos": True},
    {"temperature": 0, "allowed_token_ids": [comma], "max_tokens": 2, "detokenize": False},
    {"n": 2, "seed": 1, "top_k": 1, "top_p": 0.5, "min_p": 0.1, "max_tokens": 2, "skip_special_tokens": False},
    {"temperature": 0, "repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1, "max_tokens": 2},
):
    show("options", llm.generate(counting, SamplingParams(**options))[0])

(answer,) = llm.generate(counting, SamplingParams(temperature=0, max_tokens=1, logprobs=2))[0].outputs
print("logprobs", [(x.rank, x.decoded_token, round(x.logprob, 1)) for x in answer.logprobs[0].values()])
print("chosen", answer.token_ids, round(answer.cumulative_logprob, 1))
print("default temperature", llm.get_default_sampling_params().temperature)

print("classes", ClassificationOutput.__name__, ClassificationRequestOutput.__name__)
for call in (
    lambda: llm.classify("Hi", pooling_params=PoolingParams(use_activation=False)),
    lambda: llm.generate("word " * 3000),
):
    try:
        call()
    except ValueError:
        print("refused")
