"""The one checker: from a saved reply to its verdict. docs/receipts.md says what each verdict means."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..decoding.batch import Batch
from ..decoding.constraint import library_version
from ..decoding.scores import MAX_TOP_LOGPROBS
from ..decoding.stream import Pending
from ..formats.receipt import Receipt, ReceiptError, UncheckedReceiptError, read
from ..identity import Identity
from ..model import Model
from ..results.line import Json
from . import verdicts
from .claims import Proof, check_envelope, check_reply, usage_of
from .saved import Found, Saved
from .shown import Shown

ModelFinder = Callable[[Identity], Model]


class Audit:
    """One reply. `start` puts its work in a batch, so that a server can run it beside other requests."""

    def __init__(self, found: Found) -> None:
        self._found, self._shown = found, Shown(found)
        self._receipt: Receipt | None = None
        self._model: Model | None = None
        self._pending: list[Pending[Any]] = []
        self._fault: ReceiptError | None = None

    def start(self, model_for: ModelFinder, batch: Batch | None = None) -> list[Pending[Any]]:
        """`model_for` may raise. The batch is its model's, and is a new one unless given."""
        with self._keeping_faults():
            stored = self._found.receipt
            if isinstance(stored, ReceiptError):
                raise stored
            if not isinstance(stored, dict):
                raise ReceiptError(f"a receipt is a JSON object, not a {type(stored).__name__}")
            self._receipt = receipt = read(stored)
            self._model = model = model_for(receipt.model)
            model.check_export()
            batch = model.batch() if batch is None else batch
            top = MAX_TOP_LOGPROBS if self._shown.width else 0
            self._pending.append(batch.add_verify(stored, logprobs=self._shown.has_logprobs, top_logprobs=top))
            if self._shown.scores_prompt(len(receipt.tokens)):
                self._pending.append(batch.add_score(receipt.prompt, top_logprobs=top, prefix_cache=False))
        return self._pending

    def proof(self) -> Proof | None:
        """None if the receipt is not confirmed. It runs the batch unless the work has ended or failed."""
        with self._keeping_faults():
            if error := self._fault or next((part.error for part in self._pending if part.error), None):
                raise error
            assert self._model is not None
            result, *prompt = (part.wait() for part in self._pending)
            return Proof(self._model, result, prompt[0] if prompt else None)
        return None

    def verdict(self, envelope: Json | None = None, position: int | None = None, usage: Json | None = None) -> Json:
        """A choice has the rest of its answer, its position in it, and the true usage if that is known."""
        with self._keeping_faults():
            if (proof := self.proof()) and self._receipt:
                not_checked = _unproven(self._receipt, proof.model) | check_reply(self._shown, proof, position)
                if envelope is not None:
                    not_checked |= check_envelope(envelope, self._shown, proof.model, usage)
                return verdicts.confirmed(proof.model, proof.result, not_checked)
        assert self._fault is not None
        return verdicts.refused(self._fault, self._receipt, self._model)

    @contextmanager
    def _keeping_faults(self) -> Iterator[None]:
        """Only a ReceiptError speaks against a receipt. Whatever else stops the checker leaves it unchecked."""
        try:
            yield
        except ReceiptError as error:
            self._fault = error
        except MemoryError as error:
            self._fault = UncheckedReceiptError(f"out of memory: {error}".removesuffix(": "))
        except RecursionError:
            self._fault = UncheckedReceiptError("it is nested too deeply to be checked")
        except (OSError, ValueError) as error:
            self._fault = UncheckedReceiptError(str(error))


def judge(saved: Saved, model_for: ModelFinder) -> list[Json]:
    """A verdict for each reply."""
    audits = list(map(Audit, saved.replies))
    for audit in audits:
        audit.start(model_for)
        audit.proof()  # now, so that only one holds pages
    return conclude(saved, audits)


def conclude(saved: Saved, audits: Sequence[Audit]) -> list[Json]:
    """The verdicts, once the audit of each reply has started."""
    if saved.envelope is None:
        return [audit.verdict() for audit in audits]
    results = [proof.result for audit in audits if (proof := audit.proof())]
    is_whole = [found.holder.get("index") for found in saved.replies] == list(range(len(results)))
    usage = usage_of(results) if is_whole else None
    return [audit.verdict(saved.envelope, position, usage) for position, audit in enumerate(audits)]


def check_digest(model: Model, expected: str) -> None:
    """Of a model that has a receipt's digest, where that of the receipt agrees with `expected`."""
    origin = model.identity.origin
    if expected == model.digest != model.full_digest:
        raise UncheckedReceiptError(
            f"{origin} has amendments to its tokenizer, which can change any text and which the digest {expected} "
            "leaves out: ask the model's owner for its full digest, which `intattn info MODELFILE` and "
            "`model.full_digest` give"
        )
    if expected != model.full_digest:
        raise UncheckedReceiptError(
            f"{origin} has the receipt's weights, but not the tokenizer's amendments that the digest {expected} "
            "covers: --model gives another place to find the model"
        )


def _unproven(receipt: Receipt, model: Model) -> set[str]:
    """The receipt's fields that its chain leaves out, unless they are known to be true."""
    named, own = receipt.model, model.identity
    is_fetched_adapter = own.file is None and own.adapter is not None and own.adapter.revision is not None
    doubts = {
        "model.name": not (own.is_fetched and named.name == own.name),
        "model.revision": named.revision is not None and not (own.is_fetched and named.revision == own.revision),
        "model.adapter": named.adapter is not None and not (is_fetched_adapter and named.adapter == own.adapter),
        "masks.library": receipt.masks is not None and receipt.masks.library != library_version(),
        "reading": receipt.reading is not None,
    }
    return {f"receipt.{name}" for name, is_doubtful in doubts.items() if is_doubtful}
