"""What names a model in saved states, receipts and pickles."""

from typing import NamedTuple

from blake3 import blake3


class AdapterName(NamedTuple):
    name: str
    revision: str | None

    def __str__(self) -> str:
        """As `adapter=` takes it."""
        return self.name if self.revision is None else f"{self.name}@{self.revision}"

    @classmethod
    def from_stored(cls, stored: object) -> "AdapterName":
        match stored:
            case {"name": str(name), "revision": str() | None as revision, **rest} if not rest:
                return cls(name, revision)
        raise ValueError("its adapter must have a name and a revision, and nothing else")


class Identity(NamedTuple):
    name: str
    revision: str | None
    digest: str
    source: str | None  # the converted file's absolute path; None for a model made in memory
    adapter: AdapterName | None = None  # merged into the weights, so the digest covers it
    weights: str = "int8"  # their format, which the digest covers too

    @property
    def key(self) -> bytes:
        """32 bytes that stand for the digest in binary formats."""
        return blake3(self.digest.encode()).digest()
