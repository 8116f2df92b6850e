"""A receipt as JSON data, and all that can be checked of it with no model. docs/receipts.md specifies the format."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from ...fixed import ARITHMETIC_VERSION
from ..identity import AdapterName, Identity
from ..tables.fields import NewerError, check_fields, lowest_version, stored_fields
from ..tables.versions import PLAIN_PRECISION, RECEIPT_FIELDS, RECEIPT_VERSIONS, check_version
from ..tables.weight_formats import PLAIN_WEIGHTS
from .masks import Masks

RECEIPT_FORMAT = "intattn receipt"

_LINK = re.compile("[0-9a-f]{64}")


class ReceiptError(ValueError):
    """A receipt is malformed or untrue. `index` is that of the first output token at fault, if one is."""

    def __init__(self, message: str, index: int | None = None) -> None:
        super().__init__(message)
        self.index = index


class UncheckedReceiptError(ReceiptError):
    """A receipt may be true, but that cannot be confirmed here."""


class OtherModelError(ReceiptError):
    """A receipt is for another model than the one that was to check it."""


class Reading(NamedTuple):
    """How a reply's tokens become text."""

    continues: bool  # it goes on from the prompt's text, where a chat's new turn opens a text of its own
    amended: bool  # by the tokenizer's amendments


@dataclass(frozen=True)
class Receipt:
    model: Identity
    settings: dict[str, Any]  # as `stored_fields` gives them
    prompt: list[int]
    tokens: list[int]
    text: str
    finish_reason: str
    chain: list[str]
    context: int | None = None  # None where the model's own gives this result
    reading: Reading | None = None  # None where version 1's rules of text give this result
    masks: Masks | None = None  # of a constrained reply

    format: ClassVar[str] = RECEIPT_FORMAT
    arithmetic: ClassVar[int] = ARITHMETIC_VERSION

    @property
    def version(self) -> int:
        """The lowest that holds it."""
        others = {name: field for name, field in RECEIPT_FIELDS.items() if name != "version"}
        return lowest_version(stored_fields(self, others), others)


def write(receipt: Receipt) -> dict[str, Any]:
    return stored_fields(receipt, RECEIPT_FIELDS)


def read(stored: Any) -> Receipt:
    """Raises UncheckedReceiptError for one of a later release, and ReceiptError for one that is malformed."""
    if not isinstance(stored, Mapping):
        raise TypeError(f"receipt must be a dict, as json.load gives it, not {type(stored).__name__}")
    if stored.get("format") != RECEIPT_FORMAT:
        raise ReceiptError(f'this is not a receipt: it lacks "format": "{RECEIPT_FORMAT}"')
    try:
        _check_form(stored)
    except ValueError as error:
        raise (UncheckedReceiptError if isinstance(error, NewerError) else ReceiptError)(str(error)) from None
    return Receipt(
        model=_read_model(stored["model"]),
        settings=dict(stored["settings"]),
        context=stored.get("context"),
        reading=Reading(**stored["reading"]) if "reading" in stored else None,
        masks=Masks(**stored["masks"]) if "masks" in stored else None,
        **{name: stored[name] for name in ("prompt", "tokens", "text", "finish_reason", "chain")},
    )


def _check_form(stored: Mapping[str, Any]) -> None:
    _check_versions(stored)  # first, since a newer version may change all the rest
    check_fields("receipt", stored, RECEIPT_FIELDS)
    if (version := lowest_version(stored, RECEIPT_FIELDS)) != stored["version"]:
        raise ValueError(f"receipt has version {stored['version']}, but the fields of version {version}")
    links, count = stored["chain"], len(stored["tokens"])
    if not all(map(_LINK.fullmatch, links)):
        raise ValueError("receipt's chain must hold digests of 64 lower-case hex digits")
    if len(links) != count + 1:
        raise ValueError(f"receipt has {count} tokens, so its chain must have {count + 1} links, not {len(links)}")
    if "masks" in stored and len(stored["masks"]["order"]) != count:
        raise ValueError("receipt's masks must have an index in their order for each token")


def _check_versions(stored: Mapping[str, Any]) -> None:
    for name, kind, known in (
        ("version", "format", RECEIPT_VERSIONS),
        ("arithmetic", "arithmetic", (ARITHMETIC_VERSION,)),
    ):
        found = stored.get(name, known[0])  # a missing field is reported with the others
        if type(found) is not int:
            described = f"{'string' if isinstance(found, str) else type(found).__name__} {found!r:.40}"
            raise ValueError(f"receipt's {name} must be a plain number such as 1, not the {described}")
        check_version("receipt", kind, found, known)


def _read_model(stored: Mapping[str, Any]) -> Identity:
    adapter = AdapterName(**stored["adapter"]) if "adapter" in stored else None
    weights, precision = stored.get("weights", PLAIN_WEIGHTS), stored.get("precision", PLAIN_PRECISION)
    return Identity(stored["name"], stored["revision"], stored["digest"], None, adapter, weights, precision=precision)
