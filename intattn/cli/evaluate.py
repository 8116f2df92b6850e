"""intattn eval"""

import argparse
from dataclasses import replace

from ..runtime.accuracy.evaluate import evaluate, split_windows
from ..runtime.accuracy.float_model import FloatModel
from ..runtime.checkpoint.reader import Checkpoint
from ..runtime.engine.runner import Runner
from ..runtime.loading import Parts, converted_file, load_parts
from ..runtime.progress import progress
from ..runtime.text.tokenizer import Tokenizer
from .common import adapter_argument, add_model_arguments, print_fields, print_json
from .stdio import read_input_text

_WINDOW = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("textfile", metavar="TEXTFILE", help="UTF-8, or with a byte order mark; - is standard input")
    parser.add_argument("--window", type=int, metavar="N", help=f"tokens in each window (default: {_WINDOW})")
    parser.add_argument("--windows", type=int, metavar="N", help="stop after this many (default: the whole text)")
    parser.add_argument("--reference", metavar="CHECKPOINT", help="the float checkpoint, if --model is a file")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    text, name = read_input_text(args.textfile)
    if not text:
        raise ValueError(f"{name} is empty")
    (engine, assets, identity), checkpoint = _both_sides(args)
    runner = Runner(engine, args.context)
    window = min(_WINDOW, runner.context) if args.window is None else args.window
    windows = split_windows(Tokenizer(assets), text, window, args.windows, runner.context)
    with progress(f"Evaluating {sum(map(len, windows))} tokens") as advance:
        result = evaluate(runner, FloatModel(checkpoint), windows, advance)
    names = {"model": identity.name} | ({"adapter": adapter_argument(identity.adapter)} if identity.adapter else {})
    names |= {"weights": identity.weights} if identity.weights != "int8" else {}
    if args.json:
        print_json(names | {"digest": identity.digest, "window": window} | result._asdict())
        return 0
    print_fields(
        {
            **names,
            "tokens": f"{result.tokens}, in windows of {window}",
            "perplexity": f"{result.perplexity:.3f} (float32: {result.float_perplexity:.3f})",
            "mean KL": f"{result.kl:.5f} nats",
            "top-1 agreement": f"{result.top1_agreement:.2%}",
        }
    )
    return 0


def _both_sides(args: argparse.Namespace) -> tuple[Parts, Checkpoint]:
    """The integer model, and the float checkpoint with the same adapter."""
    if converted_file(args.model) is None:
        revision, adapter = args.revision, args.adapter
    elif args.reference is None:
        raise ValueError(f"{args.model} holds no float weights: name its checkpoint with --reference")
    else:
        revision, adapter = None, None  # those flags describe the reference
    parts = load_parts(
        args.model,
        revision=revision,
        weights=args.weights,
        adapter=adapter,
        context=args.context,
        tier=args.tier,
        threads=args.threads,
    )
    float_adapter = adapter_argument(parts.identity.adapter) if args.adapter is None else args.adapter
    checkpoint = Checkpoint.open(args.reference or args.model, args.revision, float_adapter)
    if checkpoint.config != replace(parts.engine.config, weights="int8"):
        raise ValueError(f"--reference {checkpoint.name} has another config than {args.model}")
    return parts, checkpoint
