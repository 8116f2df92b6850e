"""intattn serve"""

import argparse
import ipaddress
import os
import re
from contextlib import suppress
from importlib.util import find_spec

from ..checks import integer
from ..runtime.decoding.batch import MAX_BATCH_SIZE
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
    parser.add_argument(
        "--api-key",
        action="append",
        metavar="KEY",
        help="one that clients may send; repeatable (default: INTATTN_API_KEY, and those in INTATTN_API_KEYS)",
    )
    parser.add_argument(
        "--cors-origin",
        action="append",
        metavar="ORIGIN",
        help="of web pages that may ask, such as https://example.org; repeatable",
    )
    parser.add_argument(
        "--allow-host", action="append", metavar="NAME", help="a name that clients reach it by; repeatable"
    )
    parser.add_argument("--alias", action="append", metavar="NAME", help="a further name of the model; repeatable")
    parser.add_argument(
        "--encoder",
        action="append",
        metavar="NAME",
        help="an embedding model, a cross-encoder or a classifier to serve too, also as NAME@REVISION; repeatable",
    )
    parser.add_argument(
        "--batch-size", type=int, default=16, metavar="N", help="requests that run at once (default: %(default)s)"
    )
    parser.add_argument(
        "--max-queue", type=int, default=256, metavar="N", help="replies running or waiting (default: %(default)s)"
    )
    parser.add_argument(
        "--stop-seconds",
        type=int,
        default=30,
        metavar="N",
        help="that requests get after SIGTERM (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="once it serves, print its URL and model as one object")
    add_model_arguments(parser)
    add_draft_argument(parser)


def run(args: argparse.Namespace) -> int:
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise ValueError("serve needs FastAPI, uvicorn and prometheus_client: pip install 'intattn[serve]'")
    from ..server.guards import Policy
    from ..server.process import as_the_process, limit_arenas
    from ..server.running import create_server, listener

    limit_arenas()
    policy = Policy(
        api_keys=_keys(args.api_key),
        origins=tuple(map(_origin, args.cors_origin or ())),
        stop_seconds=integer(args.stop_seconds, "--stop-seconds", 0, 86400),
        hosts=(args.host, *(args.allow_host or ())),
        aliases=tuple(args.alias or ()),
        batch_size=integer(args.batch_size, "--batch-size", 1, MAX_BATCH_SIZE),
        max_queue=integer(args.max_queue, "--max-queue", 1, 1 << 16),
    )
    with listener(args.host, integer(args.port, "--port", 0, 65535)) as listening:  # first: loading may take minutes
        models = _load(args)
        server = create_server(models, policy)
        address, port = listening.getsockname()[:2]
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        if not policy.api_keys and not ipaddress.ip_address(address).is_loopback:
            report("anyone who can reach this address can use the model: --api-key prevents that")
        with as_the_process(server):
            report(f"serving {', '.join(model.name for model in models)} at {url}")
            if args.json:
                first, *others = ({"model": model.name, "digest": model.full_digest} for model in models)
                print_json({"url": url} | first | ({"encoders": others} if others else {}))
            server.run([listening])
    return 0


def _keys(flags: list[str] | None) -> tuple[str, ...]:
    one = [os.environ["INTATTN_API_KEY"]] if "INTATTN_API_KEY" in os.environ else []
    several = (os.environ["INTATTN_API_KEYS"].split() or [""]) if "INTATTN_API_KEYS" in os.environ else []
    keys = flags or one + several
    if not all(key and key.isascii() and key.isprintable() and key == key.strip() for key in keys):
        raise ValueError("the API key must be printable ASCII, not empty, and with no space at its ends")
    return tuple(dict.fromkeys(keys))


def _origin(text: str) -> str:
    """As a browser sends it."""
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+/?", text.lower()):
        raise ValueError(
            f"--cors-origin must be a scheme and a host, such as https://example.org, or *; not {text!r:.80}"
        )
    return text.lower().removesuffix("/")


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
