"""The API over HTTP. /health answers while the model loads, so only `metrics` and `routes` import torch."""
