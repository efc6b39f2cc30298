import os

import pytest

# Before anything imports jax or transformers.
for name in [name for name in os.environ if name.startswith(("TPU_MM_", "VLLM_"))]:
    del os.environ[name]
os.environ.update(USE_TORCH_XLA="0", TPU_SKIP_MDS_QUERY="1", JAX_PLATFORMS="cpu")
os.environ["NO_GCE_CHECK"] = "true"  # Google's client must never look for a metadata server

import jax  # noqa: E402
from hypothesis import settings  # noqa: E402

jax.config.update("jax_num_cpu_devices", 4)  # for tensor parallelism in this process; an engine takes one unless told

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

pytest_plugins = [f"tests.support.{name}" for name in ("tiers", "programs", "without_libtpu", "fixtures")]


@pytest.fixture(scope="session", autouse=True)
def shared_bundle(pytestconfig):
    """Kept in pytest's cache between runs. A compile after warm-up fails whichever test causes it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_XLA_CACHE_PATH", str(pytestconfig.cache.mkdir("bundle")))
        patch.setenv("VLLM_XLA_CHECK_RECOMPILATION", "1")
        yield
