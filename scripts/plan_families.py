"""Prints the docs' two tables of `tpu-mm precompile --plan-only`'s figures for each family, in Markdown.

It calls the command's own functions, in one process and on only the graphs that the tables show.
"""

import argparse
import re
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from precompile.compile import Report, plan_graphs
from precompile.described import described
from precompile.tracing import LoweringProcess
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.loader.origins import origin_of
from tpu_mm.runner.graphs import decode_name, encode_name, sample_name
from tpu_mm.runner.memory_plan import gib, plan_memory

ROOT = Path(__file__).parents[1]
CONFIGS = ROOT / "configs" / "models"
INT8_AND_FP8 = {"quantization": "int8", "kv_cache_dtype": "fp8"}

Row = dict[str, object]  # by the columns' headings


class Case(NamedTuple):
    model: str  # its published name
    config_folder: str | None  # our copy of the model's config files, if we keep one
    target: str
    quantized: bool = False

    def folder(self) -> Path:
        return CONFIGS / self.config_folder if self.config_folder else origin_of(self.model, None, None).folder

    def columns(self) -> Row:
        target = f"{self.target}, int8, fp8" if self.quantized else self.target
        return {"Model": self.model.partition("/")[2], "Target": target}


SMALLEST_MODELS = [  # of each family
    Case("HuggingFaceTB/SmolVLM-256M-Instruct", None, "v5e-1"),
    Case("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", None, "v5e-1"),
    Case("llava-hf/llava-1.5-7b-hf", "llava-1.5-7b", "v5e-4"),
    Case("llava-hf/llava-v1.6-mistral-7b-hf", "llava-next-7b", "v5e-4"),
    Case("llava-hf/LLaVA-NeXT-Video-7B-hf", "llava-next-video-7b", "v5e-4"),
    Case("llava-hf/llava-onevision-qwen2-0.5b-ov-hf", "llava-onevision-0.5b", "v5e-1"),
    Case("mistral-community/pixtral-12b", "pixtral-12b", "v5e-4"),
    Case("mistralai/Ministral-3-3B-Base-2512", "ministral-3-3b", "v5e-1"),
    Case("Qwen/Qwen2-VL-2B-Instruct", "qwen2-vl-2b", "v5e-1"),
    Case("Qwen/Qwen2.5-VL-3B-Instruct", "qwen2.5-vl-3b", "v5e-1"),
    Case("Qwen/Qwen3-VL-2B-Instruct", "qwen3-vl-2b", "v5e-1"),
    Case("Qwen/Qwen3-VL-30B-A3B-Instruct", "qwen3-vl-30b-a3b", "v5e-8"),
    Case("Qwen/Qwen3.5-0.8B", "qwen3.5-0.8b", "v5e-1"),
    Case("Qwen/Qwen3.5-35B-A3B", "qwen3.5-35b-a3b", "v5e-8"),
    Case("openbmb/MiniCPM-V-4.6", "minicpm-v-4.6", "v5e-1"),
    Case("openbmb/MiniCPM-V-4.7-1B", "minicpm-v-4.7-1b", "v5e-1"),
    Case("meta-llama/Llama-3.2-11B-Vision-Instruct", "llama-3.2-11b-vision", "v5e-4"),
    Case("zai-org/GLM-4.1V-9B-Thinking", "glm-4.1v-9b", "v5e-4"),
    Case("zai-org/GLM-OCR", "glm-ocr", "v5e-1"),
    Case("PaddlePaddle/PaddleOCR-VL", "paddleocr-vl", "v5e-1"),
    Case("deepseek-community/DeepSeek-OCR-2", "deepseek-ocr-2", "v5e-1"),
    Case("OpenGVLab/InternVL3-1B-hf", "internvl3-1b", "v5e-1"),
    Case("google/paligemma-3b-mix-224", "paligemma-3b", "v5e-1"),
    Case("google/gemma-3-4b-it", "gemma-3-4b", "v5e-1"),
    Case("google/gemma-4-E2B-it", "gemma-4-e2b", "v5e-1"),
    Case("google/gemma-4-26B-A4B-it", "gemma-4-26b-a4b", "v5e-4"),
    Case("allenai/Molmo2-4B", "molmo2-4b", "v5e-4"),
    Case("Salesforce/blip2-opt-2.7b", "blip2-opt-2.7b", "v5e-1"),
    Case("adept/fuyu-8b", "fuyu-8b", "v5e-4"),
    Case("facebook/chameleon-7b", "chameleon-7b", "v5e-4"),
    Case("Qwen/Qwen2-Audio-7B-Instruct", "qwen2-audio-7b", "v5e-4"),
    Case("fixie-ai/ultravox-v0_5-llama-3_2-1b", "ultravox-1b", "v5e-1"),
    Case("openai/whisper-large-v3-turbo", "whisper-large-v3-turbo", "v5e-1"),
    Case("Qwen/Qwen3-ASR-0.6B-hf", "qwen3-asr-0.6b", "v5e-1"),
    Case("mistralai/Voxtral-Mini-3B-2507", "voxtral-mini-3b", "v5e-1"),
    Case("HuggingFaceTB/SmolLM2-135M-Instruct", None, "v5e-1"),
    Case("mistralai/Mistral-7B-Instruct-v0.3", "mistral-7b", "v5e-4"),
    Case("Qwen/Qwen2.5-0.5B-Instruct", "qwen2.5-0.5b", "v5e-1"),
    Case("Qwen/Qwen3-0.6B", "qwen3-0.6b", "v5e-1"),
    Case("Qwen/Qwen3-30B-A3B", "qwen3-30b-a3b", "v5e-8"),
    Case("google/gemma-3-270m", "gemma-3-270m", "v5e-1"),
    Case("facebook/opt-125m", "opt-125m", "v5e-1"),
    Case("adept/persimmon-8b-chat", "persimmon-8b", "v5e-4"),
    Case("openai-community/gpt2", None, "v5e-1"),
    Case("Skywork/Skywork-Reward-V2-Qwen3-0.6B", "skywork-reward-0.6b", "v5e-1"),
    Case("intfloat/e5-mistral-7b-instruct", "e5-mistral-7b", "v5e-4"),
]
OTHER_CASES = [
    Case("llava-hf/llava-1.5-7b-hf", "llava-1.5-7b", "v6e-1"),
    Case("llava-hf/llava-1.5-7b-hf", "llava-1.5-7b", "v5e-1", quantized=True),
    Case("Qwen/Qwen2.5-VL-7B-Instruct", "qwen2.5-vl-7b", "v5e-4"),
    Case("Qwen/Qwen2.5-VL-7B-Instruct", "qwen2.5-vl-7b", "v6e-1"),
    Case("Qwen/Qwen2.5-VL-7B-Instruct", "qwen2.5-vl-7b", "v5e-1", quantized=True),
    Case("Qwen/Qwen2-Audio-7B-Instruct", "qwen2-audio-7b", "v6e-1"),
    Case("Qwen/Qwen2-Audio-7B-Instruct", "qwen2-audio-7b", "v5e-1", quantized=True),
    Case("meta-llama/Llama-3.3-70B-Instruct", "llama-3.3-70b", "v5e-16"),
    Case("ibm-granite/granite-docling-258M", None, "v5e-1"),
    Case("google/gemma-3-27b-it", "gemma-3-27b", "v5e-4"),
    Case("google/gemma-4-31B-it", "gemma-4-31b", "v5e-8"),
    Case("google/gemma-4-31B-it", "gemma-4-31b", "v5e-4", quantized=True),
    Case("Qwen/Qwen3.5-397B-A17B", "qwen3.5-397b-a17b", "v6e-32"),
]


def memory_columns(engine_config: EngineConfig) -> Row:
    shapes = engine_config.shapes
    plan = plan_memory(engine_config.model, engine_config.layout, shapes)
    largest_buckets = [
        f"{modality} {shapes.encoder_buckets[processor.graphs][-1]:,}"
        for modality, processor in engine_config.mm_processor.processors.items()
    ]
    return {
        "Graphs": len(engine_config.graphs()),
        "Largest bucket": ", ".join(largest_buckets),
        "Context": f"{shapes.max_model_len:,}",
        "KV tokens": f"{shapes.num_kv_tokens:,}",
        "Weights": gib(plan.weights),
        "Temporaries": gib(plan.temporaries),
        "Code": gib(plan.code),
        "Total": gib(plan.total),
    }


def roofline_columns(engine_config: EngineConfig, lowering: LoweringProcess) -> Row:
    shapes = engine_config.shapes
    encoders = [processor.graphs for processor in engine_config.mm_processor.processors.values()]
    decode = decode_name(16)
    prefill = decode_name(min(2048, shapes.token_buckets[-1]))
    encode = encode_name(encoders[0], shapes.encoder_buckets[encoders[0]][-1]) if encoders else ""
    sample = sample_name(shapes.max_num_seqs)
    graphs = [graph for graph in engine_config.graphs() if graph.name in (decode, prefill, encode, sample)]
    reports = {report.graph: report for report in plan_graphs(graphs, engine_config.target, lowering)}
    return {
        "`decode-16`": milliseconds(reports[decode]),
        "Its weights": gib(reports[decode].weight_bytes or 0),
        "Its KV": gib(reports[decode].kv_bytes or 0),
        "`decode-2048`": milliseconds(reports[prefill]),
        "Largest encode": milliseconds(reports.get(encode)),
        "Its attention": attention_share(reports.get(encode)),
        "`sample-128`": milliseconds(reports.get(sample)),
        "Its loops": gib(reports[sample].loop_bytes or 0) if sample in reports else "",
    }


def milliseconds(report: Report | None) -> str:
    return f"{report.roofline_seconds * 1e3:,.2f}" if report and report.roofline_seconds else ""


def attention_share(report: Report | None) -> str:
    return f"{report.attention_flops / report.flops:.0%}" if report and report.attention_flops and report.flops else ""


def markdown(rows: list[Row]) -> str:
    lines = ["| " + " | ".join(rows[0]) + " |", "|---" * len(rows[0]) + "|"]
    for row in rows:
        lines.append("| " + " | ".join(map(str, row.values())) + " |")
    return "\n".join(lines) + "\n"


def replace_table(page: Path, table: str) -> None:
    """In place of the table that has the same headings."""
    headings = table.partition("\n")[0]
    text, count = re.subn(re.escape(headings) + r"\n(\|.*\n)+", lambda _: table, page.read_text())
    if count != 1:
        raise SystemExit(f"{page} must have one table that starts with {headings}")
    page.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--model", default="", metavar="NAME", help="only the models whose names have this")
    choice.add_argument("--write", action="store_true", help="also put the tables into the docs")
    arguments = parser.parse_args()
    cases = [case for case in SMALLEST_MODELS + OTHER_CASES if arguments.model in case.model]
    if not cases:
        parser.error(f"no model's name has {arguments.model!r}")

    memory_rows = []
    roofline_rows = []
    with closing(LoweringProcess()) as lowering:
        for case in cases:
            options = INT8_AND_FP8 if case.quantized else {}
            engine_config = EngineConfig(load_config({"model": case.folder(), **options}), described(case.target))
            engine_config.announce()
            memory_rows.append(case.columns() | memory_columns(engine_config))
            roofline_rows.append(case.columns() | roofline_columns(engine_config, lowering))
    for page, rows in {"docs/models.md": memory_rows, "docs/benchmarks.md": roofline_rows}.items():
        table = markdown(rows)
        print(f"{page}:\n\n{table}")
        if arguments.write:
            replace_table(ROOT / page, table)


if __name__ == "__main__":
    main()
