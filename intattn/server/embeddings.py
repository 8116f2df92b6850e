"""/v1/embeddings, /v1/rerank and /v1/classify"""

import base64
import json
import secrets
import time
from collections.abc import Callable, Iterator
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


class InputBody(EncoderBody):
    input: Any
    # Ours.
    prompt: str | None = None
    prompt_name: str | None = None


class EmbeddingsBody(InputBody):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None


class ClassifyBody(InputBody):
    query: str | None = None


class RerankBody(EncoderBody):
    query: str
    documents: Any
    top_n: Count | None = None
    return_documents: bool = False


def embeddings(encoder: Encoder, body: EmbeddingsBody) -> Turns:
    if (body.dimensions or 0) > encoder.dimensions:
        message = f"dimensions must be at most the model's own, {encoder.dimensions}"
        raise ApiError(400, message, param="dimensions", code="invalid_value")

    def entries(texts: list[str], **reading: Any) -> Iterator[Json]:
        for vector in encoder.embed(texts, dimensions=body.dimensions, **reading):
            spelled = vector.tolist() if body.encoding_format == "float" else _base64(vector)
            yield {"object": "embedding", "embedding": spelled}

    yield from _listing(encoder, body, {}, entries, {})


def classify(encoder: Encoder, body: ClassifyBody) -> Turns:
    """In the shape that vLLM and SGLang give."""
    labels, query = encoder.labels, body.query and _text(body.query, "query", MAX_SHARED_CHARACTERS)

    def entries(texts: list[str], **reading: Any) -> Iterator[Json]:
        for row in encoder.classify(texts, **reading):
            yield {"label": labels[row.argmax()], "probs": row.tolist(), "num_classes": len(labels)}

    head = {"id": "classify-" + secrets.token_hex(12), "created": int(time.time()), "labels": labels}
    yield from _listing(encoder, body, {"query": query}, entries, head)


def _listing(
    encoder: Encoder, body: InputBody, reading: Json, entries: Callable[..., Iterator[Json]], head: Json
) -> Turns:
    """An answer with an entry for each text of the input."""
    texts = _inputs(body.input)
    _text(body.prompt or "", "prompt", MAX_SHARED_CHARACTERS)
    reading = reading | {"prompt": body.prompt, "prompt_name": body.prompt_name}
    written: list[str] = []  # one call for them all would hold the GIL, and so stop every thread
    tokens = 0
    for part, cut, count in _parts(encoder, texts, reading):
        for entry, is_cut in zip(entries(part, **reading), cut, strict=True):
            written.append(json.dumps({"index": len(written)} | entry | {"truncated": is_cut}))
        tokens += count
        if len(written) < len(texts):
            yield None
    start = json.dumps({"object": "list"} | head | _envelope(encoder, tokens))
    yield f'{start.removesuffix("}")}, "data": [{", ".join(written)}]}}'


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
