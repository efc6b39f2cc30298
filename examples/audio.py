"""Asks about a 16-bit WAV file. With `from vllm import`, this is a vLLM script."""

import argparse
import wave
from pathlib import Path

import numpy as np
from transformers import AutoProcessor

from tpu_mm import LLM, SamplingParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", default=Path(__file__).parents[1] / "tpu_mm" / "sounds" / "speech.wav")
parser.add_argument("--model", default="Qwen/Qwen2-Audio-7B-Instruct")
parser.add_argument("--max-model-len", type=int, default=2048)
arguments = parser.parse_args()

with wave.open(str(arguments.file)) as file:
    if file.getsampwidth() != 2:
        parser.error(f"{arguments.file} is not 16-bit")
    pcm = np.frombuffer(file.readframes(file.getnframes()), np.int16).reshape(-1, file.getnchannels())
    audio = (pcm.mean(axis=1) / 2**15).astype(np.float32), file.getframerate()

content = [{"type": "audio", "audio": str(arguments.file)}, {"type": "text", "text": "What is said here?"}]
prompt = AutoProcessor.from_pretrained(arguments.model).apply_chat_template(
    [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
)

llm = LLM(model=arguments.model, max_model_len=arguments.max_model_len, limit_mm_per_prompt={"audio": 1})
outputs = llm.generate(
    {"prompt": prompt, "multi_modal_data": {"audio": audio}}, SamplingParams(temperature=0, max_tokens=64)
)
print(outputs[0].outputs[0].text.strip())
