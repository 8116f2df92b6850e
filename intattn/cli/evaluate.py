"""intattn eval"""

import argparse
from dataclasses import replace

from ..runtime.accuracy.evaluate import Accuracy, Perplexity, evaluate, perplexity_alone, split_windows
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
    parser.add_argument(
        "--reference",
        metavar="CHECKPOINT",
        help="the float checkpoint, if --model is a file; else it gives perplexity alone",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    text, name = read_input_text(args.textfile)
    if not text:
        raise ValueError(f"{name} is empty")
    (engine, assets, identity), checkpoint = _both_sides(args)
    runner = Runner(engine, args.context, args.memory)
    window = min(_WINDOW, runner.context) if args.window is None else args.window
    windows = split_windows(Tokenizer(assets), text, window, args.windows, runner.context)
    result: Accuracy | Perplexity
    with progress(f"Evaluating {sum(map(len, windows))} tokens") as advance:
        if checkpoint is None:
            result = perplexity_alone(runner, windows, advance)
        else:
            result = evaluate(runner, FloatModel(checkpoint), windows, advance)
    names = {"model": identity.name} | ({"adapter": adapter_argument(identity.adapter)} if identity.adapter else {})
    names |= identity.choices
    if args.json:
        digest = identity.with_amendments(assets.amendments).full_digest
        print_json(names | {"digest": digest, "window": window} | result._asdict())
        return 0
    fields = names | {"tokens": f"{result.tokens}, in windows of {window}", "perplexity": f"{result.perplexity:.3f}"}
    if isinstance(result, Accuracy):
        fields["perplexity"] = f"{result.perplexity:.3f} (float32: {result.float_perplexity:.3f})"
        fields |= {"mean KL": f"{result.kl:.5f} nats", "top-1 agreement": f"{result.top1_agreement:.2%}"}
    print_fields(fields)
    return 0


def _both_sides(args: argparse.Namespace) -> tuple[Parts, Checkpoint | None]:
    """The integer model, and the float checkpoint with the same adapter, if there is one to compare with."""
    is_file = converted_file(args.model) is not None
    # With a file and a reference, these flags describe the reference.
    revision, adapter = (None, None) if is_file and args.reference else (args.revision, args.adapter)
    parts = load_parts(
        args.model,
        revision=revision,
        weights=args.weights,
        precision=args.precision,
        adapter=adapter,
        context=args.context,
        tier=args.tier,
        threads=args.threads,
    )
    if is_file and not args.reference:
        return parts, None
    float_adapter = adapter_argument(parts.identity.adapter) if args.adapter is None else args.adapter
    checkpoint = Checkpoint.open(args.reference or args.model, args.revision, float_adapter)
    if checkpoint.config != replace(parts.engine.config, weights="int8"):
        raise ValueError(f"--reference {checkpoint.name} has another config than {args.model}")
    return parts, checkpoint
