"""The mathematics of convolutions and delta nets, in floats. Tokens are on the first axis."""

import numpy as np


def sigmoid(x: np.ndarray) -> np.ndarray:
    """In a form that cannot overflow, and that keeps the digits of small results."""
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def unit_length(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6)


def convolve(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each channel by itself. `weights` are [channels, taps], and the last tap meets the token's own input."""
    taps = weights.shape[1]
    padded = np.pad(x, [(taps - 1, 0), (0, 0)])
    return np.sum([padded[tap : tap + len(x)] * weights[:, tap] for tap in range(taps)], axis=0)


def delta_rule(q: np.ndarray, k: np.ndarray, v: np.ndarray, decays: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    """The first three are [tokens, heads, dim], and the others [tokens, heads]."""
    state, read = np.zeros((*k.shape[1:], v.shape[2]), v.dtype), np.empty_like(v)
    for token, (query, key, value) in enumerate(zip(q[:, :, None], k[:, :, None], v[:, :, None], strict=True)):
        state *= decays[token, :, None, None]
        state += key.swapaxes(1, 2) * (strengths[token, :, None, None] * (value - key @ state))
        read[token] = (query @ state)[:, 0]
    return read
