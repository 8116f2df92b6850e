"""A verdict as JSON data. docs/receipts.md lists the fields."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from ..decoding.generation import Generation
from ..decoding.settings import Settings
from ..formats.receipt import Receipt, ReceiptError, UncheckedReceiptError
from ..identity import as_path
from ..model import Model
from ..results.line import Json
from ..text.reply import Reply
from .spelling import Spelled, control_tokens, spelled

KINDS = ("valid", "unchecked", "invalid")  # from the best to the worst


def confirmed(model: Model, result: Generation, not_checked: Collection[str]) -> Json:
    identity, receipt = model.identity, result.receipt
    verdict: Json = {"valid": True, "verdict": "valid", "model": identity.origin, "tokens": len(result.tokens)}
    verdict |= {"digest": result.digest, "model_digest": model.full_digest}
    if identity.is_fetched:  # anyone can add a commit to a hub repository, as a pull request
        verdict["revision"] = identity.revision
    if identity.adapter and identity.file is None:
        verdict["adapter"] = str(identity.adapter) if identity.adapter.revision else as_path(identity.adapter.name)
    verdict |= identity.choices
    if model.full_digest != model.digest:
        verdict["amended"] = True
    verdict |= {"prompt": receipt["prompt"], "reply": result.tokens}
    if model.tokenizer.assets.tokenizer_json is not None:
        verdict |= _texts(model, result)
    verdict |= {"finish_reason": result.finish_reason, "settings": _steering(model, receipt)}
    return verdict | {"not_checked": sorted(not_checked)}


def refused(error: ReceiptError, receipt: Receipt | None, model: Model | None) -> Json:
    """With the model and the prompt that the receipt claims, if it could be read."""
    kind = "unchecked" if isinstance(error, UncheckedReceiptError) else "invalid"
    verdict: Json = {"valid": False, "verdict": kind, "error": str(error), "index": error.index}
    if receipt is None:
        return verdict
    verdict |= {"model_digest": receipt.model.digest, "prompt": receipt.prompt}
    is_its_own = model is not None and model.digest == receipt.model.digest
    if model and is_its_own and all(0 <= token < model.config.vocab for token in receipt.prompt):
        with suppress(MemoryError, ValueError):  # the ids stay
            verdict |= _text_fields({"prompt": spelled(model.tokenizer, receipt.prompt)}, model)
    return verdict


def overall(verdicts: Sequence[Json]) -> Json:
    """One for several replies: the first of the worst, with all of them."""
    if len(verdicts) == 1:
        return verdicts[0]
    worst = max(verdicts, key=lambda verdict: KINDS.index(verdict["verdict"]))
    not_checked = sorted({path for verdict in verdicts for path in verdict.get("not_checked", ())})
    return worst | ({"not_checked": not_checked} if worst["valid"] else {}) | {"verdicts": list(verdicts)}


def _steering(model: Model, receipt: Json) -> Json:
    """The settings that are not at their defaults. A chat also stops at the end of a turn by default."""
    settings, usual = receipt["settings"], Settings().to_stored()
    own, stops = set(model.config.stop_tokens), set(settings["stop_tokens"])
    with suppress(ValueError):  # its chat template may be broken
        stops -= set(model.tokenizer.turn_end_tokens) - own
    usual["stop_tokens"] = settings["stop_tokens"] if stops == own else None
    steering = {name: value for name, value in settings.items() if value != usual.get(name)}
    return steering | ({"context": receipt["context"]} if "context" in receipt else {})


def _texts(model: Model, result: Generation) -> Json:
    tokenizer, prompt, settings = model.tokenizer, result.receipt["prompt"], result.receipt["settings"]
    ends_on_stop_token = bool(result.tokens) and result.tokens[-1] in settings["stop_tokens"]
    spoken = result.tokens[:-1] if ends_on_stop_token else result.tokens
    reply = spelled(tokenizer, spoken, prompt).narrowed_to(result.text)
    fields = _text_fields({"prompt": spelled(tokenizer, prompt), "reply": reply}, model)
    # A receipt chooses its own rules of text, so its maker might choose those that hide some.
    today, _ = Reply(tokenizer, Settings(**settings | {"stop": tuple(settings["stop"])}).stops, prompt).final(spoken)
    return fields | ({"reply_today": today} if today.lstrip(" ") != result.text.lstrip(" ") else {})


def _text_fields(texts: dict[str, Spelled], model: Model) -> Json:
    fields: Json = {name: text.text for name, text in texts.items()}
    fields |= {f"{name}_controls": list(map(list, text.controls)) for name, text in texts.items()}
    plain = "\0".join(run for text in texts.values() for run, token in text.runs() if token is None)
    imitated = sorted(spelling for spelling in control_tokens(model.tokenizer).values() if spelling in plain)
    return fields | ({"imitated_controls": imitated} if imitated else {})
