"""intattn serve"""

import argparse
import ipaddress
import os
import signal
from contextlib import suppress
from importlib.util import find_spec

from ..checks import integer
from ..runtime.decoding.scheduler import MAX_BATCH_SIZE
from ..runtime.encoder import Encoder
from ..runtime.loading.loader import load_encoder
from ..runtime.loading.places import is_encoder
from ..runtime.model import Model
from ..runtime.sources.lora import name_and_revision
from .common import add_draft_argument, add_model_arguments, load_model, print_json
from .stdio import report

_LANGUAGE_MODEL_FLAGS = ("weights", "adapter", "context", "memory", "draft")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, metavar="N", help="0 takes a free one (default: %(default)s)")
    parser.add_argument("--api-key", metavar="KEY", help="which clients must then send (default: INTATTN_API_KEY)")
    parser.add_argument(
        "--allow-host", action="append", metavar="NAME", help="a name that clients reach it by; repeatable"
    )
    parser.add_argument("--alias", action="append", metavar="NAME", help="a further name of the model; repeatable")
    parser.add_argument(
        "--encoder",
        action="append",
        metavar="NAME",
        help="an embedding model or a cross-encoder to serve too, also as NAME@REVISION; repeatable",
    )
    parser.add_argument(
        "--batch-size", type=int, default=16, metavar="N", help="replies that run at once (default: %(default)s)"
    )
    parser.add_argument(
        "--max-queue", type=int, default=256, metavar="N", help="replies running or waiting (default: %(default)s)"
    )
    parser.add_argument("--json", action="store_true", help="once it serves, print its URL and model as one object")
    add_model_arguments(parser)
    add_draft_argument(parser)


def run(args: argparse.Namespace) -> int:
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise ValueError("serve needs FastAPI and uvicorn: pip install 'intattn[serve]'")
    from ..server.app import create_server, listener
    from ..server.guards import Policy

    key = os.environ.get("INTATTN_API_KEY") if args.api_key is None else args.api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise ValueError("the API key must be printable ASCII, not empty, and with no space at its ends")
    policy = Policy(
        api_key=key,
        hosts=(args.host, *(args.allow_host or ())),
        aliases=tuple(args.alias or ()),
        batch_size=integer(args.batch_size, "--batch-size", 1, MAX_BATCH_SIZE),
        max_queue=integer(args.max_queue, "--max-queue", 1, 1 << 16),
    )
    with listener(args.host, integer(args.port, "--port", 0, 65535)) as listening:  # first: loading may take minutes
        models = _load(args)
        server = create_server(models, policy)
        # uvicorn takes the signal over while it runs, and raises it again once the last request has ended.
        # Windows delivers no SIGTERM: there a service manager asks with Ctrl-Break.
        stop = getattr(signal, "SIGBREAK", signal.SIGTERM)
        signal.signal(stop, lambda *_: setattr(server, "should_exit", True))
        address, port = listening.getsockname()[:2]
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        if key is None and not ipaddress.ip_address(address).is_loopback:
            report("anyone who can reach this address can use the model: --api-key prevents that")
        report(f"serving {', '.join(model.name for model in models)} at {url}")
        if args.json:
            first, *others = ({"model": model.name, "digest": model.full_digest} for model in models)
            print_json({"url": url} | first | ({"encoders": others} if others else {}))
        server.run([listening])
    return 0


def _load(args: argparse.Namespace) -> list[Model | Encoder]:
    def encoder(name: str, revision: str | None) -> Encoder:
        return load_encoder(name, revision=revision, precision=args.precision, tier=args.tier, threads=args.threads)

    # These first, since a wrong name should not wait for a fit.
    others = [encoder(*name_and_revision(name)) for name in dict.fromkeys(args.encoder or ())]
    if not _names_encoder(args):
        return [load_model(args), *others]
    for flag in _LANGUAGE_MODEL_FLAGS:
        if getattr(args, flag) not in (None, False):
            raise ValueError(f"--{flag} is for a language model, and {args.model} is an encoder")
    return [encoder(args.model, args.revision), *others]


def _names_encoder(args: argparse.Namespace) -> bool:
    with suppress(ValueError):  # a cached conversion loads without its config.json; else `load` gives the cause
        return is_encoder(args.model, args.revision)
    return False
