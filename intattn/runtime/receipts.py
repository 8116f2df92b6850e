"""Pickles of the first release name `ReceiptError` by this path."""

from .decoding.verify import ReceiptError

__all__ = ["ReceiptError"]
