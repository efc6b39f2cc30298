"""Tiny embedding models, and sentence-transformers' files."""

import json
from functools import partial

import transformers as hf

from tests.support.checkpoints import text
from tests.support.checkpoints.parts import edit_config, edit_tensors, renamed

# The keys of 1_Pooling/config.json, as Qwen3-Embedding has them.
SWITCHES = ("cls_token", "mean_tokens", "max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")


def write_pooling(folder, *switches, after=("Normalize",)):
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | {name: f"2_{name}" for name in after}
    modules = [{"path": path, "type": f"sentence_transformers.models.{name}"} for name, path in paths.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    fields = {f"pooling_mode_{switch}": switch in switches for switch in SWITCHES}
    (folder / "1_Pooling/config.json").write_text(json.dumps(fields | {"include_prompt": True}))


def without_head(stem, folder):
    """The weights as `AutoModel` saves them."""

    def strip(tensors):
        stripped = renamed({name: tensors.pop(name) for name in list(tensors)}, {r"^(model|transformer)\.": ""})
        tensors.update({name: tensor for name, tensor in stripped.items() if not name.startswith("lm_head.")})

    text.text_model(stem, folder)
    edit_tensors(folder, strip)


def qwen3_embedding(folder):
    """As on the hub: its config names the model with a head, and its tokenizer ends a text with a special token."""
    without_head("Qwen3", folder)
    write_pooling(folder, "lasttoken")
    hf.AutoTokenizer.from_pretrained(folder, add_eos_token=True).save_pretrained(folder)


def base_model(stem, folder):
    without_head(stem, folder)
    edit_config(folder, architectures=[f"{stem}Model"])


EMBEDDERS = {"Qwen3-Embedding": qwen3_embedding} | {f"{stem}Model": partial(base_model, stem) for stem in text.FIELDS}
