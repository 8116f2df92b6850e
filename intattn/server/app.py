"""The routes, and the server that runs them."""

import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from ..runtime.model import Model
from .chat import Chat, ChatBody
from .completions import Completion, CompletionBody
from .errors import REQUEST_FAULTS, ApiError, refusal
from .exchange import Body, Exchange, Json
from .guards import Policy, json_response, read_json
from .response_input import ResponseBody
from .responses import Response as ResponseExchange
from .service import Service, Streamed

_GENERATING: dict[str, tuple[type[Body], Callable[[Model, Any], Exchange]]] = {
    "/chat/completions": (ChatBody, Chat),
    "/completions": (CompletionBody, Completion),
    "/responses": (ResponseBody, ResponseExchange),
}


def create_app(model: Model, policy: Policy) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[Json]:
        service = Service(model, policy.batch_size, policy.max_queue)
        yield {"service": service}
        service.close()

    async def check_host(request: Request) -> None:
        policy.check_host(request)

    async def health(request: Request) -> Response:
        return json_response({"status": "ok", "queued": request.state.service.queued})

    app = FastAPI(lifespan=lifespan, openapi_url=None, dependencies=[Depends(check_host)])
    app.get("/health")(health)
    app.include_router(_api(model, policy))
    for kind in (ApiError, HTTPException, *REQUEST_FAULTS):
        app.add_exception_handler(kind, _refuse)
    return app


def _api(model: Model, policy: Policy) -> APIRouter:
    names, started = list(dict.fromkeys([model.name, *policy.aliases])), int(time.time())

    async def check_key(request: Request) -> None:
        policy.check_key(request)

    def described(name: str) -> Json:
        if name not in (*names, model.digest):
            message = f"the model {name!r:.200} is not served here, but {model.name!r} is; --alias adds a name for it"
            raise ApiError(404, message, param="model", code="model_not_found")
        facts = {"digest": model.digest, "weights": model.weights, "context": model.config.context}
        return {"id": name, "object": "model", "created": started, "owned_by": "intattn"} | facts

    def generating(fields: type[Body], begin: Callable[[Model, Any], Exchange]) -> Callable[..., Awaitable[Response]]:
        async def route(request: Request) -> Response:
            body = fields.model_validate(await read_json(request))
            described(model.name if body.model is None else body.model)
            service, exchange = request.state.service, begin(model, body)
            return Streamed(service, exchange) if body.stream else await service.answer(exchange, request.receive)

        return route

    api = APIRouter(prefix="/v1", dependencies=[Depends(check_key)])
    for path, kinds in _GENERATING.items():
        api.post(path)(generating(*kinds))

    @api.get("/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(map(described, names))})

    @api.get("/models/{name:path}")
    async def one_model(name: str) -> Response:
        return json_response(described(name))

    @api.post("/verify")
    async def verify(request: Request) -> Response:
        body = await read_json(request)
        return await request.state.service.verify(body.get("receipt", body), request.receive)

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


def create_server(model: Model, policy: Policy) -> uvicorn.Server:
    with suppress(ValueError):  # a model without a tokenizer serves token ids
        model.token_bytes(0)  # reads the tokenizer, which the first requests would all do at once
    config = uvicorn.Config(create_app(model, policy), log_level="warning", access_log=False, lifespan="on", ws="none")
    return uvicorn.Server(config)
