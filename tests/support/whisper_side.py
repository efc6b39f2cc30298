"""Whisper's prompts, and transformers' answers to them."""

import numpy as np
import torch
import transformers as hf

from tests.support.transformers_side import TOLERANCE

START = "<|startoftranscript|>"
TIMED = f"{START}<|en|><|transcribe|>"
UNTIMED = f"{TIMED}<|notimestamps|>"


def heard(text, clip):
    return {"prompt": text, "multi_modal_data": {"audio": clip}}


class TransformersWhisper:
    def __init__(self, name):
        self.model, report = hf.WhisperForConditionalGeneration.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True
        )
        assert not report["missing_keys"] and not report["unexpected_keys"]
        self.processor = hf.AutoProcessor.from_pretrained(name)

    def features(self, clip):
        samples, rate = clip
        return self.processor(samples, sampling_rate=rate, return_tensors="pt").input_features

    def transcribe(self, clip, max_tokens, **settings):
        """The tokens of the prompt, which transformers writes from `settings`, and then of the answer."""
        output = self.model.generate(
            self.features(clip),
            max_new_tokens=max_tokens,
            force_unique_generate_call=True,  # or it would go on from the last timestamp, in a second window
            **settings,
        )
        return (output["sequences"] if isinstance(output, dict) else output)[0].tolist()

    @torch.inference_mode()
    def logprobs(self, output, clip):
        """[tokens, vocab]: the model's own, before each token of our answer."""
        token_ids = torch.tensor([[*output.prompt_token_ids, *output.outputs[0].token_ids[:-1]]])
        logits = self.model(self.features(clip), decoder_input_ids=token_ids).logits[0]
        return logits[len(output.prompt_token_ids) - 1 :].log_softmax(-1).numpy()

    def assert_same_logprobs(self, output, clip):
        for ours, theirs in zip(output.outputs[0].logprobs, self.logprobs(output, clip), strict=True):
            our_logprobs = [entry.logprob for entry in ours.values()]
            np.testing.assert_allclose(our_logprobs, theirs[list(ours)], atol=TOLERANCE, rtol=0)

    def assert_matches(self, output, clip, max_tokens, **settings):
        assert output.prompt_token_ids + output.outputs[0].token_ids == self.transcribe(clip, max_tokens, **settings)
        self.assert_same_logprobs(output, clip)
