"""What paged.c computes, through Python and with no pages."""

from itertools import islice

import numpy as np
from embed import code_stream, print_digest

import intattn

HEADS, KV_HEADS, DIM, SEQUENCES, STEPS = 4, 2, 64, 2, 40

heads = KV_HEADS, KV_HEADS, HEADS
floats = np.fromiter(islice(code_stream(), STEPS * SEQUENCES * sum(heads) * DIM), np.int8) / np.float32(64)
parts = np.split(floats.reshape(STEPS, -1, DIM), np.cumsum(heads)[:2] * SEQUENCES, axis=1)
k, v, q = (part.reshape(STEPS, SEQUENCES, -1, DIM).transpose(1, 2, 0, 3) for part in parts)
print_digest([intattn.attention(q, k, v, is_causal=True, scale=0.125).transpose(2, 0, 1, 3)])
