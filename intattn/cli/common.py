"""What several commands share."""

import argparse
import json
import re
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Literal

import intattn

from ..quoting import printable
from ..runtime.architectures.config import WEIGHTS
from ..runtime.tables.versions import MODEL_PRECISIONS

if TYPE_CHECKING:
    from ..runtime.encoder import Encoder
    from ..runtime.identity import AdapterName
    from ..runtime.model import Model

_OWN = "what suits the checkpoint, or a converted file's own"


def add_engine_arguments(
    parser: argparse.ArgumentParser, *, model: bool = True, default_model: str | None = None
) -> None:
    group = parser.add_argument_group("engine")
    if model:
        group.add_argument(
            "--model",
            default=default_model or intattn.DEFAULT_MODEL,
            help="a hub name, a checkpoint folder or a converted file (default: %(default)s)",
        )
        group.add_argument("--revision", help="a branch, tag or commit of a hub model")
    group.add_argument("--tier", help="one that `intattn info` lists (default: INTATTN_TIER, else the best)")
    group.add_argument("--threads", type=int, metavar="N", help="(default: INTATTN_THREADS, else the usable cores)")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags that `load_model` reads, but for --draft."""
    add_engine_arguments(parser)
    add_weights_argument(parser)
    add_precision_argument(parser)
    add_adapter_arguments(parser)
    parser.add_argument(
        "--context",
        type=int,
        metavar="N",
        help="fewer positions than the model's, or as many as YaRN or LongRoPE allows",
    )
    parser.add_argument(
        "--memory",
        type=_size,
        metavar="SIZE",
        help="for the caches, such as 512M; requests wait rather than pass it",
    )


def _size(text: str) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?) ?(?:([KMGT])i?)?B?", text, re.IGNORECASE)
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r:.40} is not a size such as 512M or 2G")
    return int(Fraction(found[1]) * 1024 ** " KMGT".index((found[2] or " ").upper()))


def add_draft_argument(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument("--draft", metavar="MODEL", help="a smaller model with the same vocabulary, to guess ahead")


def add_weights_argument(parser: argparse.ArgumentParser, *, default: str = _OWN) -> None:
    summary = "even8 copes with outliers, fit8 is the closest, and fit6 and fit4 decode faster; a fit takes minutes"
    parser.add_argument("--weights", choices=WEIGHTS, help=f"{summary} (default: {default})")


def add_precision_argument(parser: argparse.ArgumentParser, *, default: str = _OWN) -> None:
    summary = "fast computes otherwise with the same weights, so it has other bits and its own digest"
    parser.add_argument("--precision", choices=tuple(MODEL_PRECISIONS), help=f"{summary} (default: {default})")


def add_adapter_arguments(parser: argparse.ArgumentParser, *, default: str = "one beside the checkpoint") -> None:
    """`args.adapter` takes the values of `load`'s argument: a place, None or False."""
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--adapter", help=f"a LoRA adapter: a folder, a hub name or NAME@REVISION (default: {default})")
    either.add_argument("--no-adapter", dest="adapter", action="store_const", const=False, help="use the base model")


def adapter_argument(adapter: "AdapterName | None") -> str | Literal[False]:
    """The value of `adapter=` that merges this one again, or none."""
    return False if adapter is None else str(adapter)


def model_choices(args: argparse.Namespace) -> dict[str, Any]:
    return {
        name: getattr(args, name)
        for name in ("revision", "weights", "precision", "adapter", "context", "tier", "threads")
    }


def load_model(args: argparse.Namespace) -> "Model":
    return intattn.load(args.model, draft=args.draft, memory=args.memory, **model_choices(args))


def load_encoder(args: argparse.Namespace) -> "Encoder":
    options = {name: getattr(args, name) for name in ("revision", "weights", "precision", "tier", "threads")}
    return intattn.load_encoder(args.model, **options)


def print_json(value: Any) -> None:
    """One line of ASCII, so that it is valid JSON Lines in any locale."""
    print(json.dumps(value, allow_nan=False), flush=True)


def readable(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: " ".join(value) if isinstance(value, list) else value for name, value in fields.items() if value}


def print_fields(fields: dict[str, Any]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        print(printable(f"{name:{width}}  {value}"))
