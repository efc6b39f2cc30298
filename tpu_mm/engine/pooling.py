"""A request for an embedding or a classification, before and after the core, which runs it as one for a token."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tpu_mm.engine.input_config import InputConfig
from tpu_mm.errors import RequestError
from tpu_mm.request import Prompt
from tpu_mm.sampling_params import PoolingParams

MIN_NORM = 1e-12  # as in torch.nn.functional.normalize


class Pooling(NamedTuple):
    """What becomes of the model's output for one request."""

    activation: str | None  # "normalize", "sigmoid" or "softmax"
    dimensions: int | None = None
    dtype: type = np.float64

    def apply(self, pooled: np.ndarray) -> np.ndarray:
        values = pooled[: self.dimensions].astype(np.float64)
        if self.activation == "normalize":
            values /= max(float(np.linalg.norm(values)), MIN_NORM)
        elif self.activation == "sigmoid":
            values = np.exp(values - np.logaddexp(0, values))
        elif self.activation == "softmax":
            values = np.exp(values - np.logaddexp.reduce(values))
        return values.astype(self.dtype)


def check_task(input_config: InputConfig, task: str | None) -> None:
    """Refuses a task that the model lacks, and says what would run it. None is either kind of pooling."""
    supported = input_config.supported_tasks
    if task in supported or (task is None and "generate" not in supported):
        return
    name = input_config.config.model
    if task == "generate" and "classify" in supported:
        raise RequestError(f"{name} is a classifier, and writes no text; use LLM.classify")
    if task == "generate":
        raise RequestError(f"{name} runs as an embedding model, and writes no text; use LLM.embed")
    if task == "classify":
        raise RequestError(f"{name} is not a classifier: its architecture is no ForSequenceClassification")
    if "classify" not in supported:
        raise RequestError(
            f'{name} runs as a model that writes text; start it with --runner pooling (runner="pooling")'
        )
    if task == "score":
        raise RequestError(f"{name} has {input_config.model.num_labels} labels, and only a model with one gives scores")
    raise RequestError(f"{name} is a classifier, and gives no embeddings")


def check_pooling_params(input_config: InputConfig, params: PoolingParams) -> Pooling:
    check_task(input_config, params.task)
    model = input_config.model
    if model.pooler:
        _check_dimensions(input_config, params.dimensions)
        choices = (params.normalize, params.use_activation, model.pooler.normalize)
        normalize = next(choice for choice in choices if choice is not None)
        return Pooling("normalize" if normalize else None, dimensions=params.dimensions, dtype=np.float32)

    for name in ("dimensions", "normalize"):
        if getattr(params, name) is not None:
            raise RequestError(f"{name} is for embeddings, and this model is a classifier", param=name)
    problem_type = input_config.checkpoint.config.problem_type
    if params.use_activation is False or problem_type == "regression":
        return Pooling(activation=None)
    labels_are_independent = problem_type == "multi_label_classification" or model.num_labels == 1
    return Pooling("sigmoid" if labels_are_independent else "softmax")


def up_to_scored_token(input_config: InputConfig, prompt: Prompt) -> Prompt:
    """As in training, a classifier scores the last token that is not padding."""
    pad_token_id = getattr(input_config.checkpoint.config, "pad_token_id", None)
    end = len(prompt.token_ids)
    while end > 1 and prompt.token_ids[end - 1] == pad_token_id:
        end -= 1
    return replace(prompt, token_ids=prompt.token_ids[:end], positions=prompt.positions[:, :end])


def _check_dimensions(input_config: InputConfig, dimensions: int | None) -> None:
    if dimensions is None:
        return
    width = input_config.model.decoder.width
    if dimensions > width:
        raise RequestError(f"dimensions is {dimensions}, and the model's embeddings have {width}", param="dimensions")
    trained = getattr(input_config.checkpoint.config, "matryoshka_dimensions", None)
    if trained and dimensions not in trained:
        raise RequestError(f"dimensions is {dimensions}, and the model is trained for {trained}", param="dimensions")
