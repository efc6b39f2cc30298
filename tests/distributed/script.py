"""A user's script, which is the same on every host. Its argument is LLM's options as JSON."""

import json
import os
import sys
from dataclasses import replace

import jax

from precompile.storage import HeldFolder
from tests.support.asking import all_logprobs, greedy, questions
from tests.support.pallas_on_cpu import backend_with
from tpu_mm import LLM
from tpu_mm.kernels import backend

if address := os.environ.get("PERMUTED_AT"):  # as on a TPU, where JAX's process 0 need not be worker 0
    index = 1 - int(os.environ["TPU_MM_HOST_ID"])
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )

if kernels := os.environ.get("KERNELS"):  # the hosts must agree on their name
    backend.CPU = replace(backend.CPU, kernel_set=replace(backend_with(kernels).kernel_set, name="pallas"))


def counted_read(folder, name, *span, read=HeldFolder.read):
    data = read(folder, name, *span)
    if name.endswith(".safetensors") and "--show-reads" in sys.argv:
        os.write(2, f"read {len(data)} bytes of weights\n".encode())
    return data


HeldFolder.read = counted_read
llm = LLM(**json.loads(sys.argv[1]))
if "--another" in sys.argv:
    try:
        LLM("/no/such/model")
    except ValueError as error:
        print("refused:", error, file=sys.stderr)
    llm = LLM(**json.loads(sys.argv[1]) | json.loads(sys.argv[-1]))
outputs = llm.chat(questions(), greedy(12, prompt_logprobs=0))
answers = [[output.outputs[0].token_ids, all_logprobs(output)] for output in outputs]
devices = [len(jax.local_devices()), len(llm._engine.engine_config.target.devices)]
print(json.dumps({"answers": answers, "devices": devices, "process_index": jax.process_index()}), flush=True)

if "--for-ever" in sys.argv:
    start = llm._engine.core.executor.execute_model
    llm._engine.core.executor.execute_model = lambda step: print("stepping", flush=True) or start(step)
    try:
        llm.generate(["Hi"] * 10_000, greedy(200), use_tqdm=False)
    except RuntimeError as error:
        print("the request failed:", error, flush=True)
        raise
