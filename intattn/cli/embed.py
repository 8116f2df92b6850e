"""intattn embed"""

import argparse
import os
import stat
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

import intattn

from ..runtime.progress import progress
from .common import add_engine_arguments, add_precision_argument, load_encoder, print_json
from .embed_input import Line, LineReader
from .embed_output import Embedded, is_standard_output, writing
from .stdio import STDIN, STDOUT, is_terminal, report, same_file

if TYPE_CHECKING:
    from ..runtime.encoder import Encoder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "input", nargs="?", default="-", metavar="FILE", help="text, JSON, CSV or TSV (default: -, standard input)"
    )
    parser.add_argument(
        "-o", "--output", default="-", metavar="FILE", help="NAME.npy, or else JSON Lines (default: standard output)"
    )
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument(
        "--field", metavar="NAME", help="the column of a table, or the field of JSON records (default there: text)"
    )
    kind.add_argument("--lines", action="store_true", help="embed each whole line, even of JSON or a table")
    parser.add_argument("--dtype", choices=("float32", "int8"), default="float32", help="(default: %(default)s)")
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", metavar="TEXT", help='to put before each text, such as "query: "')
    prompt.add_argument("--prompt-name", metavar="NAME", help="one of the model's own prompts")
    parser.add_argument("--json", action="store_true", help="once --output is written, describe it as one object")
    add_engine_arguments(parser, default_model=intattn.DEFAULT_ENCODER)
    add_precision_argument(parser)


def run(args: argparse.Namespace) -> int:
    _check_apart(args)
    counts = Counter(lines=0, embedded=0, truncated=0, bad=0)
    with _opened(args.input) as file, writing(args.output) as writer:  # first, so that a bad path costs no download
        name = "standard input" if args.input == "-" else args.input
        reader, size = LineReader(file, name, args.field, whole_lines=args.lines), _size(args.input)
        encoder = load_encoder(args)
        _embedded(encoder, [], args)  # refuses a wrong model or prompt before any input is awaited
        with _progress(name, args) as advance:
            for batch in _batches(reader, encoder, args, counts):
                writer.write(batch)
                advance(reader.bytes_read if size else counts["lines"], size)
        if not counts["embedded"]:
            raise ValueError(f"{name} has no line that can be embedded" if counts["bad"] else f"{name} is empty")
    if not is_standard_output(args.output):
        _summarize(encoder, args, counts)
    return 1 if counts["bad"] else 0


def _check_apart(args: argparse.Namespace) -> None:
    """Results that were added to the input would be read in turn, without end."""
    source = STDIN if args.input == "-" else args.input
    if same_file(source, STDOUT if args.output == "-" else args.output) and stat.S_ISREG(os.stat(source).st_mode):
        raise ValueError("the output is the input file: write the vectors to another")


def _opened(path: str) -> AbstractContextManager[Any]:
    try:
        return nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def _size(path: str) -> int:
    """0 where it is not known."""
    return os.path.getsize(path) if path != "-" and os.path.isfile(path) else 0


def _progress(name: str, args: argparse.Namespace) -> AbstractContextManager[Callable[[int, int], None]]:
    """None where a bar would be drawn over the typing or the results."""
    if (args.input == "-" and is_terminal(sys.stdin)) or (is_standard_output(args.output) and is_terminal(sys.stdout)):
        return nullcontext(lambda done, total: None)
    return progress(f"Embedding {name}", is_long=True)


def _batches(
    reader: LineReader, encoder: "Encoder", args: argparse.Namespace, counts: Counter[str]
) -> Iterator[Embedded]:
    for lines in reader.batches():
        batch, bad = _embedded(encoder, lines, args), [line for line in lines if line.error is not None]
        for line in bad:
            report(f"{reader.name}, {reader.unit} {line.number}: {line.error}")
        if batch.cut:
            report(f"{reader.name}, {_spelled(batch.cut, reader.unit)}: cut to {encoder.max_tokens} tokens")
        if blank := [line.number for line in lines if line.text is not None and not line.text.strip()]:
            report(f"{reader.name}, {_spelled(blank, reader.unit)}: blank, and embedded all the same")
        embedded = sum(line.text is not None for line in lines)
        counts.update(lines=len(lines), embedded=embedded, truncated=len(batch.cut), bad=len(bad))
        yield batch


def _embedded(encoder: "Encoder", lines: list[Line], args: argparse.Namespace) -> Embedded:
    rows = [row for row, line in enumerate(lines) if line.text is not None]
    texts = [line.text for line in lines if line.text is not None]
    prompt = {"prompt": args.prompt, "prompt_name": args.prompt_name}
    vectors = np.zeros((len(lines), encoder.dimensions), args.dtype)
    vectors[rows] = encoder.embed(texts, dtype=vectors.dtype.type, **prompt)
    read = zip(rows, encoder.tokenize(texts, **prompt), strict=True)
    return Embedded(lines, vectors, [lines[row].number for row, tokenized in read if tokenized.truncated])


def _spelled(numbers: list[int], unit: str) -> str:
    """As in "lines 2, 5-7"."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{unit}s {spans}" if len(numbers) > 1 else f"{unit} {spans}"


def _summarize(encoder: "Encoder", args: argparse.Namespace, counts: Counter[str]) -> None:
    if args.json:
        facts = {"model": encoder.name, "digest": encoder.digest, "dimensions": encoder.dimensions, "dtype": args.dtype}
        print_json({"output": args.output} | facts | encoder.identity.choices | dict(counts))
    skipped = counts["lines"] - counts["embedded"] - counts["bad"]
    others = {"of them cut": counts["truncated"], "bad": counts["bad"], "blank": skipped}
    notes = "".join(f", {count} {kind}" for kind, count in others.items() if count)
    report(f"wrote {args.output}: {counts['embedded']} embedded{notes}")
