"""vLLM's names for the two kinds of prompt dict."""

from typing import Any, NotRequired, TypedDict


class _Media(TypedDict):
    multi_modal_data: NotRequired[dict[str, Any]]
    mm_processor_kwargs: NotRequired[dict[str, Any]]


class TextPrompt(_Media):
    prompt: str


class TokensPrompt(_Media):
    prompt_token_ids: list[int]
