"""The routes, and the server that runs them."""

import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from typing import Any

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from ..runtime.encoder import Encoder
from ..runtime.model import Model
from .catalog import Catalog, Task
from .chat import Chat, ChatBody
from .completions import Completion, CompletionBody
from .embeddings import EmbeddingsBody, EncoderBody, RerankBody, embeddings, rerank
from .encoding import Encoding, Turns
from .errors import REQUEST_FAULTS, ApiError, refusal
from .exchange import Body, Exchange, Json
from .guards import Policy, json_response, read_body, read_json
from .queueing import Queue
from .response_input import ResponseBody
from .responses import Response as ResponseExchange
from .service import Service, Streamed

_GENERATING: dict[str, tuple[type[Body], Callable[[Model, Any], Exchange]]] = {
    "/chat/completions": (ChatBody, Chat),
    "/completions": (CompletionBody, Completion),
    "/responses": (ResponseBody, ResponseExchange),
}
_ENCODING: dict[str, tuple[Task, type[EncoderBody], Callable[[Encoder, Any], Turns]]] = {
    "/embeddings": ("embed", EmbeddingsBody, embeddings),
    "/rerank": ("rerank", RerankBody, rerank),
}

Route = Callable[[Request], Awaitable[Response]]


def create_app(models: Sequence[Model | Encoder], policy: Policy) -> FastAPI:
    """Only the first of the models may be a language model."""
    queue = Queue(policy.max_queue)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[Json]:
        with ExitStack() as stack:
            state: Json = {"encoding": stack.enter_context(closing(Encoding(queue)))}
            if isinstance(models[0], Model):
                state["service"] = stack.enter_context(closing(Service(models[0], policy.batch_size, queue)))
            yield state

    async def check_host(request: Request) -> None:
        policy.check_host(request)

    async def health() -> Response:
        return json_response({"status": "ok", "queued": queue.length})

    app = FastAPI(lifespan=lifespan, openapi_url=None, dependencies=[Depends(check_host)])
    app.get("/health")(health)
    app.include_router(_api(Catalog(models, policy.aliases), policy))
    for kind in (ApiError, HTTPException, *REQUEST_FAULTS):
        app.add_exception_handler(kind, _refuse)
    return app


def _api(catalog: Catalog, policy: Policy) -> APIRouter:
    async def check_key(request: Request) -> None:
        policy.check_key(request)

    async def read_for(task: Task, request: Request) -> Json:
        body = await read_json(request)  # even for a refusal, which a client that is still sending might not get
        catalog.first(task)
        return body

    def generating(fields: type[Body], begin: Callable[[Model, Any], Exchange]) -> Route:
        async def route(request: Request) -> Response:
            body = fields.model_validate(await read_for("generate", request))
            service, exchange = request.state.service, begin(catalog.chosen("generate", body.model), body)
            return Streamed(service, exchange) if body.stream else await service.answer(exchange, request.receive)

        return route

    def encoding(task: Task, fields: type[EncoderBody], begin: Callable[[Encoder, Any], Turns]) -> Route:
        async def route(request: Request) -> Response:
            body = fields.model_validate(await read_for(task, request))
            return await request.state.encoding.answer(begin(catalog.chosen(task, body.model), body), request.receive)

        return route

    api = APIRouter(prefix="/v1", dependencies=[Depends(check_key)])
    for path, kinds in _GENERATING.items():
        api.post(path)(generating(*kinds))
    for path, parts in _ENCODING.items():
        api.post(path)(encoding(*parts))

    @api.get("/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": catalog.listing()})

    @api.get("/models/{name:path}")
    async def one_model(name: str) -> Response:
        return json_response(catalog.described(name))

    @api.post("/verify")
    async def verify(request: Request) -> Response:
        body = await read_body(request, "text/event-stream", "application/jsonl", "application/x-ndjson")
        catalog.first("generate")
        return await request.state.service.verify(body, request.receive)

    return api


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{request.method} {request.scope['path']:.200}: {error.detail}")
    refused = refusal(error)
    return json_response(refused.body(), refused.status)


def listener(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listening = socket.create_server(address, family=family)
    except OSError as error:
        raise ValueError(f"cannot listen on {host!r:.80}, port {port}: {error.strerror}") from None
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # else a body waits for its head's acknowledgement
    return listening


def create_server(models: Sequence[Model | Encoder], policy: Policy) -> uvicorn.Server:
    if isinstance(models[0], Model):
        with suppress(ValueError):  # a model without a tokenizer serves token ids
            models[0].token_bytes(0)  # reads the tokenizer, which the first requests would all do at once
    config = uvicorn.Config(create_app(models, policy), log_level="warning", access_log=False, lifespan="on", ws="none")
    return uvicorn.Server(config)
