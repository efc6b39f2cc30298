"""The way from a prompt to its outputs: the input processor, the engine core, `LLM` and `AsyncLLM`."""
