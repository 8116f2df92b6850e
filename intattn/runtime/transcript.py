"""Pickles of the first release name `Generation` by this path."""

from .decoding.generation import Generation

__all__ = ["Generation"]
