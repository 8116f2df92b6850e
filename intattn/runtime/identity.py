"""What names a model in saved states, receipts and pickles."""

from typing import NamedTuple

from blake3 import blake3


class Identity(NamedTuple):
    name: str
    revision: str | None
    digest: str
    source: str | None  # the converted file's absolute path; None for a model made in memory

    @property
    def key(self) -> bytes:
        """32 bytes that stand for the digest in binary formats."""
        return blake3(self.digest.encode()).digest()
