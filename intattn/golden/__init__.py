"""Digests of formula-made inputs through every part of the arithmetic, and the pins that they must equal."""

from .digest import Report, check, read_pins

__all__ = ["Report", "check", "read_pins"]
