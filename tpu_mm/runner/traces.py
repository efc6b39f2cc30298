"""The PyTorch part of each graph. These run in the lowering process, on placeholders."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tpu_mm.layers.attention import KVCache
from tpu_mm.models.interfaces import Model, MultiModalModel
from tpu_mm.models.registry import ModelDefinition


class _Bound(nn.Module):
    def __init__(self, model: Model, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *args: Any) -> Any:
        return self.function(self.model, *args)


def with_model(
    definition: ModelDefinition, function: Callable[..., Any], weights: dict[str, Tensor], *args: Any
) -> Any:
    bound = _Bound(definition.build(), function)
    parameters, named = dict(bound.named_parameters()), {f"model.{name}": weight for name, weight in weights.items()}
    for name in named.keys() - parameters.keys():  # the layout's own forms of a matrix
        owner, _, form = name.rpartition(".")
        setattr(bound.get_submodule(owner), form, named.pop(name))
    dtype = next(iter(named.values())).dtype
    for name in parameters.keys() - named.keys():  # what those replace: a model may still ask one for its type
        parameters[name].data = parameters[name].data.to(dtype)
    return torch.func.functional_call(bound, named, args)


def encode(model: MultiModalModel, kwargs: dict[str, Tensor]) -> Tensor:
    return model.get_multimodal_embeddings(**kwargs)


def decode(
    model: Model,
    input_ids: Tensor,
    positions: Tensor,
    media: tuple[Tensor, Tensor] | None,
    pages: list[Tensor],
    layout: tuple[Tensor, ...],
) -> tuple[Tensor, list[Tensor]]:
    kv = KVCache(pages, layout)
    if media is None:
        return model(input_ids, positions, kv), kv.pages
    assert isinstance(model, MultiModalModel)
    rows, mask = media
    in_vocabulary = all(encoder.token_id < model.decoder.table_rows for encoder in model.encoders.values())
    merged = model.get_input_embeddings(input_ids, rows, is_multimodal=mask, do_language_embed_multimodal=in_vocabulary)
    return model(input_ids, positions, kv, merged, multimodal_embeddings=rows, is_multimodal=mask), kv.pages


def logits(model: Model, hidden_states: Tensor) -> Tensor:
    return model.compute_logits(hidden_states)
