"""Queries and keys whose int8 roundings add up. Values of 1 or -1 make an error a share of their norm."""

import numpy as np

from .formula import DTYPES

OPPOSITE = np.float32([[1], [-1]])


def two_close_keys(dim=64):
    q, k = np.zeros((1, 1, 1, dim), np.float32), np.zeros((1, 1, 2, dim), np.float32)
    q[..., 0], k[..., 0] = 3.2, (802, 803)
    return q, k, OPPOSITE[None, None]


def nearly_one_hot(rng, dim, batch, queries, keys):
    """Scores of 2 to 2,000 nats that nearly tie, with the keys on the query's channel or on another."""

    def between(low, high, *shape):
        return np.exp(rng.uniform(np.log(low), np.log(high), (batch, 1, *shape)))

    entries, (channel, other) = np.arange(batch), rng.integers(dim, size=(2, batch))
    other = np.where(rng.random(batch) < 0.7, channel, other)
    q, k = (rng.standard_normal((batch, 1, tokens, dim)) * between(1e-5, 0.05, 1, 1) for tokens in (queries, keys))
    size, query_size = between(2, 2000, 1, 1), between(0.1, 30, 1, 1)
    q[entries, 0, :, channel] += rng.uniform(0.7, 1, (batch, queries))
    k[entries, 0, :, other] += np.where((other == channel)[:, None], 1, rng.choice([-1, 1], (batch, keys)))
    k[entries, 0, :, channel] += (rng.standard_normal((batch, 1, 1, keys)) * between(0.03, 2, 1, 1) / size)[:, 0, 0]
    v = rng.choice([-1, 1], (batch, 1, keys, 1))
    return [np.float32(x) for x in (q * query_size, k * size / query_size * dim**0.5, v)]


def along_one_pattern(rng, dim, channels, batch):
    """A query and two keys that nearly tie at 15 to 2,000 nats, with one magnitude on that many channels."""
    pattern = (
        rng.permuted(rng.choice([-1, 1], (batch, 1, 1, dim)) * (np.arange(dim) < channels), axis=3) / channels**0.5
    )
    scores = np.exp(rng.uniform(np.log(15), np.log(2000), (batch, 1, 1, 1))) + rng.normal(0, 0.5, (batch, 1, 2, 1))
    size = np.exp(rng.uniform(-2, 3, (batch, 1, 1, 1)))
    return (
        np.float32(pattern * size),
        np.float32(pattern * scores / size * dim**0.5),
        np.tile(OPPOSITE, (batch, 1, 1, 1)),
    )


def tied(q, k):
    """One query, and two keys of which the second is moved along it until their scores are equal."""
    k[:, :, 1:] += q * ((k[:, :, :1] - k[:, :, 1:]) * q).sum(-1, keepdims=True) / (q * q).sum(-1, keepdims=True)
    return q, k, np.tile(OPPOSITE, (len(q), 1, 1, 1))


def spiked_request(seed):
    rng = np.random.default_rng(seed)
    dim, keys = int(rng.choice([1, 2, 7, 16, 17, 64, 80])), int(rng.choice([2, 5, 35]))
    q, k, v = nearly_one_hot(rng, dim, 3, 4, keys)
    k[:, :, ::3] += rng.standard_normal(dim) * np.abs(k).max(axis=(2, 3), keepdims=True) * rng.choice([0, 0.1, 0.3])
    q += rng.standard_normal(q.shape) * np.abs(q).max(axis=3, keepdims=True) * rng.choice([0, 0.1])
    options = {
        "attn_mask": np.where(rng.random((4, keys)) < 0.8, rng.standard_normal((4, keys)), -np.inf),
        "right": 1,
        "left": 20,
        "scale": -(dim**-0.5),
        "softcap": 100.0,
        "sinks": [rng.uniform(-20, 20)],
        "scores": str(rng.choice(["raw", "capped", "softmax"])),
    }
    dtype = DTYPES[seed % 4]
    tensors = [(x / 8).astype(dtype) if x is k else (x * 8).astype(dtype) for x in (q, k, v)]
    return tensors, {name: value for name, value in options.items() if rng.random() < 0.4}
