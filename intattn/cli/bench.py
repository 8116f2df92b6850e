"""`intattn bench`"""

import argparse
import sys
import time
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import intattn

from ..runtime.config import WEIGHTS
from .common import add_engine_arguments, print_json
from .stdio import read_input_text

if TYPE_CHECKING:
    from ..bench.report import Report

MAX_TOKENS = 32768
PLOT_FORMATS = ("png", "svg", "pdf")
_SHAPES = ["qwen2.5-0.5b", "qwen3-0.6b"]
_FITTED = list(WEIGHTS[1:])
_USUAL_PEERS = ["llama.cpp", "ik_llama.cpp", "ctranslate2"]  # more would not fit in half a minute
_PEERS = {
    "model": [*_USUAL_PEERS, "llama.cpp-q4_0", "llama.cpp-q4_k_m", "openvino", "openvino-q4_0"],
    "attention": ["torch", "onnxruntime"],
    "sites": [],
    "scaling": [],
    "server": [],
    "embed": ["onnxruntime", "ctranslate2"],
}
_PARTS = {
    "model": ["speed", "accuracy", "speculation", "serving", "threads"],
    "attention": ["random", "captured", "options", "ordinary", "costs"],
    "sites": [],
    "scaling": [],
    "server": ["throughput", "constraint", "soak"],
    "embed": ["speed", "accuracy"],
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "model": {
        "shapes": [],
        "lengths": [512],
        "depths": [0],
        "parts": ["speed", "accuracy", "speculation", "serving"],
        "seconds": 2.0,
    }
    | {"weights": ["fit4"], "reply": 32, "temperature": 0.0}
    | {"peers": _USUAL_PEERS, "window": 128, "windows": 1},
    "sites": {"shapes": _SHAPES, "lengths": [128, 512, 1024], "depths": [300, 1024], "seconds": 0.6},
    "attention": {"shapes": _SHAPES, "lengths": [1024, 4096], "depths": [1024, 8192], "seconds": 5.0},
    "scaling": {"shapes": [], "lengths": [1000], "depths": [10000], "seconds": 3.0},
    "server": {"shapes": [], "lengths": [128], "depths": [5000], "seconds": 40.0},
    "embed": {"shapes": [], "lengths": [], "depths": [], "seconds": 90.0},
}
_FULL = {"depths": [0, 3584], "parts": _PARTS["model"], "peers": _PEERS["model"], "seconds": 8.0}
_FULL |= {"weights": _FITTED, "reply": 128}
_WHOLE_SAMPLE = {"window": 512, "windows": 4}  # with --full or --text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", nargs="?", default="model", choices=list(_DEFAULTS), help="(default: model)")
    parser.add_argument("--full", action="store_true", help="model: every peer, format and part; takes minutes")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of tables")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw the ratios, as .png, .svg or .pdf")
    group = parser.add_argument_group("narrowing a run")
    group.add_argument("--shapes", nargs="+", choices=_SHAPES, help="for model, these replace --model: random weights")
    group.add_argument(
        "--lengths",
        nargs="+",
        type=int,
        metavar="N",
        help="tokens of a prefill; scaling, server: a reply's or queue's",
    )
    group.add_argument(
        "--depths",
        nargs="+",
        type=int,
        metavar="N",
        help="model, scaling: tokens that come before; server: a soak's requests; else the keys of a decode",
    )
    for option, choices in (("--peers", _PEERS), ("--parts", _PARTS)):
        listed = "; ".join(f"{benchmark}: {', '.join(names)}" for benchmark, names in choices.items() if names)
        group.add_argument(option, nargs="*" if choices is _PEERS else "+", metavar="NAME", help=listed)
    group.add_argument("--seconds", type=float, help="each case's time budget; two rounds always run")
    group.add_argument("--one-setting", action="store_true", help="model: race each peer in its usual setting only")
    group = parser.add_argument_group("model: our formats, and the part `speculation`")
    group.add_argument("--weights", nargs="*", choices=_FITTED, help="race these beside int8 (default: fit4)")
    group.add_argument("--draft", metavar="MODEL", help="also speculate with this smaller model")
    group.add_argument(
        "--reply", type=int, metavar="N", help="tokens of each reply, at most (default: 32; --full: 128)"
    )
    group.add_argument("--temperature", type=float, metavar="X", help="of those replies (default: 0)")
    group = parser.add_argument_group("model: the tokens of each engine's KL from float32 (the part `accuracy`)")
    group.add_argument("--text", metavar="FILE", help="UTF-8; - is standard input (default: Python's own manual)")
    group.add_argument("--window", type=int, metavar="N", help="tokens in each (default: 128; --text or --full: 512)")
    group.add_argument("--windows", type=int, metavar="N", help="how many (default: 1; --text or --full: 4)")
    add_engine_arguments(parser)


def _settle(args: argparse.Namespace) -> None:
    """Fills in the benchmark's defaults, and refuses what would fail after minutes of work."""
    from ..checks import integer

    is_model = args.benchmark == "model"
    if args.full and not is_model:
        raise ValueError(f"--full applies to bench model only; bench {args.benchmark} is full by default")
    for name in ("text", "window", "windows"):
        if getattr(args, name) is not None and not (is_model and "accuracy" in (args.parts or ["accuracy"])):
            raise ValueError(f"--{name} applies only to the part accuracy of bench model")
    for name in ("draft", "reply", "temperature"):
        if getattr(args, name) is not None and not (is_model and "speculation" in (args.parts or ["speculation"])):
            raise ValueError(f"--{name} applies only to the part speculation of bench model")
    for flag, is_given in (("--one-setting", args.one_setting), ("--weights", args.weights is not None)):
        if is_given and not is_model:
            raise ValueError(f"{flag} applies to bench model only")
    known = {"peers": _PEERS[args.benchmark], "parts": _PARTS[args.benchmark]}
    defaults = known | _DEFAULTS[args.benchmark] | (_FULL if args.full else {})
    for name, default in (defaults | (_WHOLE_SAMPLE if args.full or args.text else {})).items():
        given = default if getattr(args, name) is None else getattr(args, name)
        setattr(args, name, list(dict.fromkeys(given)) if isinstance(given, list) else given)
    for name, choices in known.items():
        if unknown := set(getattr(args, name)) - set(choices):
            raise ValueError(
                f"--{name} has {min(unknown)!r}; bench {args.benchmark} takes {', '.join(choices) or 'none'}"
            )
    for name, low in (("lengths", 2), ("depths", 0 if is_model else 1)):
        for value in getattr(args, name):
            integer(value, f"--{name}", low, MAX_TOKENS)
    if args.benchmark in ("scaling", "server") and (args.shapes or len(args.lengths) > 1 or len(args.depths) > 1):
        raise ValueError(f"bench {args.benchmark} takes no --shapes, and one number each for --lengths and --depths")
    if args.benchmark == "embed" and (args.shapes or args.lengths or args.depths):
        raise ValueError("bench embed takes no --shapes, --lengths or --depths")
    if is_model:
        integer(args.reply, "--reply", 2, MAX_TOKENS)
        if not 0 <= args.temperature <= 10:
            raise ValueError(f"--temperature must be between 0 and 10, not {args.temperature}")
        integer(args.window, "--window", 2, MAX_TOKENS)
        integer(args.windows, "--windows", 1, MAX_TOKENS)
    if not 0 <= args.seconds <= 3600:
        raise ValueError(f"--seconds must be between 0 and 3600, not {args.seconds}")
    if args.plot:
        if args.plot.suffix[1:].lower() not in PLOT_FORMATS:
            raise ValueError(f"--plot must end in one of {', '.join(PLOT_FORMATS)}, not {args.plot.name!r}")
        if args.benchmark != "sites" and not {"speed", "random", "captured", "ordinary"} & set(args.parts):
            raise ValueError(f"--plot has nothing to draw from --parts {' '.join(args.parts) or 'of bench scaling'}")
        if find_spec("matplotlib") is None:
            raise ValueError("--plot needs matplotlib: pip install 'intattn[plot]'")


def _sites(report: "Report", args: argparse.Namespace) -> None:
    from ..bench import shapes, sites

    chosen = [report.tier] if args.tier else [tier for tier in intattn.available_tiers() if tier != "numba"]
    names, configs = list(dict.fromkeys(["scalar", *chosen])), {name: shapes.SHAPES[name] for name in args.shapes}
    report.threads = 1
    sites.run(report, configs, names=names, lengths=args.lengths, depths=args.depths)


def _attention(report: "Report", args: argparse.Namespace) -> None:
    from ..bench import attention, costs, ordinary, shapes

    configs = {name: shapes.SHAPES[name] for name in args.shapes}
    if "random" in args.parts:
        attention.on_random(report, configs, lengths=args.lengths, depths=args.depths, peers=args.peers)
    if "captured" in args.parts:
        attention.on_captured(report, args.model, args.revision, tokens=min(args.lengths), peers=args.peers)
    if "options" in args.parts:
        for label, config in configs.items():
            attention.beside_itself(report, label, config, min(args.lengths), max(args.depths))
    if "ordinary" in args.parts:
        ordinary.run(report, args.peers)
    if "costs" in args.parts:
        costs.run(report, args.peers)


def _model(report: "Report", args: argparse.Namespace) -> None:
    from ..bench import divergence, model, ours, speculation

    text = None if args.text is None else read_input_text(args.text)[0]
    sample = divergence.Sample(text, args.window, args.windows) if "accuracy" in args.parts else None
    plan = model.Plan(args.lengths, args.depths, args.parts, args.peers, args.one_setting, sample)
    plan = plan._replace(
        weights=args.weights, draft=args.draft, replies=speculation.Replies(args.reply, args.temperature)
    )
    for name in args.shapes or [args.model]:
        model.run(report, ours.Source(name, args.revision), plan)


def _scaling(report: "Report", args: argparse.Namespace) -> None:
    from ..bench import scaling

    report.threads = 1
    scaling.run(report, depth=args.depths[0], length=args.lengths[0])


def _server(report: "Report", args: argparse.Namespace) -> None:
    from ..bench import server

    model = intattn.load(args.model, revision=args.revision, tier=report.tier, threads=report.threads)
    if "constraint" in args.parts:
        server.constraint_cost(report, model, args.lengths[0])
    flags = [f"--model={args.model}", f"--tier={report.tier}", f"--threads={report.threads}"]
    flags += [f"--revision={args.revision}"] if args.revision else []
    if "throughput" in args.parts:
        with server.serving(flags) as running:
            server.throughput(report, model, running, args.lengths[0])
    if "soak" in args.parts and sys.platform != "linux":
        report.skipped["soak"] = "it reads the server's memory as Linux shows it"
    elif "soak" in args.parts:
        with server.serving(flags) as running:
            server.soak(report, running, args.depths[0])


def _embed(report: "Report", args: argparse.Namespace) -> None:
    from ..bench import embed

    name = intattn.DEFAULT_ENCODER if args.model == intattn.DEFAULT_MODEL else args.model
    encoder = intattn.load_encoder(name, revision=args.revision, tier=report.tier, threads=report.threads)
    embed.run(report, encoder, args.parts, args.peers)


_RUNS = {
    "model": _model,
    "sites": _sites,
    "attention": _attention,
    "scaling": _scaling,
    "server": _server,
    "embed": _embed,
}


def run(args: argparse.Namespace) -> int:
    from .. import tiers
    from ..bench import plot, render
    from ..bench.report import Report
    from ..files import replacing

    _settle(args)
    tier, start = tiers.select(args.tier), time.monotonic()
    if not tier.compiled:
        raise ValueError("bench times the C tiers; the numba tier is the specification, and is not built for speed")

    def progress(message: str) -> None:
        # Plain lines: an animated bar would need a thread, which would disturb the timings.
        print(f"[{time.monotonic() - start:4.0f} s] {message}", file=sys.stderr, flush=True)

    report = Report(args.benchmark, tier.name, tiers.thread_count(args.threads), args.seconds, progress)
    with ExitStack() as stack:
        file = stack.enter_context(replacing(args.plot)) if args.plot else None  # a bad path fails before the run
        _RUNS[args.benchmark](report, args)
        if args.json:
            print_json(report.to_json())
        else:
            render.print_tables(report)
        if file:
            plot.plot(report, file, args.plot.suffix[1:].lower())
    return 0
