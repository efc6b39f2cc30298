"""The JAX functions that fill the models' markers, and the sampler."""
