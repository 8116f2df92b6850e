"""A saved result, taken apart into its replies."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..formats.receipt import ReceiptError, UncheckedReceiptError
from ..results.line import Json


class Value(NamedTuple):
    """One JSON value of a file."""

    place: str
    content: Any  # or the ReceiptError that says why there is none. None marks the end of a stream


class Found(NamedTuple):
    """One reply."""

    place: str
    receipt: Any  # or the ReceiptError that says why there is none
    holder: Json  # what is shown beside the receipt: a result of `generate`, a choice or a response
    events: Sequence[Json] = ()  # those that built a response


class Saved(NamedTuple):
    replies: list[Found]
    envelope: Json | None = None  # what is shown around choices


def fault(place: str, error: ReceiptError) -> Saved:
    return Saved([Found(place, error, {})])


def choices_of(content: Any) -> list[Json] | None:
    """None if it is no answer or chunk that holds choices."""
    if not isinstance(content, dict) or "format" in content or not isinstance(choices := content.get("choices"), list):
        return None
    return choices if all(isinstance(choice, dict) for choice in choices) else None


def whole_result(value: Value) -> Saved:
    place, content = value
    if isinstance(content, ReceiptError):
        return fault(place, content)
    if not isinstance(content, dict):
        return fault(place, ReceiptError(f"{place} must be a JSON object, not a {type(content).__name__}"))
    if choices := choices_of(content):
        replies = [reply_in(choice, f"{place}, choice {number}") for number, choice in enumerate(choices)]
        return Saved(replies, {name: field for name, field in content.items() if name != "choices"})
    if "format" not in content and content.keys() & {"receipt", "digest", "line", "choices", "error"}:
        return Saved([reply_in(content, place)])
    return Saved([Found(place, content, {})])


def reply_in(result: Json, place: str) -> Found:
    if result.get("receipt") is not None:
        return Found(place, result["receipt"], {name: field for name, field in result.items() if name != "receipt"})
    if result.get("error") is not None:
        cause = f"its request failed, so it has no receipt: {result['error']!s:.200}"
    elif result.get("digest") is None:
        cause = 'it has no receipt: it is cut short, or was not asked for with "receipt": true'
    else:
        cause = 'it is a result with no receipt: ask for one with "receipt": true'
    return Found(place, UncheckedReceiptError(cause), result)


def with_receipts_attached(results: Iterable[Saved]) -> Iterator[Saved]:
    """`generate --json --receipt` writes a result and then its receipt, apart."""
    waiting: Found | None = None
    for saved in results:
        found = saved.replies[0]
        if (
            waiting
            and saved.envelope is None
            and not found.holder
            and _ends_on(found.receipt, waiting.holder["digest"])
        ):
            saved = Saved([waiting._replace(receipt=found.receipt)])
        elif waiting:
            yield Saved([waiting])
        lacks_receipt = isinstance(saved.replies[0].receipt, ReceiptError) and "digest" in found.holder
        waiting = found if lacks_receipt and saved.envelope is None else None
        if not waiting:
            yield saved
    yield from [Saved([waiting])] if waiting else []


def _ends_on(receipt: Any, digest: Any) -> bool:
    return isinstance(receipt, dict) and isinstance(chain := receipt.get("chain"), list) and chain[-1:] == [digest]
