"""A tiny text model."""

import transformers as hf

from tests.support.checkpoints.parts import byte_tokenizer, save, text_config


def llama(folder):
    """With a tied head and Llama 3's rope scaling."""
    tokenizer = byte_tokenizer("<|im_start|>", "<|im_end|>")
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m['role'] + ': ' + m['content'] }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    )
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 64}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = hf.LlamaConfig(**text_config(tokenizer, tie_word_embeddings=True, rope_parameters=rope))
    save(folder, hf.LlamaForCausalLM, config, tokenizer)
