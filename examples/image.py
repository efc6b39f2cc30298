"""Asks about a picture. With `from vllm import`, this is a vLLM script."""

import argparse
from pathlib import Path

from PIL import Image
from transformers import AutoProcessor

from tpu_mm import LLM, SamplingParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", default=Path(__file__).parents[1] / "tpu_mm" / "photos" / "cat.jpg")
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
parser.add_argument("--max-model-len", type=int, default=2048)
arguments = parser.parse_args()

content = [{"type": "image"}, {"type": "text", "text": "What is in this picture?"}]
prompt = AutoProcessor.from_pretrained(arguments.model).apply_chat_template(
    [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
)

llm = LLM(model=arguments.model, max_model_len=arguments.max_model_len, limit_mm_per_prompt={"image": 1})
outputs = llm.generate(
    {"prompt": prompt, "multi_modal_data": {"image": Image.open(arguments.file)}},
    SamplingParams(temperature=0, max_tokens=64),
)
print(outputs[0].outputs[0].text.strip())
