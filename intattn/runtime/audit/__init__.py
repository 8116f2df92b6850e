"""Judging what was saved: reading results and receipts, checking all that they show, and saying what was found."""
