"""A matrix in int8, with a scale for each output channel."""

import numpy as np

LARGEST = 127


def quantize(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[out, in] -> int8 [out, in] and float32 [out, 1], whose product is nearest to it."""
    scales = np.maximum(matrix.max(1, keepdims=True), -matrix.min(1, keepdims=True)) / np.float32(LARGEST)
    scaled = matrix / np.where(scales > 0, scales, 1)  # a row of padding is all zeros
    return np.rint(scaled, out=scaled).astype(np.int8), scales
