"""Encoders: from a checkpoint to integers, and from texts to their vectors or scores."""
