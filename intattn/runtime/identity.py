"""What names a model in saved states, receipts and pickles."""

import hashlib
import os
from typing import Any, NamedTuple

from blake3 import blake3

from .tables.versions import PLAIN_PRECISION, canonical_json
from .tables.weight_formats import PLAIN_WEIGHTS

_TAG_DIGITS = 8


class AdapterName(NamedTuple):
    name: str
    revision: str | None

    def __str__(self) -> str:
        """As `adapter=` takes it."""
        return self.name if self.revision is None else f"{self.name}@{self.revision}"


class Identity(NamedTuple):
    name: str
    revision: str | None
    digest: str
    source: str | None  # the converted file's absolute path; None for a model made in memory
    adapter: AdapterName | None = None  # merged into the weights, so the digest covers it
    weights: str = "int8"  # their format, which the digest covers too
    full_digest: str | None = None  # covers a language model's amendments too; None where they are not known
    file: str | None = None  # as the caller named it, if the names above are only what that file's header says
    export: str | None = None  # the export digest that its file's header holds
    precision: str = PLAIN_PRECISION  # which the digest covers

    @property
    def is_fetched(self) -> bool:
        """Whether it came from the hub by its name, so that the name is a fact."""
        return self.file is None and self.revision is not None

    @property
    def origin(self) -> str:
        """Where it was loaded from: a hub name, or a path that cannot be taken for one."""
        return self.name if self.is_fetched else as_path(self.file or self.name)

    @property
    def choices(self) -> dict[str, str]:
        """Its weights and its precision, where they are not the plain ones."""
        weights = {} if self.weights == PLAIN_WEIGHTS else {"weights": self.weights}
        return weights | ({} if self.precision == PLAIN_PRECISION else {"precision": self.precision})

    def with_amendments(self, amendments: dict[str, Any]) -> "Identity":
        """docs/model-file.md specifies the full digest."""
        full = self.digest
        if amendments and self.precision == PLAIN_PRECISION:  # at any other, the digest covers them
            start = _sha256(canonical_json({"model": self.digest, "text_amendments": amendments}))[:-_TAG_DIGITS]
            full = start + _tag(start, self.digest)
        return self._replace(full_digest=full)

    @property
    def key(self) -> bytes:
        """32 bytes that stand for the digest in binary formats."""
        return blake3(self.digest.encode()).digest()


def digest_at(precision: str, plain_digest: str, amendments: dict[str, Any]) -> str:
    """It follows from a file's header alone, so one file serves every precision."""
    if precision == PLAIN_PRECISION:
        return plain_digest
    return _sha256(canonical_json({"model": plain_digest, "precision": precision, "text_amendments": amendments}))


def may_be_full_digest(candidate: str, digest: str) -> bool:
    """Whether it can be that of a model with this digest. Its last digits tell, so no model need be loaded."""
    return candidate == digest or candidate[-_TAG_DIGITS:] == _tag(candidate[:-_TAG_DIGITS], digest)


def as_path(place: str) -> str:
    return place if os.path.isabs(place) or place.startswith((".", "~")) else os.path.join(os.curdir, place)


def _tag(start: str, digest: str) -> str:
    return _sha256(canonical_json([start, digest]))[:_TAG_DIGITS]


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
