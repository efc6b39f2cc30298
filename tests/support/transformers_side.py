"""The reference, written apart from the one that `tpu-mm check` uses."""

import math
import re
from typing import NamedTuple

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


class Reading(NamedTuple):
    hidden_states: np.ndarray  # [tokens, width]
    logprobs: np.ndarray  # [tokens, vocab]


class Transformers:
    kind = None

    def __init__(self, name):
        config = hf.AutoConfig.from_pretrained(name, **NO_CODE)
        self.multimodal = bool(config.sub_configs)
        self.kind = config.model_type
        loader = hf.AutoModelForMultimodalLM if self.multimodal else hf.AutoModelForCausalLM
        if self.kind == "mllama_text_model":  # which no auto class takes
            loader = hf.MllamaForCausalLM
        capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)  # only eager attention applies it
        options = NO_CODE | ({"attn_implementation": "eager"} if capped else {})
        self.model, report = loader.from_pretrained(name, dtype=torch.float32, output_loading_info=True, **options)
        assert not report["missing_keys"] and not report["unexpected_keys"]
        self.processor = (hf.AutoProcessor if self.multimodal else hf.AutoTokenizer).from_pretrained(name, **NO_CODE)

    def inputs(self, messages, **options):
        parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
        images = [part["image"] for part in parts if "image" in part]
        videos = [part["video"] for part in parts if "video" in part]
        clips = [part["audio"][0] for part in parts if "audio" in part]
        if self.kind in FORMS:
            form, placeholder = FORMS[self.kind]
            texts = [part.get("text", placeholder) for part in parts]
            joined = "\0".join(text for text in texts if text)
            text = re.sub("\0?<image>\0?", "<image>", joined).replace("\0", "\n")  # a line break between two texts
            return self.from_text(form.format(text), images, **options)
        if self.kind == "voxtral":  # as mistral-common lays out one message from the user
            content = "\n\n".join(part.get("text", "[BEGIN_AUDIO][AUDIO]") for part in parts)
            content = re.sub(r"(\n\n)?(\[BEGIN_AUDIO]\[AUDIO])(\n\n)?", r"\2", content)
            return self._voxtral_inputs(f"[INST]{content}[/INST]", clips)
        if videos or clips:
            text = self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            return self.from_text(text, image=images, video=videos, audio=clips, **options)
        more = {"processor_kwargs": options} if self.multimodal else {}
        return self.processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt", **more
        )

    def from_text(self, text, image=(), video=(), audio=(), **options):
        """A video is (frames, metadata), and all its frames are used. A clip gets a placeholder for each window."""
        if self.kind == "voxtral":
            return self._voxtral_inputs(text, audio)
        if image:
            options["images"] = [list(image)] if self.kind in ("paligemma", "llava_onevision") else list(image)
        elif self.kind == "paligemma":  # its processor wants an image
            ids = self.processor.tokenizer(f"<bos>{text}\n", return_tensors="pt", add_special_tokens=False)["input_ids"]
            return {"input_ids": ids, "token_type_ids": torch.zeros_like(ids)}
        if video:
            options["videos"] = [frames for frames, _ in video]
            options["videos_kwargs"] = {
                "video_metadata": [
                    {"total_num_frames": len(frames), "frames_indices": list(range(len(frames)))} | metadata
                    for frames, metadata in video
                ],
                "do_sample_frames": False,
                "input_data_format": "channels_last",
            }
        if audio and self.kind == "qwen3_asr":  # it takes a clip of any length
            options |= {"audio": list(audio), "sampling_rate": 16000}
        elif audio:
            window = 30 * 16000 if self.kind == "gemma4" else self.processor.feature_extractor.n_samples
            token = self.processor.audio_token
            text, *texts_after = text.split(token)
            options |= {"audio": [], "sampling_rate": 16000}
            for samples, text_after in zip(audio, texts_after, strict=True):
                windows = [samples[start : start + window] for start in range(0, len(samples), window)]
                options["audio"] += windows
                text += token * len(windows) + text_after
        return self.processor(text=[text], return_tensors="pt", **options)

    def _voxtral_inputs(self, text, clips):
        """Its processor takes audio only through mistral-common, which adds BOS and counts 12.5 tokens a second."""
        extractor = self.processor.feature_extractor
        options = self.processor.audio_kwargs | {
            "pad_to_multiple_of": extractor.n_samples,
            "max_source_positions": extractor.nb_max_frames,
        }
        text, *texts_after = text.split("[AUDIO]")
        for samples, text_after in zip(clips, texts_after, strict=True):
            seconds = math.ceil(len(samples) / extractor.n_samples) * extractor.chunk_length
            text += "[AUDIO]" * int(seconds * 12.5) + text_after
        inputs = {"input_ids": torch.tensor([self.processor.tokenizer.encode("<s>" + text)])}
        if clips:
            inputs["input_features"] = self.processor._retrieve_input_features(clips, **options)
        return inputs

    def _model_for(self, inputs):
        if self.model.config.model_type in ("glm4v", "glm_ocr") and "mm_token_type_ids" in inputs:
            # transformers takes every image token for both modalities, so it fails on a prompt that has both.
            kinds = inputs["mm_token_type_ids"][..., None]
            self.model.model.get_placeholder_mask = lambda *_, **__: (kinds == 1, kinds == 2)
        return self.model.language_model if self.kind == "blip-2" and "pixel_values" not in inputs else self.model

    @torch.inference_mode()
    def read(self, inputs):
        """For each token of a prompt: the hidden state that the head takes, and the logprobs that follow."""
        model = self._model_for(inputs)
        left_out = ("labels", "input_ids") if "inputs_embeds" in inputs else ("labels",)
        taken = []
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: taken.append(args[0])):
            output = model(**{name: value for name, value in inputs.items() if name not in left_out})
        return Reading(taken[0][0].numpy(), output.logits[0].log_softmax(-1).numpy())

    def greedy(self, inputs, tokens, **settings):
        """The tokens, and [tokens, vocab] logprobs."""
        output = self._model_for(inputs).generate(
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
            our_logprobs = [entry.logprob for entry in ours.values()]
            np.testing.assert_allclose(our_logprobs, theirs[list(ours)], atol=TOLERANCE, rtol=0)
