"""Tiny models whose decoders cross-attend."""

import torch
import transformers as hf
from tokenizers import processors

from tests.support.checkpoints.parts import LLAVA_NAMES, byte_tokenizer, edit_tensors, save, template, text_config
from tests.support.checkpoints.text import LLAMA3_ROPE, STRING_TEMPLATE

BOS = "<|begin_of_text|>"
TEXT = {"num_hidden_layers": 4, "cross_attention_layers": [1, 3], "rope_parameters": LLAMA3_ROPE, "pad_token_id": 0}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_global_layers": 1,
    "attention_heads": 2,
    "intermediate_layers_indices": [0, 1],
    "vision_output_dim": 96,
    "image_size": 72,  # the tests' photos then take one, two, three and four tiles
    "patch_size": 18,
}


def llama3_tokenizer():
    """It starts every text with BOS. The image's token is the last, which puts it past the model's head."""
    tokenizer = byte_tokenizer(BOS, "<|im_start|>", "<|im_end|>", "<|python_tag|>", "<|image|>")
    tokenizer.bos_token = BOS
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, tokenizer.bos_token_id)]
    )
    return hf.TokenizersBackend(tokenizer_object=tokenizer.backend_tokenizer, bos_token=BOS, eos_token="<|endoftext|>")


def open_gates(tensors):
    """A gate near 0 would hide its branch."""
    gates = sorted(name for name, tensor in tensors.items() if tensor.numel() == 1)
    for number, name in enumerate(gates):
        tensors[name] = torch.tensor([(0.5 + 0.05 * number) * (-1) ** number])


def mllama(folder):
    tokenizer = llama3_tokenizer()
    images = hf.MllamaImageProcessor(size={"height": 72, "width": 72})
    chat = "{{ bos_token }}" + template("<|im_start|>", "<|image|>", "<|im_end|>")
    processor = hf.MllamaProcessor(images, tokenizer, chat_template=chat)
    config = hf.MllamaConfig(
        text_config=text_config(tokenizer, **TEXT, vocab_size=processor.image_token_id),
        vision_config=VISION,
        image_token_index=processor.image_token_id,
    )
    save(folder, hf.MllamaForConditionalGeneration, config, processor, LLAVA_NAMES)
    edit_tensors(folder, open_gates)


def mllama_text(folder):
    tokenizer = llama3_tokenizer()
    tokenizer.chat_template = "{{ bos_token }}" + STRING_TEMPLATE
    config = hf.MllamaTextConfig(**text_config(tokenizer, **TEXT, vocab_size=len(tokenizer) - 1))
    save(folder, hf.MllamaForCausalLM, config, tokenizer)
    edit_tensors(folder, open_gates)


BUILDERS = {"Mllama": mllama, "MllamaText": mllama_text}
MODALITIES = {"Mllama": ("image",), "MllamaText": ()}
