"""Tiny random checkpoints with their processors, stored under the tensor names that the hub's have.

A module here may add to the tables below, by having a table of the same name.
"""

import sys
from functools import partial

from tests.support.checkpoints import any_resolution, audio, bidirectional, native, text, tiled, untemplated
from tpu_mm.models.discovery import modules_in

BUILDERS = {
    **{stem: partial(text.text_model, stem) for stem in text.FIELDS},
    "OPT": text.opt,
    "GPT2": text.gpt2,
    "Idefics3": tiled.idefics3,
    "SmolVLM2": tiled.smolvlm2,
    "Llava": tiled.llava,
    "Qwen2VL": native.qwen2_vl,
    "Qwen25VL": native.qwen2_5_vl,
    "Qwen3VL": native.qwen3_vl,
    "Glm4v": native.glm4v,
    "Pixtral": native.pixtral,
    "Qwen2Audio": audio.qwen2_audio,
    "Ultravox": audio.ultravox,
    "LlavaNext": any_resolution.llava_next,
    "LlavaNextVideo": partial(any_resolution.llava_next, video=True),
    "LlavaOnevision": any_resolution.llava_onevision,
    "InternVL": any_resolution.internvl,
    "PaliGemma": bidirectional.paligemma,
    "Gemma3": bidirectional.gemma3,
    "Molmo2": bidirectional.molmo2,
    "Blip2": untemplated.blip2,
    "Fuyu": untemplated.fuyu,
    "Chameleon": untemplated.chameleon,
}
SIBLINGS = {  # published models that take other branches of a family's code
    "OPT-350m": text.opt_350m,
    "InternVL-6B": any_resolution.internvl_6b,
    "PaliGemma-2": bidirectional.paligemma2,
    "Molmo2-O": bidirectional.molmo2_o,
    "Chameleon-30B": partial(untemplated.chameleon, swin_norm=True),
}
CLASSIFIERS = {
    f"{stem}-classifier": partial(text.text_model, stem, classifier=True, num_labels=3) for stem in text.FIELDS
}
BIDIRECTIONAL = ("PaliGemma", "Gemma3", "Molmo2")
CROSS_ATTENDING = ("Mllama",)
ONE_IMAGE = ("Blip2", "Fuyu")
ONE_CLIP = ("Qwen3Asr",)
WATCHERS = (
    "SmolVLM2",
    "Qwen2VL",
    "Qwen25VL",
    "Qwen3VL",
    "Glm4v",
    "LlavaNextVideo",
    "LlavaOnevision",
    "InternVL",
    "Molmo2",
)
MODALITIES = {
    **dict.fromkeys(BUILDERS, ("image",)),
    **dict.fromkeys(text.FIELDS, ()),
    **dict.fromkeys(WATCHERS, ("image", "video")),
    **dict.fromkeys(["Qwen2Audio", "Ultravox"], ("audio",)),
}
ENGINE_OPTIONS = {}  # for a family whose chats do not fit the small engine

for module in modules_in(sys.modules[__name__]):
    BUILDERS |= getattr(module, "BUILDERS", {})
    SIBLINGS |= getattr(module, "SIBLINGS", {})
    MODALITIES |= getattr(module, "MODALITIES", {})
    ENGINE_OPTIONS |= getattr(module, "ENGINE_OPTIONS", {})
    BIDIRECTIONAL += getattr(module, "BIDIRECTIONAL", ())
