"""A converted model on one tier: its weights, its pages, and passes through its layers."""
