"""Turns uint8 pixels into the float32 values that transformers' processors give."""

import jax
import jax.numpy as jnp
import numpy as np


def normalise(
    pixels: jax.Array,  # [rows, ...] of uint8; a row is a tile or a patch
    normalisation: jax.Array,  # [rows, 4, channels]: scale, remainder, mean and divisor. All 0 for a row of padding
    channels: np.ndarray,  # the channel of each value in a row; it broadcasts to a row's shape
) -> jax.Array:
    scale = _for_each_value(normalisation[:, 0], channels)
    remainder = _for_each_value(normalisation[:, 1], channels)
    mean = _for_each_value(normalisation[:, 2], channels)
    divisor = _for_each_value(normalisation[:, 3], channels)
    levels = pixels.astype(jnp.float32)
    rescaled = levels * scale + levels * remainder  # in two parts, it rounds as a product in float64 does
    centred = rescaled - mean
    # Padding would be 0 / 0. The test is on the pixels because XLA replaces a division by a broadcast with a product
    # by its reciprocal, which rounds differently.
    return centred / jnp.where(centred == 0, 1, divisor)


def _for_each_value(by_channel: jax.Array, channels: np.ndarray) -> jax.Array:
    """Selects, since a TPU gathers slowly, and would pad a last axis of 3 channels to 128."""
    num_rows, num_channels = by_channel.shape
    column_shape = (num_rows,) + (1,) * channels.ndim
    values = by_channel[:, 0].reshape(column_shape)
    for channel in range(1, num_channels):
        values = jnp.where(channels == channel, by_channel[:, channel].reshape(column_shape), values)
    return values
