"""The tpu-mm command."""
