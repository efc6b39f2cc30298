"""Reads a checkpoint's pooling from its sentence-transformers files, and --pooler-config over it."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from tpu_mm.errors import CheckpointError, OptionError
from tpu_mm.loader.checkpoint import Checkpoint
from tpu_mm.models.pooler import Pooler, PoolingType

MODULES_FILE = "modules.json"
KNOWN_MODULES = ("Transformer", "Pooling", "Normalize")
MODE_PREFIX = "pooling_mode_"
# Older releases of sentence-transformers write a switch for each mode, under these longer names.
MODES_OF_SWITCHES = {"mean_tokens": "mean", "cls_token": "cls"}
TYPE_KEYS = ("pooling_type", "seq_pooling_type")
NORMALIZE_KEYS = ("normalize", "use_activation")


def has_pooling(checkpoint: Checkpoint) -> bool:
    """Whether it is published as an embedding model, whatever its architecture says."""
    return "Pooling" in _modules(checkpoint)


def read_pooler(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> Pooler:
    """With neither files nor overrides, it is the last token, normalised."""
    pooler = Pooler()
    modules = _modules(checkpoint)
    if "Pooling" in modules:
        for name in modules:
            if name not in KNOWN_MODULES:
                raise CheckpointError(
                    f"{MODULES_FILE} of {checkpoint.name} has a {name} module, which is not supported"
                )
        pooler = replace(pooler, normalize="Normalize" in modules)
        if not any(overrides.get(key) for key in TYPE_KEYS):
            pooler = replace(pooler, pooling_type=_published_type(checkpoint, modules["Pooling"]))
    for key, value in overrides.items():
        if value is not None:
            pooler = _overridden(pooler, key, value)
    return pooler


def _modules(checkpoint: Checkpoint) -> dict[str, str]:
    """Each module's folder, by the name of its class. The classes' packages differ between releases."""
    path = checkpoint.folder / MODULES_FILE
    if not path.exists():
        return {}
    with checkpoint.reading(MODULES_FILE):
        return {module["type"].rpartition(".")[2]: str(module["path"]) for module in json.loads(path.read_bytes())}


def _published_type(checkpoint: Checkpoint, folder: str) -> PoolingType:
    name = PurePosixPath(folder, "config.json")
    if name.is_absolute() or ".." in name.parts:
        raise CheckpointError(f"{MODULES_FILE} of {checkpoint.name} names a module outside its folder: {folder}")
    with checkpoint.reading(str(name)):
        modes = _modes(json.loads((checkpoint.folder / name).read_bytes()))
    supported = [pooling_type.value for pooling_type in PoolingType]
    if len(modes) != 1 or modes[0] not in supported:
        raise CheckpointError(
            f"{name} of {checkpoint.name} pools by {' and '.join(modes) or 'no mode'}, which is not supported; "
            f"{', '.join(supported)} are, and --pooler-config chooses one"
        )
    return PoolingType(modes[0])


def _modes(fields: Mapping[str, Any]) -> list[str]:
    if named := fields.get("pooling_mode"):
        return [named] if isinstance(named, str) else [str(mode) for mode in named]
    switches = [key.removeprefix(MODE_PREFIX) for key, is_on in fields.items() if is_on and key.startswith(MODE_PREFIX)]
    return [MODES_OF_SWITCHES.get(switch, switch) for switch in switches]


def _overridden(pooler: Pooler, key: str, value: Any) -> Pooler:
    if key in TYPE_KEYS:
        if str(value).upper() not in PoolingType.__members__:
            supported = ", ".join(PoolingType.__members__)
            raise OptionError(f"{key} in --pooler-config is {value}, which is not supported; {supported} are")
        return replace(pooler, pooling_type=PoolingType[value.upper()])
    if key in NORMALIZE_KEYS:
        if not isinstance(value, bool):
            raise OptionError(f"{key} in --pooler-config must be true or false, not {value!r}")
        return replace(pooler, normalize=value)
    supported = ", ".join(TYPE_KEYS + NORMALIZE_KEYS)
    raise OptionError(f"--pooler-config has {key}, which is not supported; {supported} are")
