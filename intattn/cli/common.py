"""What several commands share."""

import argparse
import json
from typing import TYPE_CHECKING, Any

import intattn

if TYPE_CHECKING:
    from ..runtime.model import Model


def add_engine_arguments(parser: argparse.ArgumentParser, *, model: bool = True) -> None:
    group = parser.add_argument_group("engine")
    if model:
        group.add_argument(
            "--model",
            default=intattn.DEFAULT_MODEL,
            help="a hub name, a checkpoint folder or a converted file (default: %(default)s)",
        )
        group.add_argument("--revision", help="a branch, tag or commit of a hub model")
    group.add_argument("--tier", help="one that `intattn info` lists (default: INTATTN_TIER, else the best)")
    group.add_argument("--threads", type=int, metavar="N", help="(default: INTATTN_THREADS, else the usable cores)")


def load_model(args: argparse.Namespace) -> "Model":
    return intattn.load(args.model, revision=args.revision, tier=args.tier, threads=args.threads)


def print_json(value: Any) -> None:
    """One line of ASCII, so that it is valid JSON Lines in any locale."""
    print(json.dumps(value, allow_nan=False), flush=True)


def print_fields(fields: dict[str, Any]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        print(f"{name:{width}}  {value}")
