"""Where an answer's positions begin, for models with positions in time, height and width."""

import numpy as np
import pytest
import torch

from tests.support.asking import chosen_logprobs, film, greedy
from tests.support.transformers_side import TOLERANCE

pytestmark = pytest.mark.families


def whole_pass(model, inputs, answer):
    """The answer's logprobs from one pass over the prompt and the answer, as in training."""
    tokens = torch.tensor([answer])
    added = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    added["mm_token_type_ids"] = torch.zeros_like(tokens)
    longer = {name: torch.cat([inputs[name], more], dim=1) for name, more in added.items()}
    with torch.inference_mode():
        logits = model(**{**inputs, **longer}).logits[0, -len(answer) - 1 : -1]
    return logits.log_softmax(-1)[range(len(answer)), answer].numpy()


@pytest.mark.parametrize("family", ["Qwen2VL", "Qwen25VL"])
def test_an_answer_straight_after_a_video_resumes_after_its_largest_position(family, llm_of, transformers_of):
    """transformers' `generate` is no reference here. It adds one to each axis of the prompt's last token, which is
    right only if that token is text, and so it disagrees with transformers' own forward pass."""
    reference = transformers_of(family)
    text = "Look: <|video_pad|>"
    video = film("cat", 6, (112, 56), fps=0.5)
    (output,) = llm_of(family).generate({"prompt": text, "multi_modal_data": {"video": video}}, greedy())
    inputs = reference.from_text(text, video=[video])
    expected = whole_pass(reference.model, inputs, output.outputs[0].token_ids)
    np.testing.assert_allclose(chosen_logprobs(output), expected, atol=TOLERANCE, rtol=0)
