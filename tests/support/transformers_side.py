"""The reference, written apart from the one that `tpu-mm check` uses."""

import numpy as np
import torch
import transformers as hf

TOLERANCE = 1e-3


class Transformers:
    def __init__(self, name):
        self.multimodal = hasattr(hf.AutoConfig.from_pretrained(name), "vision_config")
        loader = hf.AutoModelForImageTextToText if self.multimodal else hf.AutoModelForCausalLM
        self.model, report = loader.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
        assert not report["missing_keys"] and not report["unexpected_keys"]
        self.processor = (hf.AutoProcessor if self.multimodal else hf.AutoTokenizer).from_pretrained(name)

    def inputs(self, messages, **options):
        more = {"processor_kwargs": options} if self.multimodal else {}
        return self.processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt", **more
        )

    def greedy(self, inputs, tokens, **settings):
        """The tokens, and [tokens, vocab] logprobs."""
        output = self.model.generate(
            **inputs,
            max_new_tokens=tokens,
            do_sample=False,
            eos_token_id=None,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
            **settings,
        )
        return output.sequences[0, -tokens:].tolist(), torch.cat(output.logits).log_softmax(-1).numpy()

    def assert_matches(self, output, inputs):
        answer = output.outputs[0]
        assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
        tokens, logprobs = self.greedy(inputs, len(answer.token_ids))
        assert answer.token_ids == tokens
        for ours, theirs in zip(answer.logprobs, logprobs, strict=True):
            np.testing.assert_allclose([x.logprob for x in ours.values()], theirs[list(ours)], atol=TOLERANCE, rtol=0)
