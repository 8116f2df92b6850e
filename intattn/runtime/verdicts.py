"""What `intattn verify` and the server say of a receipt, as JSON data. docs/receipts.md lists the fields."""

from typing import Any

from .decoding.generation import Generation
from .formats.receipt import ReceiptError, UncheckedReceiptError
from .model import Model


def prompt_text(model: Model, ids: list[int]) -> str | list[int]:
    """The ids stay if the model has no tokenizer, or they are not its own."""
    try:
        return model.decode(ids)
    except ValueError:
        return ids


def confirmed(model: Model, result: Generation) -> dict[str, Any]:
    verdict: dict[str, Any] = {"valid": True, "verdict": "valid", "model": model.name, "tokens": len(result.tokens)}
    verdict |= {
        "digest": result.digest,
        "model_digest": model.digest,
        "prompt": prompt_text(model, result.receipt["prompt"]),
    }
    if model.adapter:
        verdict["adapter"] = str(model.adapter)
    return verdict | ({"weights": model.weights} if model.weights != "int8" else {})


def refused(error: ReceiptError) -> dict[str, Any]:
    kind = "unchecked" if isinstance(error, UncheckedReceiptError) else "invalid"
    return {"valid": False, "verdict": kind, "error": str(error), "index": error.index}
