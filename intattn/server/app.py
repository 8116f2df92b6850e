"""The routes."""

import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, closing
from functools import partial
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from ..runtime.encoder import Encoder
from ..runtime.model import Model
from .bodies import InFlight
from .catalog import Catalog, Task
from .chat import Chat, ChatBody
from .completions import Completion, CompletionBody
from .embeddings import ClassifyBody, EmbeddingsBody, EncoderBody, RerankBody, classify, embeddings, rerank
from .encoding import Encoding, Turns
from .errors import REQUEST_FAULTS, ApiError, refusal
from .exchange import Exchange
from .fields import Fields, Json, Sampling
from .guards import Policy, json_response
from .lanes import Lanes
from .message_input import MessageBody
from .messages import Message, count_tokens
from .observing import Metrics, Observer
from .queueing import Queue
from .response_input import ResponseBody
from .responses import Response as ResponseExchange
from .service import Service, Streamed

F = TypeVar("F", bound=Fields)

_ANTHROPIC = "/v1/messages"
_GENERATING: dict[str, tuple[type[Sampling], Callable[[Model, Any], Exchange]]] = {
    "/v1/chat/completions": (ChatBody, Chat),
    "/v1/completions": (CompletionBody, Completion),
    "/v1/responses": (ResponseBody, ResponseExchange),
    _ANTHROPIC: (MessageBody, Message),
}
_ENCODING: dict[str, tuple[Task, type[EncoderBody], Callable[[Encoder, Any], Turns]]] = {
    "/v1/embeddings": ("embed", EmbeddingsBody, embeddings),
    "/v1/rerank": ("rerank", RerankBody, rerank),
    "/v2/rerank": ("rerank", RerankBody, rerank),
    "/v1/classify": ("classify", ClassifyBody, classify),
}

Route = Callable[[Request], Awaitable[Response]]


def create_app(models: Sequence[Model | Encoder], policy: Policy) -> FastAPI:
    """Only the first of the models may be a language model."""
    queue = Queue(policy.max_queue)
    metrics = Metrics(queue)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[Json]:
        with ExitStack() as stack:
            lanes = stack.enter_context(closing(Lanes()))
            state: Json = {"lanes": lanes, "encoding": stack.enter_context(closing(Encoding(queue)))}
            if isinstance(models[0], Model):
                state["service"] = stack.enter_context(
                    closing(Service(models[0], policy.batch_size, queue, lanes, metrics))
                )
            yield state

    async def check_host(request: Request) -> None:
        policy.check_host(request)

    async def health() -> Response:
        return json_response({"status": "ok", "queued": queue.length})

    app = FastAPI(lifespan=lifespan, openapi_url=None, dependencies=[Depends(check_host)])
    app.state.queue = queue
    app.get("/health")(health)
    app.include_router(_api(Catalog(models, policy.aliases), policy, metrics))
    for kind in (ApiError, HTTPException, *REQUEST_FAULTS):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(InFlight)
    if policy.origins:
        allowed = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"], "expose_headers": ["Retry-After"]}
        app.add_middleware(CORSMiddleware, allow_origins=policy.origins, **allowed)  # type: ignore[arg-type]
    app.add_middleware(Observer, metrics=metrics)
    return app


def _api(catalog: Catalog, policy: Policy, metrics: Metrics) -> APIRouter:
    async def check_key(request: Request) -> None:
        request.state.owner = policy.owner_of(request)
        request.state.record.key = request.state.owner.number

    async def read_for(task: Task, fields: type[F], request: Request) -> F:
        def checked(body: Json) -> F:
            catalog.first(task)  # only now, since a client that is still sending might not get the refusal
            return fields.model_validate(body)

        return await request.state.upload.parsed(request, checked)

    def generating(fields: type[Sampling], begin: Callable[[Model, Any], Exchange]) -> Route:
        async def route(request: Request) -> Response:
            body = await read_for("generate", fields, request)
            service, exchange = request.state.service, begin(catalog.chosen("generate", body.model), body)
            return Streamed(service, exchange, request) if body.stream else await service.answer(exchange, request)

        return route

    def encoding(task: Task, fields: type[EncoderBody], begin: Callable[[Encoder, Any], Turns]) -> Route:
        async def route(request: Request) -> Response:
            body = await read_for(task, fields, request)
            return await request.state.encoding.answer(begin(catalog.chosen(task, body.model), body), request.receive)

        return route

    api = APIRouter(dependencies=[Depends(check_key)])
    for path, kinds in _GENERATING.items():
        api.post(path)(generating(*kinds))
    for path, parts in _ENCODING.items():
        api.post(path)(encoding(*parts))

    @api.post(f"{_ANTHROPIC}/count_tokens")
    async def count(request: Request) -> Response:
        body = await read_for("generate", MessageBody, request)
        counting = partial(count_tokens, catalog.chosen("generate", body.model), body)
        return json_response(await request.state.lanes.run(counting, is_heavy=request.state.upload.is_heavy))

    @api.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": catalog.listing()})

    @api.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        return json_response(catalog.described(name))

    @api.post("/v1/verify")
    async def verify(request: Request) -> Response:
        body = await request.state.upload.read(
            request, "text/event-stream", "application/jsonl", "application/x-ndjson"
        )
        catalog.first("generate")
        return await request.state.service.verify(body, request)

    @api.get("/metrics")
    async def measures() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return api


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{request.method} {path:.200}: {error.detail}")
    refused = refusal(error)
    traceback.clear_frames(error.__traceback__)  # whose bodies would else wait for the collector of cycles
    return json_response(refused.anthropic_body() if path.startswith(_ANTHROPIC) else refused.body(), refused.status)
