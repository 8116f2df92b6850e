"""The executable specification, and the `numba` tier. Kernels take one row; a scale is (mantissa, exponent)."""
