"""`python -m tpu_mm.entrypoints.openai.api_server` is `tpu-mm serve`. Many deployments start vLLM in that way."""

from tpu_mm.cli.main import main

if __name__ == "__main__":
    main("serve")
