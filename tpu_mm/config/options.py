"""The one list of engine options."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from tpu_mm.config import values
from tpu_mm.config.values import Reader, boolean, integer, local_path, location, number, one_of, text

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@dataclass(frozen=True)
class Option:
    read: Reader
    help: str
    vllm_variable: str | None
    guard: bool  # it keeps others out, so a key or a variable with no value is an error, not the default
    secret: bool  # no message shows its value


def option(
    default: Any, read: Reader, help: str, vllm: str | None = None, *, guard: bool = False, secret: bool = False
) -> Any:
    described = Option(read=read, help=help, vllm_variable=vllm, guard=guard, secret=secret)
    return field(default=default, metadata={"option": described})


@dataclass(frozen=True)
class Config:
    """What the user asked for. None leaves a value to the model and the target."""

    model: str = option(DEFAULT_MODEL, location, "a Hugging Face name, a folder, or a gs:// folder")
    revision: str | None = option(None, text, "the branch, tag or commit of a Hugging Face model")
    download_dir: str | None = option(None, local_path, "where downloads are kept, in place of Hugging Face's cache")
    dtype: str = option("auto", values.dtype, "float32 or bfloat16; auto is bfloat16 on a TPU, else float32")
    quantization: str | None = option(None, values.quantization, "int8 quantises the matrices per channel as they load")
    kv_cache_dtype: str = option("auto", values.cache_dtype, "fp8 keeps a byte for each value; auto follows --dtype")
    seed: int = option(0, integer(0), "seeds the requests that have no seed of their own")
    chat_template: str | None = option(None, text, "a Jinja template, or its file, in place of the model's")
    task: str = option("auto", one_of("auto", "generate", "classify"), "generate or classify; it must fit the model")
    runner: str = option("auto", one_of("auto", "generate", "pooling"), "the same, as generate or pooling")
    convert: str = option("auto", one_of("auto", "none", "classify"), "the same, as none or classify")

    max_model_len: int | None = option(None, integer(2), "the most tokens in a request, prompt and answer together")
    max_num_batched_tokens: int | None = option(None, integer(1), "the most tokens in a step: the largest bucket")
    max_num_seqs: int | None = option(None, integer(1), "the most requests that run at once")
    block_size: int | None = option(None, integer(1), "tokens in a KV page; a power of two")
    num_gpu_blocks_override: int | None = option(None, integer(1), "the number of KV pages")
    gpu_memory_utilization: float = option(
        0.9, number("above 0 and at most 1", lambda x: 0 < x <= 1), "the share of the target's memory to plan for"
    )
    enable_prefix_caching: bool | None = option(None, boolean, "reuse the KV pages of a shared prefix; on by default")
    enable_chunked_prefill: bool | None = option(None, boolean, "run a prompt over several steps; on by default")
    use_v1: bool = option(True, boolean, "false turns off chunked prefill and prefix caching", "VLLM_USE_V1")

    limit_mm_per_prompt: Mapping[str, int] | None = option(
        None, values.modality_counts, 'the most items of each modality in a prompt, such as {"image": 4}'
    )
    mm_processor_kwargs: Mapping[str, Any] | None = option(
        None, values.processor_options, "options for the model's processor, as JSON"
    )
    mm_processor_cache_gb: float = option(
        1.0, number("from 0 to 4096", lambda x: 0 <= x <= 4096), "GiB of host memory that keeps processed media"
    )
    enable_mm_embeds: bool = option(True, boolean, "take ready embeddings in place of an image")
    disable_chunked_mm_input: bool = option(False, boolean, "never end a chunk inside an item")
    encoder_cache_size: int | None = option(None, integer(1), "rows in the embedding pool, one for each media token")
    max_num_encoder_input_tokens: int | None = option(
        None, integer(1), "the encoder's budget for a step, in pool rows; one tile, image, frame or window always fits"
    )
    allowed_local_media_path: str | None = option(
        None,
        location,
        "the folder that a chat's file:// URLs may read; for batch rows, one more folder or gs:// prefix",
    )
    allowed_media_domains: tuple[str, ...] | None = option(
        None,
        values.names,
        "the only hosts that a chat's URLs may name, private ones too; by default, any public host",
        guard=True,
    )
    max_image_pixels: int | None = option(
        None, integer(1), "the most pixels in an image file or a frame; 2^28 if unset"
    )
    max_media_seconds: int | None = option(
        None, integer(1), "the longest file of audio or video; if unset, 4 hours in the server"
    )
    max_video_pixels: int | None = option(
        None, integer(1), "the most pixels in the frames taken from a file; if unset, 2^31 in the server"
    )

    host: str = option("127.0.0.1", text, "the address that the server listens on; 0.0.0.0 is every one")
    port: int = option(8000, values.port, "the server's port")
    api_key: tuple[str, ...] | None = option(
        None,
        values.keys,
        "bearer tokens; every route but /health needs one, and each has its own caches",
        "VLLM_API_KEY",
        guard=True,
        secret=True,
    )
    served_model_name: tuple[str, ...] = option((), values.names, "the model's names in the API, in place of --model")
    max_queued_requests: int = option(256, integer(0), "open requests beyond --max-num-seqs; the next gets a 429")
    max_body_bytes: int = option(384 * 2**20, integer(1), "the largest body of a request")
    step_timeout: int = option(300, integer(1), "seconds after which a step counts as hung, and the server exits")
    shutdown_timeout: int = option(60, integer(0), "seconds that open requests have to finish after SIGTERM")

    bundle_dir: str | None = option(
        None,
        location,
        "the folder or gs:// folder of compiled graphs; by default ~/.cache/tpu-mm/bundle",
        "VLLM_XLA_CACHE_PATH",
    )
    require_bundle: bool = option(False, boolean, "fail when a graph is not in the bundle, and compile nothing")
    bucket_padding_gap: int = option(
        0, integer(0), "0: token buckets double. N: they double up to N, then step by N", "VLLM_TPU_BUCKET_PADDING_GAP"
    )
    check_recompilation: bool = option(
        False, boolean, "make a compile after warm-up an error, not a warning", "VLLM_XLA_CHECK_RECOMPILATION"
    )

    tensor_parallel_size: int | None = option(
        None, integer(1), "the devices that the model is split over; by default all of a TPU slice, or one CPU device"
    )
    num_hosts: int | None = option(None, integer(1), "the hosts that run this command together; a TPU slice knows")
    host_id: int | None = option(None, integer(0), "this host's number among them; host 0 takes the requests")
    coordinator: str | None = option(None, values.address, "HOST:PORT, where host 0 listens for the others")
    host_secret: str | None = option(
        None, text, "what every host must hold, off loopback and off a TPU slice", guard=True, secret=True
    )
    host_timeout: int = option(30, integer(2), "seconds of silence after which a host counts as lost")
    join_timeout: int = option(600, integer(1), "seconds that the hosts wait for each other to start")

    trust_remote_code: bool = option(False, boolean, "no effect: a checkpoint's code is never run")
    enforce_eager: bool = option(False, boolean, "no effect: graphs are always compiled")
    disable_log_stats: bool = option(False, boolean, "no effect: no statistics are logged")
    disable_log_requests: bool = option(False, boolean, "no effect: no prompt is logged")

    @property
    def prefix_caching(self) -> bool:
        return self.use_v1 and self.enable_prefix_caching is not False

    @property
    def chunked_prefill(self) -> bool:
        return self.use_v1 and self.enable_chunked_prefill is not False

    @property
    def bundle_location(self) -> str:
        return self.bundle_dir or str(cache_folder() / "bundle")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tpu-mm")


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(Config)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return "TPU_MM_" + name.upper()
