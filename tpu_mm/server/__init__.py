"""The API over HTTP. /health answers while the model loads, so only `app` and `metrics` import torch."""
