"""/v1/embeddings and /v1/rerank"""

import base64
import json
import secrets
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from ..files import checked_text
from ..runtime.encoder import Encoder
from .encoding import Turns
from .errors import ApiError
from .fields import Count, Fields, Json

MAX_TEXTS = 2048  # in a request, as OpenAI has it
MAX_TEXT_CHARACTERS = 1 << 18  # one with no break is tokenized whole, which stops every thread
MAX_SHARED_CHARACTERS = 1 << 14  # of a query or a prompt, whose cost comes again with each text
# A turn ends at any of these. Others wait that long, and so does the work of a client that has left.
TURN_TEXTS, TURN_TOKENS, TURN_CHARACTERS = 64, 2048, 1 << 16


class EncoderBody(Fields):
    """Lists are left as they come, since pydantic would list the faults of millions of items."""

    model: str | None = None
    user: Any = None  # changes no result


class EmbeddingsBody(EncoderBody):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    # Ours.
    prompt: str | None = None
    prompt_name: str | None = None


class RerankBody(EncoderBody):
    query: str
    documents: Any
    top_n: Count | None = None
    return_documents: bool = False


def embeddings(encoder: Encoder, body: EmbeddingsBody) -> Turns:
    texts = _inputs(body.input)
    if body.dimensions not in (None, encoder.dimensions):
        message = f"dimensions must be the model's own, {encoder.dimensions}, or be left out"
        raise ApiError(400, message, param="dimensions", code="invalid_value")
    _text(body.prompt or "", "prompt", MAX_SHARED_CHARACTERS)
    prompt: Json = {"prompt": body.prompt, "prompt_name": body.prompt_name}
    entries: list[str] = []
    tokens = 0
    for part, cut, count in _parts(encoder, texts, prompt):
        for vector, is_cut in zip(encoder.embed(part, **prompt), cut, strict=True):
            spelled = vector.tolist() if body.encoding_format == "float" else _base64(vector)
            entry = {"object": "embedding", "index": len(entries), "embedding": spelled, "truncated": is_cut}
            entries.append(json.dumps(entry))  # one call for them all would hold the GIL, and so stop every thread
        tokens += count
        if len(entries) < len(texts):
            yield None
    head = json.dumps({"object": "list"} | _envelope(encoder, tokens))
    yield f'{head.removesuffix("}")}, "data": [{", ".join(entries)}]}}'


def rerank(encoder: Encoder, body: RerankBody) -> Turns:
    query, texts = _text(body.query, "query", MAX_SHARED_CHARACTERS), _documents(body.documents)
    results: list[Json] = []
    tokens = 0
    for part, cut, count in _parts(encoder, texts, {"query": query}):
        for text, score, is_cut in zip(part, encoder.rank(query, part).tolist(), cut, strict=True):
            document = {"document": {"text": text}} if body.return_documents else {}
            results.append({"index": len(results), "relevance_score": score, "truncated": is_cut} | document)
        tokens += count
        if len(results) < len(texts):
            yield None
    results.sort(key=lambda result: (-result["relevance_score"], result["index"]))
    head = {"id": "rerank-" + secrets.token_hex(12)} | _envelope(encoder, tokens)
    yield json.dumps(head | {"results": results[: body.top_n]})


def _parts(encoder: Encoder, texts: list[str], options: Json) -> Iterator[tuple[list[str], list[bool], int]]:
    """Each turn's texts, whether each is cut, and the count of their tokens."""
    for span, _ in _runs(list(map(len, texts)), TURN_CHARACTERS):
        group = texts[span]
        read = encoder.tokenize(group, **options)
        for part, tokens in _runs([len(each.tokens) for each in read], TURN_TOKENS):
            yield group[part], [each.truncated for each in read[part]], tokens


def _runs(sizes: list[int], enough: int) -> Iterator[tuple[slice, int]]:
    """Each with its total size."""
    start, total = 0, 0
    for end, size in enumerate(sizes, 1):
        total += size
        if total >= enough or end in (start + TURN_TEXTS, len(sizes)):
            yield slice(start, end), total
            start, total = end, 0


def _inputs(given: Any) -> list[str]:
    if isinstance(given, str):
        return [_text(given, "input")]
    if not (isinstance(given, list) and given):
        raise ApiError(400, "input must be a text, or a list of at least one", param="input", code="invalid_value")
    if type(given[0]) in (int, list):
        message = (
            "input must be text: token ids are refused, since a client's are seldom this model's. "
            "In LangChain's OpenAIEmbeddings, check_embedding_ctx_length=False sends text"
        )
        raise ApiError(400, message, param="input", code="invalid_value")
    _check_count(given, "input")
    return [_text(text, f"input[{index}]") for index, text in enumerate(given)]


def _documents(given: Any) -> list[str]:
    if not isinstance(given, list):
        message = 'documents must be a list of texts, or of objects with a "text"'
        raise ApiError(400, message, param="documents", code="invalid_value")
    _check_count(given, "documents")
    return [
        _text(document.get("text"), f"documents[{index}].text")
        if isinstance(document, dict)
        else _text(document, f"documents[{index}]")
        for index, document in enumerate(given)
    ]


def _check_count(texts: list[Any], field: str) -> None:
    if len(texts) > MAX_TEXTS:
        raise ApiError(413, f"{field} has {len(texts)} texts, past the limit of {MAX_TEXTS}", param=field)


def _text(given: Any, field: str, limit: int = MAX_TEXT_CHARACTERS) -> str:
    text = checked_text(given, field)
    if len(text) > limit:
        raise ApiError(413, f"{field} has {len(text)} characters, past the limit of {limit}", param=field)
    return text


def _base64(vector: np.ndarray) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


def _envelope(encoder: Encoder, tokens: int) -> Json:
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"model": encoder.name, "system_fingerprint": encoder.digest, "usage": usage}
