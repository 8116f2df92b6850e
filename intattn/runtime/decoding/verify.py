"""Checking a receipt by one prefill. docs/receipts.md specifies the format."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from ...fixed import ARITHMETIC_VERSION
from ..engine.runner import Runner
from ..identity import Identity
from .generation import Generation
from .settings import NAMES
from .transcript import RECEIPT_FORMAT, RECEIPT_VERSION, Transcript

_FIELDS = {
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
_MODEL_FIELDS = {"name": str, "revision": str | None, "digest": str}
_LINK = re.compile("[0-9a-f]{64}")


class ReceiptError(ValueError):
    """A receipt is malformed or untrue. `index` is that of the first output token at fault, if one is."""

    def __init__(self, message: str, index: int | None = None) -> None:
        super().__init__(message)
        self.index = index


def check_form(receipt: Any) -> None:
    """Everything that can be checked with no model."""
    if not isinstance(receipt, Mapping):
        raise TypeError(f"receipt must be a dict, as json.load gives it, not {type(receipt).__name__}")
    if receipt.get("format") != RECEIPT_FORMAT:
        raise ReceiptError(f'this is not a receipt: it lacks "format": "{RECEIPT_FORMAT}"')
    for name, known in (("version", RECEIPT_VERSION), ("arithmetic", ARITHMETIC_VERSION)):
        if receipt.get(name, known) != known:
            raise ReceiptError(f"receipt has {name} {receipt[name]!r:.40}, but this intattn checks {name} {known}")
    _check_fields(receipt, _FIELDS, "receipt")
    _check_fields(receipt["model"], _MODEL_FIELDS, "receipt's model")
    _check_fields(receipt["settings"], dict.fromkeys(NAMES, int | float | list), "receipt's settings")
    for name in ("prompt", "tokens"):
        if not all(type(token) is int for token in receipt[name]):
            raise ReceiptError(f"receipt's {name} must be a list of token ids")
    links, count = receipt["chain"], len(receipt["tokens"])
    if not all(isinstance(link, str) and _LINK.fullmatch(link) for link in links):
        raise ReceiptError("receipt's chain must hold digests of 64 lower-case hex digits")
    if len(links) != count + 1:
        raise ReceiptError(f"receipt has {count} tokens, so its chain must have {count + 1} links, not {len(links)}")


def _check_fields(values: Mapping[str, Any], kinds: Mapping[str, Any], where: str) -> None:
    if unknown := values.keys() - kinds.keys():
        raise ReceiptError(f"{where} has the unknown field {min(map(str, unknown))!r:.40}")
    for name, kind in kinds.items():
        if name not in values:
            raise ReceiptError(f"{where} lacks the field {name!r}")
        if isinstance(values[name], bool) or not isinstance(values[name], kind):
            raise ReceiptError(f"the field {name!r} of {where} cannot be a {type(values[name]).__name__}")


def verify(runner: Runner, identity: Identity, prepare: Callable[..., Transcript], receipt: Any) -> Generation:
    check_form(receipt)
    model, tokens, links = receipt["model"], receipt["tokens"], receipt["chain"]
    if model["digest"] != identity.digest:
        raise ReceiptError(
            f"receipt is for another model: {model['name']!r:.80} with digest {model['digest']!r:.80}, "
            f"but {identity.name} has digest {identity.digest}"
        )
    try:
        transcript = prepare(receipt["prompt"], receipt["settings"], False)
        ids = runner.checked_ids(transcript.prompt + tokens, "tokens")
    except (TypeError, ValueError) as error:
        raise ReceiptError(f"receipt is not valid: {error}") from None
    if transcript.links[0].hex() != links[0]:
        raise ReceiptError("receipt's prompt, settings or seed are not those that its chain starts from")
    rows = runner.logit_rows(ids[:-1], len(transcript.prompt) - 1)
    for index, claimed in enumerate(tokens):
        if transcript.result is not None:
            raise ReceiptError(f"output token {index} differs: the request ends before it", index)
        token = transcript.advance(next(rows))
        if token != claimed:
            raise ReceiptError(f"output token {index} differs: receipt has {claimed}, the model gives {token}", index)
        if transcript.links[-1].hex() != links[index + 1]:
            raise ReceiptError(f"output token {index} differs in its digest: the logits are not the model's", index)
    if transcript.result is None:
        raise ReceiptError(f"output token {len(tokens)} is missing: the request goes on past the receipt", len(tokens))
    for name in ("text", "finish_reason"):
        if receipt[name] != getattr(transcript.result, name):
            raise ReceiptError(f"receipt's {name} is not what its tokens give")
    return transcript.result
