"""Ultravox as its makers describe it, from transformers' Whisper and Llama. It shares no code with the engine."""

import copy
import json

import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from tests.support.transformers_side import Transformers

PLACEHOLDER = "<|audio|>"


class UltravoxReference(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.language_model = hf.AutoModelForCausalLM.from_pretrained(config["text_model_id"], dtype=torch.float32)
        if config["audio_model_id"]:
            self.audio_tower = hf.WhisperModel.from_pretrained(config["audio_model_id"], dtype=torch.float32).encoder
        else:
            self.audio_tower = WhisperEncoder(hf.WhisperConfig(**config["audio_config"]))
        stacked = self.audio_tower.config.d_model * config["stack_factor"]
        hidden = config["hidden_size"]
        middle = hidden // 2 if config["projector_act"] == "swiglu" else hidden
        width = self.language_model.config.hidden_size
        parts = {"ln_pre": nn.RMSNorm(stacked, eps=1e-6)}
        if config["projector_ln_mid"]:
            parts["ln_mid"] = nn.RMSNorm(middle, eps=1e-6)
        else:
            parts["ln_post"] = nn.RMSNorm(width, eps=1e-6)
        parts["linear_1"] = nn.Linear(stacked, hidden, bias=False)
        parts["linear_2"] = nn.Linear(middle, width, bias=False)
        self.multi_modal_projector = nn.ModuleDict(parts)

    def hear(self, samples):
        """[tokens, width]. Each window goes through Whisper by itself."""
        config = self.audio_tower.config
        extractor = hf.WhisperFeatureExtractor(config.num_mel_bins)
        padding = {"padding": "longest", "pad_to_multiple_of": 160, "truncation": False}
        mel = extractor(samples, sampling_rate=16000, return_tensors="pt", **padding)["input_features"]
        return torch.cat([self.project(self.whisper(part)) for part in mel.split(2 * config.max_source_positions, -1)])

    def whisper(self, mel):
        """transformers' encoder takes one length, so a shorter window gets a copy with fewer positions."""
        tower = copy.deepcopy(self.audio_tower)
        frames = (mel.shape[-1] + 1) // 2
        tower.config.max_source_positions = frames
        tower.embed_positions = nn.Embedding.from_pretrained(tower.embed_positions.weight[:frames])
        if mel.shape[-1] % 2:  # and one more mel frame, which the second convolution must not see
            tower.conv1.register_forward_hook(lambda _, __, output: output[..., :-1])
        return tower(functional.pad(mel, (0, mel.shape[-1] % 2))).last_hidden_state[0]

    def project(self, frames):
        parts = self.multi_modal_projector
        stack = self.config["stack_factor"]
        stacked = functional.pad(frames, (0, 0, 0, -len(frames) % stack)).reshape(-1, frames.shape[1] * stack)
        hidden = parts["linear_1"](parts["ln_pre"](stacked))
        if self.config["projector_act"] == "swiglu":
            half = hidden.shape[1] // 2
            hidden = hidden[:, :half] * functional.silu(hidden[:, half:])
        else:
            hidden = functional.gelu(hidden)
        if "ln_mid" in parts:
            return parts["linear_2"](parts["ln_mid"](hidden))
        return parts["ln_post"](parts["linear_2"](hidden))


class Ultravox(Transformers):
    def __init__(self, folder):
        self.whole = UltravoxReference(json.loads((folder / "config.json").read_text())).eval().requires_grad_(False)
        assert not self.whole.load_state_dict(load_file(folder / "model.safetensors"), strict=False).unexpected_keys
        self.model = self.whole.language_model
        self.processor = hf.AutoTokenizer.from_pretrained(folder / "text")

    def inputs(self, messages):
        (content,) = [message["content"] for message in messages]
        clips_first = sorted(content, key=lambda part: "text" in part)  # as in vLLM
        text = "\n".join(part.get("text", PLACEHOLDER) for part in clips_first)
        chat = self.processor.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
        )
        return self.from_text(chat, audio=[part["audio"][0] for part in content if "audio" in part])

    def from_text(self, text, audio=()):
        first, *rest = (self.processor.encode(part, add_special_tokens=False) for part in text.split(PLACEHOLDER))
        table = self.model.get_input_embeddings().weight
        token_ids = list(first)
        embeds = [table[first]]
        for samples, after in zip(audio, rest, strict=True):
            audio_embeds = self.whole.hear(samples)
            embeds += [audio_embeds, table[after]]
            token_ids += [len(table)] * len(audio_embeds) + after
        return {"input_ids": torch.tensor([token_ids]), "inputs_embeds": torch.cat(embeds)[None]}
