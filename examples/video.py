"""Asks about a video. With `from vllm import`, this is a vLLM script."""

import argparse
from pathlib import Path

from tpu_mm import LLM, SamplingParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", type=Path, default=Path(__file__).with_name("clip.mp4"))
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
parser.add_argument("--max-model-len", type=int, default=2048)
arguments = parser.parse_args()

file = arguments.file.resolve()
llm = LLM(
    model=arguments.model,
    max_model_len=arguments.max_model_len,
    limit_mm_per_prompt={"video": 1},
    allowed_local_media_path=str(file.parent),
)
content = [{"type": "video_url", "video_url": {"url": file.as_uri()}}, {"type": "text", "text": "Describe this video."}]
outputs = llm.chat([{"role": "user", "content": content}], SamplingParams(temperature=0, max_tokens=64))
print(outputs[0].outputs[0].text.strip())
