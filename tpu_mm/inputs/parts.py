"""One part of a message's content, in any of the forms that OpenAI, vLLM and transformers use."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tpu_mm.errors import RequestError
from tpu_mm.inputs.embeddings import EMBEDS

# A modality's types of part. Each is also a key that may hold the media.
TYPES = {
    "image": ("image_url", "image_pil", "image", "input_image", EMBEDS),
    "video": ("video_url", "video"),
    "audio": ("audio_url", "input_audio", "audio"),
}


class Part(NamedTuple):
    kind: str  # text, or a modality
    value: Any  # the text, a URL, or the media itself


def read_part(part: Any, where: str) -> Part:
    if isinstance(part, str):
        return Part("text", part)
    if not isinstance(part, Mapping):
        raise RequestError(f"each part of {where} must be a dict with a type")
    kind = part.get("type") or next(iter(part), None)
    if kind == "refusal" and isinstance(part.get(kind), str):
        return Part("text", part[kind])
    if kind in ("text", "input_text", "output_text"):
        if not isinstance(part.get("text"), str):
            raise RequestError(f"a text part of {where} has no text")
        return Part("text", part["text"])
    if not (modality := next((modality for modality, types in TYPES.items() if kind in types), None)):
        raise RequestError(
            f"{where} has a part of type {str(kind)[:40]}; text, image_url, image_pil, image_embeds, video_url, "
            "audio_url and input_audio are supported"
        )
    source = next((part[name] for name in (*TYPES[modality], "url") if name in part), None)
    if kind == EMBEDS and source is not None:
        return Part(modality, source if isinstance(source, Mapping) else {EMBEDS: source})
    if isinstance(source, Mapping):
        data = source.get("data")
        if kind == "input_audio" and isinstance(data, str):
            source = data if data.startswith("data:") else f"data:;base64,{data}"
        else:
            source = source.get("url")
    if source is None:
        raise RequestError(
            f"the {modality} part of {where} has no {'data' if kind == 'input_audio' else modality} or url"
        )
    return Part(modality, source)
