"""Only for vLLM's import paths."""
