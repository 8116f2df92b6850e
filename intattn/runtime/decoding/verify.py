"""Checking a receipt by one prefill."""

from ..formats.chain import first_link, next_link
from ..formats.receipt import Receipt, ReceiptError
from .generation import Generation
from .request import Intake
from .transcript import Transcript


def verify(intake: Intake, receipt: Receipt) -> Generation:
    runner, identity, tokens = intake.runner, intake.identity, receipt.tokens
    if receipt.model.weights != identity.weights:
        raise ReceiptError(
            f"receipt is for another model: it names {receipt.model.weights} weights, "
            f"but {identity.name} has {identity.weights} (weights= or --weights chooses them)"
        )
    if receipt.model.digest != identity.digest:
        raise ReceiptError(
            f"receipt is for another model: {receipt.model.name!r:.80} with digest {receipt.model.digest!r:.80}, "
            f"but {identity.name} has digest {identity.digest}"
        )
    try:
        request = intake.from_receipt(receipt)
        ids = runner.checked_ids(request.prompt + tokens, "tokens", context=request.context)
    except (TypeError, ValueError) as error:
        raise ReceiptError(f"receipt is not valid: {error}") from None
    link = first_link(identity, request.settings.to_stored(), receipt.context, request.prompt)
    if link.hex() != receipt.chain[0]:
        raise ReceiptError("receipt's prompt, context, settings or seed are not those that its chain starts from")

    transcript = Transcript(intake, request)
    rows = runner.logit_rows(ids[:-1], len(request.prompt) - 1)
    for index, claimed in enumerate(tokens):
        if transcript.result is not None:
            raise ReceiptError(f"output token {index} differs: the request ends before it", index)
        token = transcript.advance(next(rows))
        if token != claimed:
            raise ReceiptError(f"output token {index} differs: receipt has {claimed}, the model gives {token}", index)
        link = next_link(link, transcript.logits_hashes[-1], token)
        if link.hex() != receipt.chain[index + 1]:
            raise ReceiptError(f"output token {index} differs in its digest: the logits are not the model's", index)

    result = transcript.result
    if result is None:
        raise ReceiptError(f"output token {len(tokens)} is missing: the request goes on past the receipt", len(tokens))
    if result.digest != receipt.chain[-1]:
        raise ReceiptError("receipt names a context that does not decide its result")
    for name in ("text", "finish_reason"):
        if getattr(receipt, name) != getattr(result, name):
            raise ReceiptError(f"receipt's {name} is not what its tokens give")
    return result
