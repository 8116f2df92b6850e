"""A receipt as JSON data, and all that can be checked of it with no model. docs/receipts.md specifies the format."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...fixed import ARITHMETIC_VERSION
from ..config import WEIGHTS
from ..identity import AdapterName, Identity
from .masks import Masks
from .versions import FIRST_SETTINGS, RECEIPT_VERSIONS, check_version, later_fields

RECEIPT_FORMAT = "intattn receipt"

_FIRST_FIELDS = {
    "format": str,
    "version": int,
    "arithmetic": int,
    "model": dict,
    "settings": dict,
    "prompt": list,
    "tokens": list,
    "text": str,
    "finish_reason": str,
    "chain": list,
}
_LATER_FIELDS = {"context": int, "reading": dict, "masks": dict}
_FIRST_MODEL_FIELDS = {"name": str, "revision": str | None, "digest": str}
_LATER_MODEL_FIELDS = {"adapter": dict, "weights": str}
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

    @property
    def version(self) -> int:
        """The lowest that holds it."""
        optional = (self.model.adapter, self.context, self.reading, self.masks)
        is_first = all(value is None for value in optional) and self.model.weights == "int8"
        return 1 if is_first and not later_fields(self.settings, FIRST_SETTINGS) else 2


def write(receipt: Receipt) -> dict[str, Any]:
    model = {name: getattr(receipt.model, name) for name in _FIRST_MODEL_FIELDS}
    if receipt.model.adapter is not None:
        model["adapter"] = receipt.model.adapter._asdict()
    if receipt.model.weights != "int8":
        model["weights"] = receipt.model.weights
    stored = {"format": RECEIPT_FORMAT, "version": receipt.version, "arithmetic": ARITHMETIC_VERSION}
    stored |= {name: value for name, value in vars(receipt).items() if value is not None}
    for name, value in (("reading", receipt.reading), ("masks", receipt.masks)):
        if value is not None:
            stored[name] = value._asdict()
    return stored | {"model": model}


def read(stored: Any) -> Receipt:
    if not isinstance(stored, Mapping):
        raise TypeError(f"receipt must be a dict, as json.load gives it, not {type(stored).__name__}")
    if stored.get("format") != RECEIPT_FORMAT:
        raise ReceiptError(f'this is not a receipt: it lacks "format": "{RECEIPT_FORMAT}"')
    _check_versions(stored)  # first, since a newer version may change all the rest
    _check_fields(stored, "receipt", _FIRST_FIELDS, _LATER_FIELDS)
    first_settings = {name: value for name, value in stored["settings"].items() if name in FIRST_SETTINGS}
    settings = stored["settings"] if stored["version"] == 1 else first_settings  # later ones are the model's to check
    _check_fields(settings, "receipt's settings", dict.fromkeys(FIRST_SETTINGS, int | float | list), {})
    _check_tokens(stored)
    receipt = Receipt(
        model=_read_model(stored["model"]),
        context=stored.get("context"),
        reading=_read_reading(stored["reading"]) if "reading" in stored else None,
        masks=_read_masks(stored["masks"], len(stored["tokens"])) if "masks" in stored else None,
        **{name: stored[name] for name in ("settings", "prompt", "tokens", "text", "finish_reason", "chain")},
    )
    if receipt.version != stored["version"]:
        raise ReceiptError(f"receipt has version {stored['version']}, but the fields of version {receipt.version}")
    return receipt


def _check_versions(stored: Mapping[str, Any]) -> None:
    for name, kind, known in (
        ("version", "format", RECEIPT_VERSIONS),
        ("arithmetic", "arithmetic", (ARITHMETIC_VERSION,)),
    ):
        found = stored.get(name, known[0])  # a missing field is reported with the others
        if type(found) is not int:
            raise ReceiptError(f"receipt's {name} must be a plain number such as 1, not the {_described(found)}")
        try:
            check_version("receipt", kind, found, known)
        except ValueError as error:
            raise (UncheckedReceiptError if found > max(known) else ReceiptError)(str(error)) from None


def _described(value: Any) -> str:
    return f"{'string' if isinstance(value, str) else type(value).__name__} {value!r:.40}"


def _check_fields(values: Mapping[str, Any], where: str, required: dict[str, Any], optional: dict[str, Any]) -> None:
    kinds = required | optional
    if unknown := values.keys() - kinds.keys():
        raise ReceiptError(f"{where} has the unknown field {min(map(str, unknown))!r:.40}")
    if missing := required.keys() - values.keys():
        raise ReceiptError(f"{where} lacks the field {min(missing)!r}")
    for name, value in values.items():
        if not isinstance(value, kinds[name]) or isinstance(value, bool) != (kinds[name] is bool):
            raise ReceiptError(f"the field {name!r} of {where} cannot be a {type(value).__name__}")


def _check_tokens(stored: Mapping[str, Any]) -> None:
    for name in ("prompt", "tokens"):
        if not all(type(token) is int for token in stored[name]):
            raise ReceiptError(f"receipt's {name} must be a list of token ids")
    links, count = stored["chain"], len(stored["tokens"])
    if not all(isinstance(link, str) and _LINK.fullmatch(link) for link in links):
        raise ReceiptError("receipt's chain must hold digests of 64 lower-case hex digits")
    if len(links) != count + 1:
        raise ReceiptError(f"receipt has {count} tokens, so its chain must have {count + 1} links, not {len(links)}")


def _read_model(stored: dict[str, Any]) -> Identity:
    _check_fields(stored, "receipt's model", _FIRST_MODEL_FIELDS, _LATER_MODEL_FIELDS)
    try:
        adapter = AdapterName.from_stored(stored["adapter"]) if "adapter" in stored else None
    except ValueError as error:
        raise ReceiptError(f"receipt is not valid: {error}") from None
    if stored.get("weights") not in (None, *WEIGHTS[1:]):  # the default is left out
        raise ReceiptError(f"receipt's weights must be one of {', '.join(WEIGHTS[1:])}, not {stored['weights']!r:.40}")
    return Identity(stored["name"], stored["revision"], stored["digest"], None, adapter, stored.get("weights", "int8"))


def _read_reading(stored: dict[str, Any]) -> Reading:
    _check_fields(stored, "receipt's reading", dict.fromkeys(Reading._fields, bool), {})
    return Reading(**stored)


def _read_masks(stored: dict[str, Any], tokens: int) -> Masks:
    _check_fields(stored, "receipt's masks", {"library": str, "bits": str, "order": list}, {})
    if len(stored["order"]) != tokens or not all(type(index) is int for index in stored["order"]):
        raise ReceiptError("receipt's masks must have an index in their order for each token")
    return Masks(**stored)
