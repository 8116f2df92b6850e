"""`intattn bench model`"""

import argparse
from typing import Any

from ...bench.harness.report import Report
from ...bench.harness.shapes import SHAPES
from ...bench.model import language
from ...bench.model.divergence import Sample
from ...bench.model.ours import Source
from ...bench.model.speculation import Replies
from ...bench.peers.decoder_kinds import KINDS
from ...runtime.architectures.config import WEIGHTS
from ..common import add_draft_argument, add_engine_arguments
from ..stdio import read_input_text
from . import flags

_PARTS = ["speed", "accuracy", "speculation", "serving", "memory", "threads"]
_FITTED = list(WEIGHTS[1:])
_USUAL_PEERS = ["llama.cpp", "ik_llama.cpp", "ctranslate2"]  # more would not fit in half a minute
# The defaults that --full changes: without it, and with it.
_DEFAULTS: dict[str, tuple[Any, Any]] = {
    "parts": (_PARTS[:-2], _PARTS),
    "peers": (_USUAL_PEERS, list(KINDS)),
    "weights": (["fit4"], _FITTED),
    "depths": ([0], [0, 3584]),
    "reply": (32, 128),
    "seconds": (2.0, 8.0),
}
_PART_FLAGS = {"accuracy": ("text", "window", "windows"), "speculation": ("draft", "reply", "temperature")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--full", action="store_true", help="every peer, format and part; takes minutes")
    flags.add_names(parser, "--parts", "what to measure; memory and threads need naming or --full", _PARTS, None)
    flags.add_names(parser, "--peers", f"engines to race, by default {', '.join(_USUAL_PEERS)}", KINDS, None, "*")
    parser.add_argument("--one-setting", action="store_true", help="race each peer in its usual setting only")
    flags.add_avx2_flag(parser)
    flags.add_names(
        parser, "--weights", "formats to race beside the model's default, by default fit4", _FITTED, None, "*"
    )
    parser.add_argument("--no-fast", action="store_true", help="leave out the precision fast, which spares its memory")
    flags.add_names(parser, "--shapes", "random weights in place of --model", SHAPES, [])
    flags.add_counts(parser, "--lengths", "tokens of a prefill", [512], low=2)
    flags.add_counts(parser, "--depths", "tokens that come before it (default: 0; --full: 0 3584)", None, low=0)
    add_draft_argument(parser)
    flags.add_count(parser, "--reply", "most tokens of a reply in speculation (default: 32; --full: 128)", None, low=2)
    parser.add_argument("--temperature", type=float, metavar="X", help="of those replies (default: 0)")
    parser.add_argument("--text", metavar="FILE", help="for accuracy; - is standard input (default: Python's manual)")
    flags.add_count(parser, "--window", "its tokens in a window (default: 128; --text or --full: 512)", None, low=2)
    flags.add_count(parser, "--windows", "how many windows (default: 1; --text or --full: 4)", None)
    flags.add_run_flags(parser, None, plot=True)
    add_engine_arguments(parser)


def _settle(args: argparse.Namespace) -> None:
    """Fills in the defaults, and refuses what would fail after minutes of work."""
    for part, names in _PART_FLAGS.items():
        for name in names:
            if getattr(args, name) is not None and args.parts and part not in args.parts:
                raise ValueError(f"--{name} applies only to the part {part}")
    for name, (usual, full) in _DEFAULTS.items():
        if getattr(args, name) is None:
            setattr(args, name, full if args.full else usual)
    if args.temperature is not None and not 0 <= args.temperature <= 10:
        raise ValueError(f"--temperature must be between 0 and 10, not {args.temperature}")
    flags.refuse_empty_plot(args, "speed")


def _sample(args: argparse.Namespace) -> Sample:
    text = None if args.text is None else read_input_text(args.text)[0]
    window, windows = (512, 4) if args.full or args.text else (128, 1)
    return Sample(text, args.window or window, args.windows or windows)


def run(args: argparse.Namespace, report: Report) -> None:
    _settle(args)
    report.seconds = args.seconds
    plan = language.Plan(
        args.lengths,
        args.depths,
        args.parts,
        peers=flags.usable_peers(report, args.peers),
        one_setting=args.one_setting,
        sample=_sample(args) if "accuracy" in args.parts else None,
        weights=args.weights,
        fast=not args.no_fast,
        draft=args.draft,
        replies=Replies(args.reply, args.temperature or 0.0),
    )
    for name in args.shapes or [args.model]:
        language.run(report, Source(name, args.revision), plan)
