"""A host that joins its devices to the others', with no model. For each line of its input it asks JAX's service."""

import sys

import jax
from jax._src import distributed

from tpu_mm.config.sources import load_config
from tpu_mm.distributed.devices import jax_distributed
from tpu_mm.engine.bootstrap import _meet

group = _meet(load_config({}))
with jax_distributed(group):
    jax.devices()
    client = distributed.global_state.client  # a TPU's backend keeps it too, and goes on asking. The CPU's does not
print("joined", flush=True)
for line in sys.stdin:
    key = line.strip()
    client.key_value_set(key, "answered")
    print(key, client.key_value_try_get(key), flush=True)
