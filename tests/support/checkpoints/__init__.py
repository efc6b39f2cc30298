"""Tiny random checkpoints with their processors, stored under the tensor names that the hub's have."""

from tests.support.checkpoints import audio, native, text, tiled

BUILDERS = {
    "Llama": text.llama,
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
}
MODALITIES = {
    "Llama": (),
    **dict.fromkeys(["Idefics3", "Llava", "Pixtral"], ("image",)),
    **dict.fromkeys(["SmolVLM2", "Qwen2VL", "Qwen25VL", "Qwen3VL", "Glm4v"], ("image", "video")),
    **dict.fromkeys(["Qwen2Audio", "Ultravox"], ("audio",)),
}
