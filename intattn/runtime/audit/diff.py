"""What differs between two receipts, in words. Neither is checked, so all of it is what they claim."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from ..formats import receipt
from ..formats.masks import Masks
from ..formats.receipt import Receipt, ReceiptError
from ..model import Model
from ..tables.fields import Fields
from ..tables.setting_table import CONSTRAINTS
from ..tables.versions import RECEIPT_FIELDS, RECEIPT_MODEL_FIELDS, SETTING_FIELDS
from ..text.quoting import shared_start
from .excerpts import contrasted_texts, contrasted_values
from .spellers import Spellers

_WORDED_APART = ("version", "model", "settings", "prompt", "tokens", "text", "chain", "masks")
_SAME_TEXT = ", though its text is the same"
_UNTRUE = "so at least one of the receipts is untrue: `intattn verify` tells which"


class Difference(NamedTuple):
    field: str  # its path in a receipt
    summary: str
    sides: Sequence[str] = ()  # the old and the new, if there is something to show

    def __str__(self) -> str:
        lines = (f"\n  {label}: {side}" for label, side in zip(("old", "new"), self.sides, strict=False))
        return self.summary + (":" if self.sides else ".") + "".join(lines)


def diff(old_receipt: Mapping[str, Any], new_receipt: Mapping[str, Any], *, model: Model | None = None) -> str:
    """What differs, in words; "" if nothing does.

    A prompt is shown as text if its model is `model` or is in the conversion cache, and else as ids. Nothing is
    downloaded or converted.
    """
    if not isinstance(model, Model | None):
        raise TypeError(f"model must be a Model, as intattn.load gives it, not {type(model).__name__}")
    old, new = _read(old_receipt, "old_receipt"), _read(new_receipt, "new_receipt")
    return in_words(differences(old, new, Spellers(model)))


def _read(stored: Any, name: str) -> Receipt:
    try:
        return receipt.read(stored)
    except (ReceiptError, TypeError) as error:
        raise type(error)(f"{name}: {error}") from None


def in_words(found: Sequence[Difference]) -> str:
    keeps_reply = found and not any(difference.field in ("tokens", "text", "finish_reason") for difference in found)
    return "\n".join(map(str, found)) + ("\nThe reply is the same." if keeps_reply else "")


def differences(old: Receipt, new: Receipt, spellers: Spellers) -> list[Difference]:
    """Causes come before their effects."""
    stored = receipt.write(old), receipt.write(new)
    others = [name for name in RECEIPT_FIELDS if name not in _WORDED_APART]
    found = [*_model(*(side["model"] for side in stored)), *_settings(old, new), *_prompt(old, new, spellers)]
    found += [*_masks(old, new), *_reply(old, new)]
    found += _plain_differences(*stored, others, "", "The receipt's {} differs")
    return [*found, *_chain(old, new, has_other_masks=any(difference.field == "masks" for difference in found))]


def _filled(stored: Mapping[str, Any], table: Fields) -> dict[str, Any]:
    """With what each field that is left out stands for."""
    return {name: stored.get(name, [] if field.absent == () else field.absent) for name, field in table.items()}


def _plain_differences(
    old: Mapping[str, Any], new: Mapping[str, Any], names: Sequence[str], path: str, summary: str
) -> Iterator[Difference]:
    for name in names:
        if old.get(name) != new.get(name):
            yield Difference(path + name, summary.format(name), contrasted_values(old.get(name), new.get(name)))


def _model(old: dict[str, Any], new: dict[str, Any]) -> Iterator[Difference]:
    old, new = _filled(old, RECEIPT_MODEL_FIELDS), _filled(new, RECEIPT_MODEL_FIELDS)
    pairs = {name: contrasted_values(old[name], new[name]) for name in old if old[name] != new[name]}
    if not pairs:
        return
    sides = [", ".join(f"{name} {pair[side]}" for name, pair in pairs.items()) for side in (0, 1)]
    summary = "The model differs" if "digest" in pairs else "The model has the same digest, but is named otherwise"
    if pairs.keys() >= {"precision", "digest"}:
        summary = "The model's precision differs, and each precision has its own digest and bits"
    yield Difference("model", summary, sides)


def _settings(old: Receipt, new: Receipt) -> Iterator[Difference]:
    sides = _filled(old.settings, SETTING_FIELDS), _filled(new.settings, SETTING_FIELDS)
    return _plain_differences(*sides, list(SETTING_FIELDS), "settings.", "The setting {} differs")


def _prompt(old: Receipt, new: Receipt, spellers: Spellers) -> Iterator[Difference]:
    if old.prompt == new.prompt:
        return
    summary = f"The prompt differs from token {shared_start(old.prompt, new.prompt)} on"
    first, second = (spellers.spell(side.model, side.prompt) for side in (old, new))
    if first is None or second is None:
        summary += " (as ids: for text, load its model once, or give it with model= or --model)"
    elif first == second:
        summary += _SAME_TEXT
    else:
        yield Difference("prompt", summary, contrasted_texts(first, second))
        return
    yield Difference("prompt", summary, contrasted_values(old.prompt, new.prompt))


def _reply(old: Receipt, new: Receipt) -> Iterator[Difference]:
    summary = f"The reply differs from token {shared_start(old.tokens, new.tokens)} on"
    if old.text != new.text and old.tokens != new.tokens:
        yield Difference("tokens", summary, contrasted_values(old.text, new.text))
    elif old.text != new.text:
        yield Difference("text", "The reply has the same tokens, but other text", contrasted_values(old.text, new.text))
    elif old.tokens != new.tokens:
        yield Difference("tokens", summary + _SAME_TEXT, contrasted_values(old.tokens, new.tokens))


def _masks(old: Receipt, new: Receipt) -> Iterator[Difference]:
    """Only where nothing else accounts for them: another constraint, vocabulary or earlier token brings others."""
    if any(old.settings.get(name) != new.settings.get(name) for name in CONSTRAINTS):
        return
    if old.masks is None or new.masks is None:
        if old.masks != new.masks:
            yield Difference("masks", "Only one of the receipts has masks")
        return
    if old.masks.library != new.masks.library:
        sides = contrasted_values(old.masks.library, new.masks.library)
        yield Difference("masks.library", "The library that made the masks differs", sides)
    if old.model.digest == new.model.digest and old.masks != new.masks:
        count = shared_start(old.tokens, new.tokens) + 1  # with that of the first token to differ
        pairs = islice(zip(_unpacked(old.masks, "old"), _unpacked(new.masks, "new"), strict=False), count)
        if (index := next((index for index, (a, b) in enumerate(pairs) if a != b), None)) is not None:
            yield Difference("masks", f"The constraint allows other choices for token {index} of the reply")


def _unpacked(masks: Masks, side: str) -> Iterator[bytes]:
    try:
        yield from masks.unpacked(masks.size())
    except ValueError as error:
        raise ReceiptError(f"the {side} receipt is not valid: {error}") from None


def _request(side: Receipt) -> tuple[Any, ...]:
    """What the chain starts from."""
    return side.model.digest, _filled(side.settings, SETTING_FIELDS), side.context, side.prompt


def _chain(old: Receipt, new: Receipt, *, has_other_masks: bool) -> Iterator[Difference]:
    """Each link covers all before it, so it shows the logits only where the requests are the same."""
    if _request(old) != _request(new):
        return
    links, tokens = shared_start(old.chain, new.chain), shared_start(old.tokens, new.tokens)
    if not links:
        yield Difference("chain", f"The chains start otherwise for the same request, {_UNTRUE}")
    elif has_other_masks:
        return
    elif links <= tokens:
        yield Difference(
            "chain", f"The logits of token {links - 1} of the reply differ for the same request, {_UNTRUE}"
        )
    elif tokens < min(len(old.tokens), len(new.tokens)):
        yield Difference("chain", f"The same request cannot give both replies, {_UNTRUE}")
