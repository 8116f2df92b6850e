"""Checking a receipt by one prefill."""

from collections.abc import Iterator
from contextlib import closing, suppress

from ...backend import Array
from ..formats.chain import first_link
from ..formats.masks import Masks
from ..formats.receipt import OtherModelError, Receipt, ReceiptError, UncheckedReceiptError
from ..identity import Identity
from ..text.quoting import contrast, quoted
from .constraint import ConstraintError, ExhaustedError, library_version
from .generation import Generation
from .guide import Guide
from .request import Intake
from .scores import Scores
from .settings import Settings
from .transcript import Transcript


def verify(intake: Intake, receipt: Receipt) -> Generation:
    check = Check(intake, receipt)
    if receipt.tokens:
        for row in intake.runner.logit_rows(check.tokens[:-1], check.first - 1):
            check.take(row)
    return check.finish()


class Check:
    """Takes the logits that lead to each of `tokens[first:]`, and raises ReceiptError at the first fault."""

    def __init__(self, intake: Intake, receipt: Receipt, scores: Scores | None = None) -> None:
        check_model(receipt.model, intake.identity)
        try:
            request = intake.from_receipt(receipt)
            self.tokens = intake.runner.checked_ids(request.prompt + receipt.tokens, "tokens", context=request.context)
        except (TypeError, ValueError) as error:
            raise ReceiptError(f"receipt is not valid: {error}") from None
        self._link = first_link(intake.identity, request.settings.to_stored(), receipt.context, request.prompt)
        if self._link.hex() != receipt.chain[0]:
            raise ReceiptError("receipt's prompt, context, settings or seed are not those that its chain starts from")
        if (receipt.masks is not None) != request.settings.has_masks:
            raise ReceiptError("receipt must have masks if it has a constraint or a thinking budget, and not otherwise")
        self._masks = _CarriedMasks(receipt.masks, receipt.tokens, intake, request.settings) if receipt.masks else None
        self._intake, self._receipt, self.first = intake, receipt, len(request.prompt)
        self._transcript = Transcript(intake, request, self._masks, scores)

    def take(self, logits: Array) -> None:
        index = len(self._transcript.tokens)
        if self._transcript.result is not None:
            raise ReceiptError(f"output token {index} differs: the request ends before it", index)
        token, claimed = self._transcript.advance(logits), self._receipt.tokens[index]
        if token != claimed:
            has, gives = self._described(claimed), self._described(token)
            raise ReceiptError(f"output token {index} differs: receipt has {has}, the model gives {gives}", index)
        self._link = self._transcript.link_after(self._link, index)
        if self._link.hex() != self._receipt.chain[index + 1]:
            cause = "the logits or the mask are not the model's" if self._masks else "the logits are not the model's"
            raise ReceiptError(f"output token {index} differs in its digest: {cause}", index)

    def finish(self) -> Generation:
        result, count = self._transcript.result, len(self._receipt.tokens)
        if result is None:
            raise ReceiptError(f"output token {count} is missing: the request goes on past the receipt", count)
        if result.digest != self._receipt.chain[-1]:
            raise ReceiptError("receipt names a context or a tag that does not decide its result")
        for name in ("text", "finish_reason"):
            if getattr(self._receipt, name) != getattr(result, name):
                has, gives = contrast(getattr(self._receipt, name), getattr(result, name))
                raise ReceiptError(f"receipt's {name} is not what its tokens give: it has {has}, but they give {gives}")
        if self._masks:
            self._masks.finish()
        return result

    def _described(self, token: int) -> str:
        data = self._intake.token_bytes(token)
        return f"{token} ({quoted(data.decode(errors='replace'))})" if data else str(token)


def check_model(named: Identity, identity: Identity) -> None:
    if named.weights != identity.weights:
        raise OtherModelError(
            f"receipt is for another model: it names {named.weights} weights, "
            f"but {identity.origin} has {identity.weights} (weights= or --weights chooses them)"
        )
    if named.precision != identity.precision:
        raise OtherModelError(
            f"receipt is for another model: it names the precision {named.precision}, "
            f"but {identity.origin} is loaded at {identity.precision} (precision= or --precision chooses it)"
        )
    if named.digest != identity.digest:
        raise OtherModelError(
            f"receipt is for another model: {named.name!r:.80} with digest {named.digest!r:.80}, "
            f"but {identity.origin} has digest {identity.full_digest}"
        )


class _CarriedMasks:
    """Gives a receipt's masks. They follow from its tokens alone, so they are compared at once, outside any batch."""

    def __init__(self, carried: Masks, tokens: list[int], intake: Intake, settings: Settings) -> None:
        self._library, self._vocab = carried.library, intake.config.vocab
        self._carried = carried.unpacked(size := -(-self._vocab // 8))
        self._doubt: tuple[str, int | None] | None = None
        self._fault: ReceiptError | None = None  # raised in its turn, since an earlier token may be at fault too
        self.masks: list[bytes] = []
        self.first_tightened = 0 if carried.tightened else None
        try:
            own = Guide(intake.compiler, settings, tightens=carried.tightened)
        except (MemoryError, ValueError) as error:
            self._disagree(error, str(error), None)
        else:
            with closing(own), suppress(ValueError):  # malformed masks are reported in their turn too
                self._compare(own, carried.unpacked(size), tokens)
        if self._fault and self._fault.index is None:
            raise self._fault

    def next_mask(self) -> bytes:
        index, mask = len(self.masks), self._next_carried()
        if not 0 < int.from_bytes(mask, "little") < 1 << self._vocab:
            raise ReceiptError(f"the mask of output token {index} allows no token, or an unknown one", index)
        if self._fault and self._fault.index == index:
            raise self._fault
        self.masks.append(mask)
        return mask

    def consume(self, token: int) -> None:
        """The transcript's check compares it with the receipt's."""

    def finish(self) -> None:
        self._next_carried()  # which checks that they end here
        if self._doubt:
            cause, index = self._doubt
            raise UncheckedReceiptError(
                f"the receipt's tokens and text are true under the masks that it carries, but {library_version()} "
                f"cannot confirm that these are its constraint's ({cause}); it names {self._library!r:.40}",
                index,
            )

    def _compare(self, own: Guide, carried: Iterator[bytes], tokens: list[int]) -> None:
        for index, mask in zip(range(len(tokens)), carried, strict=False):
            try:
                if index:
                    own.consume(tokens[index - 1])
                if own.next_mask() != mask:
                    raise ConstraintError("the constraint gives another")
            except (ExhaustedError, MemoryError) as error:
                return self._disagree(error, f"it ran out at output token {index}: {error}", index)
            except ValueError as error:
                return self._disagree(error, f"the mask of output token {index} differs: {error}", index)

    def _next_carried(self) -> bytes:
        try:
            return next(self._carried, b"")
        except ValueError as error:
            raise ReceiptError(f"receipt is not valid: {error}") from None

    def _disagree(self, error: Exception, cause: str, index: int | None) -> None:
        if self._library == library_version() and not isinstance(error, ExhaustedError | MemoryError):
            self._fault = ReceiptError(f"receipt is not valid: {cause}", index)
        else:
            self._doubt = cause, index
