"""Mixes audio's channels down to one, without letting a channel that is wired the wrong way round cancel the rest."""

from collections.abc import Iterable, Iterator

import numpy as np

BLOCK_SAMPLES = 2**20  # mixed down at a time, so that a long file's channels are never all in memory
WINDOW_SECONDS = 0.02  # a channel's sign is chosen for each window, and takes that long to change
MIN_WINDOW_SAMPLES = 64
SPAN_WINDOWS = 25  # half a second
INVERTED_CORRELATION = -0.5  # a channel whose correlation with the others is below this is inverted
# Ordinary stereo may be out of phase for a moment, so only a span below this counts as an inverted stretch.
CANCELLING_CORRELATION = -0.85


def mix_down(blocks: Iterable[np.ndarray], rate: float) -> np.ndarray:
    """The mean of the channels of consecutive blocks, each of them [channels, about BLOCK_SAMPLES]."""
    return np.concatenate(list(mix_blocks(blocks, rate)))


def mix_blocks(blocks: Iterable[np.ndarray], rate: float) -> Iterator[np.ndarray]:
    """The same, a block at a time.

    A block is mixed together with the end of the one before, and the two results are crossfaded. So a stretch that
    lies across their boundary is judged whole, and the boundary does not click.
    """
    window = max(round(rate * WINDOW_SECONDS), MIN_WINDOW_SAMPLES)
    previous = np.zeros(0, np.float32)
    overlap = None
    for block in blocks:
        if overlap is None:
            previous = _mix_block(block, window)
        else:
            mono = _mix_block(np.concatenate([overlap, block], axis=1), window)
            num_shared = overlap.shape[1]
            shared = previous[-num_shared:]
            fade = np.clip((np.arange(num_shared) - num_shared / 2) / window, 0, 1)
            shared += (mono[:num_shared] - shared) * fade
            yield previous
            previous = mono[num_shared:]
        overlap = block[:, -2 * SPAN_WINDOWS * window :]
    yield previous


def _mix_block(channels: np.ndarray, window: int) -> np.ndarray:
    total = channels[0].copy()
    for channel in channels[1:]:
        signs = _signs(_windows(total, window), _windows(channel, window))
        if (signs == signs[0]).all():
            total += float(signs[0]) * channel
        else:
            centres = (np.arange(len(signs)) + 0.5) * window
            total += np.interp(np.arange(len(channel)), centres, signs) * channel
    return total / len(channels)


def _windows(samples: np.ndarray, window: int) -> np.ndarray:
    """[windows, window], each less its mean."""
    windows = np.pad(samples, (0, -len(samples) % window), "edge").reshape(-1, window)
    with np.errstate(all="ignore"):  # samples that are not finite are refused later
        return windows - windows.mean(axis=1, keepdims=True)


def _signs(others: np.ndarray, channel: np.ndarray) -> np.ndarray:
    """For each window, 1 or -1: the sign that suits the whole block, but for stretches where that would cancel."""
    pairs = (others, channel), (others, others), (channel, channel)
    products = np.stack([np.einsum("ij,ij->i", first, second) for first, second in pairs]).astype(float)
    sign = -1 if _correlation(products.sum(axis=1)) < INVERTED_CORRELATION else 1
    by_window = sign * _correlation(products)
    by_span = sign * _correlation(np.stack([_span_sums(row) for row in products]))

    in_cancelling_span = _span_sums(by_span < CANCELLING_CORRELATION) > 0
    is_in_phase = by_window > -INVERTED_CORRELATION
    cancels = in_cancelling_span & ~is_in_phase
    # Loud sound beside a stretch hides its ends from the spans, so it goes on as far as its windows are inverted.
    may_cancel = cancels | (by_window < INVERTED_CORRELATION)
    run_numbers = np.cumsum(~may_cancel)
    cancels = may_cancel & np.isin(run_numbers, run_numbers[cancels])
    return np.where(cancels, -sign, sign)


def _span_sums(values: np.ndarray) -> np.ndarray:
    """For each window, the sum over the span that has it in the middle."""
    return np.convolve(np.pad(values, SPAN_WINDOWS // 2), np.ones(SPAN_WINDOWS), "valid")


def _correlation(products: np.ndarray) -> np.ndarray:
    """From two signals' dot product and their energies. NaN if either is silent, which compares as not inverted."""
    cross, first_energy, second_energy = products
    with np.errstate(all="ignore"):
        return cross / np.sqrt(first_energy * second_energy)
