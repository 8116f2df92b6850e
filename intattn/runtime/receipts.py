"""Pickles of the first release name `ReceiptError` by this path."""

from .formats.receipt import ReceiptError

__all__ = ["ReceiptError"]
