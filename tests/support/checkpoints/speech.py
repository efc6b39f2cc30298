"""Tiny decoders that transcribe."""

import base64
import json

import transformers as hf

from tests.support.checkpoints.parts import (
    LLAVA_NAMES,
    MERGES,
    TEXT,
    byte_tokenizer,
    edit_tensors,
    publish,
    template,
    text_config,
)

QWEN_AUDIO = "<|audio_start|><|audio_pad|><|audio_end|>"
# As in the published template, the system's text is all that goes with the audio, and the user's is left out.
QWEN_TEMPLATE = (
    "{% macro text_of(m) %}{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}{% endmacro %}"
    "{{ '<|im_start|>system\n' }}{% for m in messages if m.role == 'system' %}{{ text_of(m) }}{% endfor %}"
    "{{ '<|im_end|>\n<|im_start|>user\n' }}"
    "{% for m in messages %}{% for part in m.content if part.type == 'audio' %}" + QWEN_AUDIO + "{% endfor %}"
    "{% endfor %}{{ '<|im_end|>\n' }}"
    "{% for m in messages if m.role == 'assistant' %}{{ '<|im_start|>assistant\n' + text_of(m) + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
TEKKEN_TOKENS = {  # by their published ids
    **dict(enumerate(["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"])),
    7: "[TOOL_RESULTS]",
    8: "[/TOOL_RESULTS]",
    9: "[TOOL_CALLS]",
    11: "<pad>",
    14: "[PREFIX]",
    16: "[SUFFIX]",
    17: "[SYSTEM_PROMPT]",
    18: "[/SYSTEM_PROMPT]",
    19: "[TOOL_CONTENT]",
    24: "[AUDIO]",
    25: "[BEGIN_AUDIO]",
    34: "[TRANSCRIBE]",
}
NUM_TEKKEN_SPECIALS = 40


def qwen3_asr(folder, block_seconds=2):
    """Its template also writes the user's text, so that the chats of every suite fit it."""
    named = {"audio_token": "<|audio_pad|>", "audio_bos_token": "<|audio_start|>", "audio_eos_token": "<|audio_end|>"}
    tokenizer = byte_tokenizer("<|im_start|>", "<|im_end|>", **named)
    tokenizer.add_tokens(["<asr_text>"])
    tokenizer.pad_token = tokenizer.eos_token
    chat = template("<|im_start|>", QWEN_AUDIO, "<|im_end|>").replace("'image'", "'audio'")
    processor = hf.Qwen3ASRProcessor(hf.Qwen3ASRFeatureExtractor(20, chunk_length=2), tokenizer, chat)
    audio = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 50}
    audio |= {"num_mel_bins": 20, "downsample_hidden_size": 6, "n_window_infer": 100 * block_seconds, "output_dim": 96}
    published = {
        "model_type": "qwen3_asr",
        "audio_token_id": processor.audio_token_id,
        "eos_token_id": tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"]),
        "pad_token_id": tokenizer.convert_tokens_to_ids("<|im_end|>"),
        "text_config": text_config(tokenizer, model_type="qwen3", head_dim=24, tie_word_embeddings=True),
        "audio_config": audio | {"model_type": "qwen3_asr_encoder"},
    }
    publish(folder, hf.Qwen3ASRForConditionalGeneration, published, processor)

    def amplify(tensors):
        """Or little of the sound would be left after three GELUs, beside the biases and the positions."""
        for name in tensors:
            if ".conv2d" in name and name.endswith("weight"):
                tensors[name] *= 2

    edit_tensors(folder, amplify)


def voxtral(folder, window_seconds=2):
    """As on the hub, tekken.json is the only tokenizer file, and there is no template."""
    pieces = [bytes([byte]) for byte in range(256)] + [(a + b).encode() for a, b in MERGES] + [b"\n\n"]
    vocab_size = NUM_TEKKEN_SPECIALS + len(pieces)
    tekken = {
        "config": {
            "pattern": r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+",
            "default_vocab_size": vocab_size,
            "default_num_special_tokens": NUM_TEKKEN_SPECIALS,
            "version": "v7",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": TEKKEN_TOKENS.get(rank, f"<SPECIAL_{rank}>"), "is_control": True}
            for rank in range(NUM_TEKKEN_SPECIALS)
        ],
    }
    audio = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    audio |= {"num_mel_bins": 16, "max_source_positions": 50 * window_seconds}
    published = {
        "model_type": "voxtral",
        "audio_token_id": 24,
        # head_dim, rope_theta and rms_norm_eps are left to Voxtral's defaults, which are not Llama's.
        "text_config": TEXT | {"model_type": "llama", "vocab_size": vocab_size},
        "audio_config": audio | {"model_type": "voxtral_encoder"},
    }
    extractor = hf.WhisperFeatureExtractor(16, chunk_length=window_seconds)
    publish(folder, hf.VoxtralForConditionalGeneration, published, extractor, LLAVA_NAMES)
    (folder / "tekken.json").write_text(json.dumps(tekken))


BUILDERS = {"Qwen3Asr": qwen3_asr, "Voxtral": voxtral}
MODALITIES = dict.fromkeys(BUILDERS, ("audio",))
