"""The arithmetic in Python's own integers and fractions, which cannot overflow. A row is (codes, scale)."""

import math
from fractions import Fraction

from intattn import fixed

TWO = Fraction(2)
LOG2E = Fraction(fixed.LOG2E_Q30, 2**30)


def rnd(value):
    size = math.floor(abs(value) + Fraction(1, 2))
    return size if value >= 0 else -size


def top(value):
    """The least e with value < 2^e."""
    value = Fraction(value)
    guess = value.numerator.bit_length() - value.denominator.bit_length()
    return guess + (value >= TWO**guess)


def nearest(value, bits=31):
    unit = TWO ** (top(value) - bits)
    return rnd(value / unit) * unit


def root(value):
    """Rounded down to 31 bits."""
    unit = TWO ** (-(-top(value) // 2) - 31)
    return math.isqrt(math.floor(value / unit**2)) * unit


def peak(codes):
    return max(map(abs, codes))


def times(codes, factor):
    return [rnd(code * factor) for code in codes]


def dot(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))


def land(codes, scale, bits):
    grid = TWO ** (top(max(peak(codes), 1) * scale) - bits)
    return times(codes, scale / grid), grid


def score(q, keys, ratios):
    weighted = [x * ratio for x, ratio in zip(q, ratios, strict=True)]
    return [rnd(Fraction(dot(weighted, key), 2**31)) for key in keys]


def prob_v(p, values):
    return [dot(p, column) for column in zip(*values, strict=True)]


def requant(x, limit=127):
    codes, scale = x
    if not any(codes):
        return x
    return times(codes, Fraction(limit, peak(codes))), nearest(scale * nearest(nearest(peak(codes)) / limit))


def exp_mantissa(gap, wide=False):
    """2^-f in Q30 for the gap's fraction, which has 12 bits, or 20 if wide."""
    if wide:
        value = 0
        for coefficient in reversed(fixed.exp_polynomial()):
            value = coefficient - value * (gap % 2**20) // 2**20
        return value
    entry = fixed.exp_table()[gap % 4096 // 256]
    return (entry - entry * (gap % 256 * fixed.EXP_DROP_Q16 // 256) // 2**16) * 2**16


def mass_shift(amounts):
    count = sum(amount > 0 for amount in amounts)
    return max(sum(amounts).bit_length() - 15 - max((count - 1).bit_length() - 4, 0), 0)


def softmax(scores, scale):
    factor, best = nearest(scale * LOG2E) * 4096, max(scores)
    gaps = [min(math.floor((best - z) * factor), 1024 * 4096) for z in scores]
    amounts = [exp_mantissa(gap) >> gap // 4096 for gap in gaps]
    return times(amounts, TWO ** -mass_shift(amounts))


def residual(a, b):
    largest = max(peak(codes) * scale for codes, scale in (a, b))
    if not largest:
        return a
    grid = TWO ** (top(largest) - 29)
    return [rnd(x * a[1] / grid) + rnd(y * b[1] / grid) for x, y in zip(a[0], b[0], strict=True)], grid


def product(a, b, scale):
    unit = TWO ** max((peak(a) * peak(b)).bit_length() - 30, 0)
    return [rnd(x * y / unit) for x, y in zip(a, b, strict=True)], scale * unit


def rmsnorm(x, gain, eps):
    codes, scale = x
    if not any(codes):
        return codes, gain[1]
    unit = TWO ** max(peak(codes).bit_length() - 23, 0)
    coarse = times(codes, 1 / unit)
    mean = nearest(nearest(nearest(dot(coarse, coarse) * unit**2) / len(codes)) * nearest(scale**2))
    mean = nearest(mean + nearest(Fraction(eps))) if eps else mean
    normed, grid = land(codes, nearest(scale / root(mean)), 30)
    return product(normed, gain[0], gain[1] * grid)


def swiglu(gate, up):
    table, lift = fixed.gate_table("silu"), 2 ** max(30 - peak(gate[0]).bit_length(), 0)

    def passed(code):
        step, within = divmod(min(rnd(abs(code) * gate[1] * 2**16), 2**20), 2048)
        share = Fraction(table[step] * (2048 - within) + table[step + 1] * within, 2**27)
        return rnd(code * lift * (share if code < 0 else 1 - share))

    return product(list(map(passed, gate[0])), up[0], nearest(gate[1] * up[1]) / lift)


def hadamard(codes, block):
    signs = [[(-1) ** (i & j).bit_count() for j in range(block)] for i in range(block)]
    return [dot(row, codes[start : start + block]) for start in range(0, len(codes), block) for row in signs]


def flip(codes, stage=0):
    return [code * fixed.rotation_signs()[64 * stage + i % 64] for i, code in enumerate(codes)]


def padded(codes, multiple):
    return codes + [0] * (-len(codes) % multiple)


def rotate(x):
    codes, grid = land(padded(x[0], 64), x[1], 18)
    first = hadamard(flip(codes), 64)
    mixed = [first[start + pair + i] for pair in range(0, 64, 2) for start in range(0, len(first), 64) for i in (0, 1)]
    return hadamard(flip(mixed, 1), 64), grid / 64


def linear(x, weights, row_scales, exponent, limit):
    codes, scale = requant(rotate(x), limit)
    unit = TWO ** (127 * limit * len(codes)).bit_length()
    out = [rnd(dot(codes, row) * row_scale / unit) for row, row_scale in zip(weights, row_scales, strict=True)]
    return out, scale * unit * TWO**exponent


def from_floats(values):
    values = list(map(Fraction, values))
    grid = TWO ** ((top(peak(values)) if any(values) else 0) - 30)
    return times(values, 1 / grid), grid


def quantise_head(x, step_bits, wide):
    """Codes and their step, for a vector that is not all zeros."""
    codes, grid = land(padded(x[0], 16), x[1], 22 if wide else 23)
    if wide:
        return codes, grid
    codes = hadamard(flip(codes), math.gcd(len(codes), 64))
    needed = -(-peak(codes) // 127)
    unit = TWO ** (needed.bit_length() - step_bits)
    step = math.ceil(needed / unit) * unit
    return times(codes, 1 / step), step * grid


def top_bytes(codes):
    return [(code + 0x8080) >> 16 for code in codes]


def logits(q, keys, scale, wide):
    codes, grid = from_floats(q)
    codes, step = quantise_head((codes, nearest(grid * nearest(nearest(Fraction(scale)) * LOG2E))), 4, wide)
    low = [(code + 128) % 256 - 128 for code in codes]
    for key, key_step in (quantise_head(from_floats(key), 4, wide) for key in keys):
        if wide:  # the query's low byte meets only the key's top byte
            exact = dot(codes, key) - dot(low, key) + dot(low, top_bytes(key)) * 2**16
            yield math.floor(exact * step * key_step * 2**20)
        else:
            yield math.floor(dot(codes, key) * step * key_step * 2**12 / math.gcd(len(codes), 64))


def attention(q, keys, values, scale, wide):
    """One row, before it is rounded to a float format."""
    z, bits = list(logits(q, keys, scale, wide)), 20 if wide else 12
    gaps = [min(max(z) - logit, 1024 << bits) for logit in z]
    total = nearest(sum(exp_mantissa(gap, wide) >> (gap >> bits) for gap in gaps))
    codes, steps = zip(*(quantise_head(from_floats(value), 15, wide) for value in values), strict=True)
    sizes = [step / 2 ** (gap >> bits) for step, gap in zip(steps, gaps, strict=True)]
    unit = max(sizes) if wide else TWO ** (top(max(sizes)) + 1)
    amounts = [math.floor(exp_mantissa(gap, wide) * size / unit) for gap, size in zip(gaps, sizes, strict=True)]
    shift = mass_shift(amounts)
    kept = min(shift, 15) if wide else 0  # bits of a weight's fraction, which meet only the values' top bytes
    whole, fractions = zip(*(divmod(w, 2**kept) for w in times(amounts, TWO ** (kept - shift))), strict=True)
    parts = zip(prob_v(whole, codes), prob_v(fractions, map(top_bytes, codes)), strict=True)
    sums = [a + b * 2 ** (16 - kept) for a, b in parts]
    drop = TWO ** (peak(sums).bit_length() - (30 if wide else 23))
    out, block = times(sums, 1 / drop), 1 if wide else math.gcd(len(sums), 64)
    out = out if wide else flip(hadamard(out, block))
    out, grid = land(out[: len(values[0])], nearest(unit * 2**shift * drop / block / total), 30)
    return [code * grid for code in out]
