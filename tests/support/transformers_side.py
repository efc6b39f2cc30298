"""The reference, written apart from the one that `tpu-mm check` uses."""

import re

import numpy as np
import torch
import transformers as hf

TOLERANCE = 1e-3


# How a question is put to the models that have no chat template, and what stands for an image in it.
FORMS = {
    "paligemma": ("{}", ""),
    "blip-2": ("Question: {} Answer:", ""),
    "fuyu": ("{}\n", ""),
    "chameleon": ("{}", "<image>"),
}
NO_CODE = {"trust_remote_code": False}


class Transformers:
    kind = None

    def __init__(self, name):
        config = hf.AutoConfig.from_pretrained(name, **NO_CODE)
        self.multimodal, self.kind = bool(config.sub_configs), config.model_type
        loader = hf.AutoModelForMultimodalLM if self.multimodal else hf.AutoModelForCausalLM
        capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)  # only eager attention applies it
        options = NO_CODE | ({"attn_implementation": "eager"} if capped else {})
        self.model, report = loader.from_pretrained(name, dtype=torch.float32, output_loading_info=True, **options)
        assert not report["missing_keys"] and not report["unexpected_keys"]
        self.processor = (hf.AutoProcessor if self.multimodal else hf.AutoTokenizer).from_pretrained(name, **NO_CODE)

    def inputs(self, messages, **options):
        parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
        image, video, audio = ([part[kind] for part in parts if kind in part] for kind in ("image", "video", "audio"))
        if self.kind in FORMS:
            form, placeholder = FORMS[self.kind]
            lines = "\0".join(filter(None, (part.get("text", placeholder) for part in parts)))
            text = re.sub("\0?<image>\0?", "<image>", lines).replace("\0", "\n")  # a line break between two texts
            return self.from_text(form.format(text), image, **options)
        if video or audio:
            text = self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            return self.from_text(text, image=image, video=video, audio=[samples for samples, _ in audio], **options)
        more = {"processor_kwargs": options} if self.multimodal else {}
        return self.processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt", **more
        )

    def from_text(self, text, image=(), video=(), audio=(), **options):
        """A video is (frames, metadata), and all its frames are used. A clip gets a placeholder for each window."""
        if image:
            options["images"] = [list(image)] if self.kind in ("paligemma", "llava_onevision") else list(image)
        elif self.kind == "paligemma":  # its processor wants an image
            ids = self.processor.tokenizer(f"<bos>{text}\n", return_tensors="pt", add_special_tokens=False)["input_ids"]
            return {"input_ids": ids, "token_type_ids": torch.zeros_like(ids)}
        if video:
            metadata = [
                {"total_num_frames": len(x), "frames_indices": list(range(len(x)))} | known for x, known in video
            ]
            whole = {"video_metadata": metadata, "do_sample_frames": False, "input_data_format": "channels_last"}
            options |= {"videos": [frames for frames, _ in video], "videos_kwargs": whole}
        if audio:
            window, token = self.processor.feature_extractor.n_samples, self.processor.audio_token
            windows = [
                [samples[start : start + window] for start in range(0, len(samples), window)] for samples in audio
            ]
            first, *rest = text.split(token)
            text = first + "".join(token * len(each) + after for each, after in zip(windows, rest, strict=True))
            options |= {"audio": [clip for each in windows for clip in each], "sampling_rate": 16000}
        return self.processor(text=[text], return_tensors="pt", **options)

    def greedy(self, inputs, tokens, **settings):
        """The tokens, and [tokens, vocab] logprobs."""
        if self.model.config.model_type == "glm4v" and "mm_token_type_ids" in inputs:
            # transformers takes every image token for both modalities, so it fails on a prompt that has both.
            kinds = inputs["mm_token_type_ids"][..., None]
            self.model.model.get_placeholder_mask = lambda *_, **__: (kinds == 1, kinds == 2)
        model = self.model.language_model if self.kind == "blip-2" and "pixel_values" not in inputs else self.model
        output = model.generate(
            **{name: value for name, value in inputs.items() if name != "labels"},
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
