"""Tiny models that hear."""

import json

import transformers as hf
from safetensors.torch import save_file

from tests.support.checkpoints.parts import (
    LLAVA_NAMES,
    byte_tokenizer,
    publish,
    random_weights,
    text_config,
)
from tests.support.checkpoints.text import llama
from tests.support.ultravox import UltravoxReference

# A window of 2 seconds.
WHISPER = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 50}
WHISPER |= {"num_mel_bins": 16, "max_source_positions": 100}


def qwen2_audio(folder):
    tokenizer = byte_tokenizer("<|im_start|>", "<|im_end|>", "<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>")
    chat = (  # the hub's tells the parts by their keys
        "{% for m in messages %}<|im_start|>{% for part in m['content'] %}"
        "{% if 'audio' in part or 'audio_url' in part %}<|audio_bos|><|AUDIO|><|audio_eos|>"
        "{% elif 'text' in part %}{{ part['text'] }}{% endif %}{% endfor %}<|im_end|>{% endfor %}"
    )
    processor = hf.Qwen2AudioProcessor(hf.WhisperFeatureExtractor(16, chunk_length=2), tokenizer, chat)
    published = {
        "model_type": "qwen2_audio",
        "audio_token_index": processor.audio_token_id,
        "text_config": text_config(tokenizer, model_type="qwen2"),
        "audio_config": WHISPER | {"model_type": "qwen2_audio_encoder"},
    }
    publish(folder, hf.Qwen2AudioForConditionalGeneration, published, processor, LLAVA_NAMES)


def ultravox(folder, **changes):
    """Like v0.5: the decoder is another checkpoint. As in the first releases, the tokenizer has no placeholder."""
    text = folder / "text"
    text.mkdir(parents=True)
    llama(text)
    tokenizer = hf.AutoTokenizer.from_pretrained(text)
    tokenizer.add_tokens(["<|a|>", "<|b|>", "<|c|>"])  # so that the placeholder will lie outside the vocabulary
    tokenizer.save_pretrained(folder)
    published = {
        "architectures": ["UltravoxModel"],
        "model_type": "ultravox",
        "auto_map": {"AutoConfig": "ultravox_config.UltravoxConfig", "AutoModel": "ultravox_model.UltravoxModel"},
        "text_model_id": str(text),
        "audio_model_id": None,
        "audio_config": WHISPER | {"model_type": "whisper"},
        "hidden_size": 80,
        "stack_factor": 8,
        "projector_act": "swiglu",
        "projector_ln_mid": True,
    }
    (folder / "config.json").write_text(json.dumps(published | changes))
    others = ("language_model.", "audio_tower.") if changes.get("audio_model_id") else ("language_model.",)
    weights = random_weights(UltravoxReference, published | changes, {})
    own = {name: value for name, value in weights.items() if not name.startswith(others)}
    save_file(own, folder / "model.safetensors", {"format": "pt"})
