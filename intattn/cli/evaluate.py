"""intattn eval"""

import argparse
from typing import Any

from ..runtime.accuracy.evaluate import Accuracy, Perplexity, evaluate, perplexity_alone, split_windows
from ..runtime.accuracy.float_model import FloatModel
from ..runtime.engine.runner import Runner
from ..runtime.loading.loader import Opened, open_model
from ..runtime.loading.places import converted_file
from ..runtime.progress import progress
from ..runtime.sources.checkpoint import Checkpoint
from ..runtime.text.tokenizer import Tokenizer
from .common import adapter_argument, add_model_arguments, model_choices, print_fields, print_json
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


def _both_sides(args: argparse.Namespace) -> tuple[Opened, Checkpoint | None]:
    """The integer model, and the float checkpoint with the same adapter, if there is one to compare with."""
    is_file = converted_file(args.model) is not None
    # With a file and a reference, these flags describe the reference.
    of_reference: dict[str, Any] = {"revision": None, "adapter": None} if is_file and args.reference else {}
    opened = open_model(args.model, **model_choices(args) | of_reference)
    if is_file and not args.reference:
        return opened, None
    config = opened.engine.config
    float_adapter = adapter_argument(opened.identity.adapter) if args.adapter is None else args.adapter
    context = None if config.is_conversion_for(None) else config.context
    checkpoint = Checkpoint.open(args.reference or args.model, args.revision, float_adapter, context)
    if checkpoint.config != config.unconverted:
        raise ValueError(f"--reference {checkpoint.name} has another config than {args.model}")
    return opened, checkpoint
