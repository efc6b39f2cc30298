"""The step loop, and the LLM class around it."""
