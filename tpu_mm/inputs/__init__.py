"""Text, chats and media -> token ids, items and placeholder ranges. All on the CPU."""

from tpu_mm.request import PromptType, TextPrompt, TokensPrompt

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]  # vLLM has them here
