"""From float weights to integer tensors, with no floating-point arithmetic."""
