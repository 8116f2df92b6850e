"""intattn info"""

import argparse
import warnings
from dataclasses import asdict

import intattn

from .. import tiers
from ..bench.harness.report import cpu_name
from ..runtime.loading.entries import cache_folder
from ..runtime.loading.files import describe_file
from ..tiers.registry import CHOOSING_PRECISIONS, DTYPES, KINDS, PRECISIONS
from .common import add_engine_arguments, print_fields, print_json, readable

_NO_COMPILER = (
    "the C library is missing, so only the slow numba tier runs: install a C compiler, then reinstall intattn"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="MODELFILE", help="describe and check this converted model instead")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    request = parser.add_argument_group("the attention request to explain")
    request.add_argument("--head-dim", type=int, default=64, metavar="N", help="(default: %(default)s)")
    request.add_argument("--dtype", choices=sorted(DTYPES), default="float32", help="(default: %(default)s)")
    precisions = (*CHOOSING_PRECISIONS, *PRECISIONS)
    summary = "or that of MODELFILE, where auto is its own (default: %(default)s)"
    request.add_argument("--precision", choices=precisions, default="auto", help=summary)
    request.add_argument("--page-size", type=int, default=16, metavar="N", help="(default: %(default)s)")
    request.add_argument("--kinds", nargs="+", choices=sorted(KINDS), default=[], help="the features that it uses")
    add_engine_arguments(parser, model=False)


def run(args: argparse.Namespace) -> int:
    if args.file is not None:
        described = describe_file(args.file, args.threads, None if args.precision == "auto" else args.precision)
        if args.json:
            print_json(described)
        else:
            print_fields(readable({name: value for name, value in described.items() if name != "config"}))
        return 0
    request = {name: getattr(args, name) for name in ("head_dim", "dtype", "precision", "page_size", "kinds")}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # the notice below says the same
        explanation = tiers.explain(**request, tier=args.tier)
    available = tiers.available_tiers()
    facts = {
        "version": intattn.__version__,
        "arithmetic": intattn.ARITHMETIC_VERSION,
        "cpu": cpu_name(),
        "features": sorted(tiers.cpu_features()),
        "tiers": available,
        "tier": explanation.tier,
        "threads": tiers.thread_count(args.threads),
        "cache": str(cache_folder()),
        "notice": None if any(tiers.TIERS[name].compiled for name in available) else _NO_COMPILER,
    }
    if args.json:
        print_json(facts | {"request": request, "explanation": asdict(explanation)})
    else:
        print_fields(readable(facts))
        print("\nFor attention with", ", ".join(f"{name} {value}" for name, value in readable(request).items()) + ":")
        print(explanation)
    if explanation.tier is None:
        tiers.select(args.tier)  # raises, with the reason that any other command would give
    return 0
