"""intattn eval"""

import argparse

from ..files import read_text
from ..runtime.accuracy.evaluate import evaluate, split_windows
from ..runtime.accuracy.float_model import FloatModel
from ..runtime.checkpoint.reader import Checkpoint
from ..runtime.loading import converted_file, load_parts
from ..runtime.progress import progress
from ..runtime.text.tokenizer import Tokenizer
from .common import add_engine_arguments, print_fields, print_json

_WINDOW = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("textfile", metavar="TEXTFILE", help="UTF-8, or UTF-16 or UTF-32 with a byte order mark")
    parser.add_argument("--window", type=int, metavar="N", help=f"tokens in each window (default: {_WINDOW})")
    parser.add_argument("--windows", type=int, metavar="N", help="stop after this many (default: the whole text)")
    parser.add_argument("--reference", metavar="CHECKPOINT", help="the float checkpoint, if --model is a file")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    # Line ends are tokens, and a file's figures should not depend on the system that saved it.
    text = read_text(args.textfile).replace("\r\n", "\n").replace("\r", "\n")
    if not text:
        raise ValueError(f"{args.textfile} is empty")
    from_file = converted_file(args.model) is not None
    if from_file and args.reference is None:
        raise ValueError(f"{args.model} holds no float weights: name its checkpoint with --reference")
    model_revision = None if from_file else args.revision
    engine, assets, identity = load_parts(args.model, revision=model_revision, tier=args.tier, threads=args.threads)
    checkpoint = Checkpoint.open(args.reference or args.model, args.revision)
    if checkpoint.config != engine.config:
        raise ValueError(f"--reference {checkpoint.name} has another config than {args.model}")
    window = min(_WINDOW, engine.config.context) if args.window is None else args.window
    windows = split_windows(Tokenizer(assets).encode(text), window, args.windows, engine.config.context)
    with progress(f"Evaluating {sum(map(len, windows))} tokens") as advance:
        result = evaluate(engine, FloatModel(checkpoint), windows, advance)
    if args.json:
        print_json({"model": identity.name, "digest": identity.digest, "window": window} | result._asdict())
        return 0
    print_fields(
        {
            "model": identity.name,
            "tokens": f"{result.tokens}, in windows of {window}",
            "perplexity": f"{result.perplexity:.3f} (float32: {result.float_perplexity:.3f})",
            "mean KL": f"{result.kl:.5f} nats",
            "top-1 agreement": f"{result.top1_agreement:.2%}",
        }
    )
    return 0
