"""What `intattn embed` and `intattn classify` share: a file's texts go through an encoder, a batch at a time."""

import argparse
import os
import stat
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from ..runtime.progress import progress
from ..runtime.tables.versions import ENCODER_FIELDS
from .common import add_engine_arguments, add_precision_argument, load_encoder, print_json
from .encoder_input import Line, LineReader
from .encoder_output import Encoded, Spelling, is_standard_output, writing
from .stdio import STDIN, STDOUT, is_terminal, report, same_file

if TYPE_CHECKING:
    from ..runtime.encoder import Encoder


class Job(ABC):
    """One command's part."""

    doing: str  # such as "Embedding"
    done: str
    spelling: Spelling
    encoder: "Encoder"  # `run` loads it

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.reading = {"prompt": args.prompt, "prompt_name": args.prompt_name}  # as `tokenize` takes it

    @abstractmethod
    def rows(self, texts: list[str]) -> np.ndarray: ...

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """Of the rows, for --json."""


def add_job_arguments(parser: argparse.ArgumentParser, default_model: str) -> None:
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
    kind.add_argument("--lines", action="store_true", help="take each whole line, even of JSON or a table")
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", metavar="TEXT", help='to put before each text, such as "query: "')
    prompt.add_argument("--prompt-name", metavar="NAME", help="one of the model's own prompts")
    parser.add_argument("--json", action="store_true", help="once --output is written, describe it as one object")
    add_engine_arguments(parser, default_model=default_model)
    parser.add_argument(
        "--weights",
        choices=tuple(ENCODER_FIELDS["weights"].choices or ()),
        help="even8 is closer, and int8 may be quicker (default: the model's own)",
    )
    add_precision_argument(parser)


def run_job(job: Job) -> int:
    args, counts = job.args, Counter(lines=0, done=0, truncated=0, bad=0)
    _check_apart(job)
    # These first, so that a bad path costs no download.
    with _opened(args.input) as file, writing(args.output, job.spelling) as writer:
        name = "standard input" if args.input == "-" else args.input
        reader, size = LineReader(file, name, args.field, whole_lines=args.lines), _size(args.input)
        job.encoder = load_encoder(args)
        _encoded(job, [])  # refuses a wrong model or prompt before any input is awaited
        with _progress(f"{job.doing} {name}", args) as advance:
            for batch in _batches(reader, job, counts):
                writer.write(batch)
                advance(reader.bytes_read if size else counts["lines"], size)
        if not counts["done"]:
            raise ValueError(f"{name} has no line that can be {job.done}" if counts["bad"] else f"{name} is empty")
    if not is_standard_output(args.output):
        _summarize(job, counts)
    return 1 if counts["bad"] else 0


def _check_apart(job: Job) -> None:
    """Results that were added to the input would be read in turn, without end."""
    args = job.args
    source = STDIN if args.input == "-" else args.input
    if same_file(source, STDOUT if args.output == "-" else args.output) and stat.S_ISREG(os.stat(source).st_mode):
        raise ValueError(f"the output is the input file: write the {job.spelling.noun} to another")


def _opened(path: str) -> AbstractContextManager[Any]:
    try:
        return nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def _size(path: str) -> int:
    """0 where it is not known."""
    return os.path.getsize(path) if path != "-" and os.path.isfile(path) else 0


def _progress(title: str, args: argparse.Namespace) -> AbstractContextManager[Callable[[int, int], None]]:
    """None where a bar would be drawn over the typing or the results."""
    if (args.input == "-" and is_terminal(sys.stdin)) or (is_standard_output(args.output) and is_terminal(sys.stdout)):
        return nullcontext(lambda done, total: None)
    return progress(title, is_long=True)


def _batches(reader: LineReader, job: Job, counts: Counter[str]) -> Iterator[Encoded]:
    for lines in reader.batches():
        batch, bad = _encoded(job, lines), [line for line in lines if line.error is not None]
        for line in bad:
            report(f"{reader.name}, {reader.unit} {line.number}: {line.error}")
        if batch.cut:
            report(f"{reader.name}, {_spelled(batch.cut, reader.unit)}: cut to {job.encoder.max_tokens} tokens")
        if blank := [line.number for line in lines if line.text is not None and not line.text.strip()]:
            report(f"{reader.name}, {_spelled(blank, reader.unit)}: blank, and {job.done} all the same")
        done = sum(line.text is not None for line in lines)
        counts.update(lines=len(lines), done=done, truncated=len(batch.cut), bad=len(bad))
        yield batch


def _encoded(job: Job, lines: list[Line]) -> Encoded:
    places = [place for place, line in enumerate(lines) if line.text is not None]
    texts = [line.text for line in lines if line.text is not None]
    results = job.rows(texts)
    rows = np.zeros((len(lines), results.shape[1]), results.dtype)
    rows[places] = results
    read = zip(places, job.encoder.tokenize(texts, **job.reading), strict=True)
    return Encoded(lines, rows, [lines[place].number for place, tokenized in read if tokenized.truncated])


def _spelled(numbers: list[int], unit: str) -> str:
    """As in "lines 2, 5-7"."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{unit}s {spans}" if len(numbers) > 1 else f"{unit} {spans}"


def _summarize(job: Job, counts: Counter[str]) -> None:
    encoder, output = job.encoder, job.args.output
    if job.args.json:
        facts = {"output": output, "model": encoder.name, "digest": encoder.digest} | job.facts()
        totals = {job.done if name == "done" else name: count for name, count in counts.items()}
        print_json(facts | encoder.identity.choices | totals)
    skipped = counts["lines"] - counts["done"] - counts["bad"]
    others = {"of them cut": counts["truncated"], "bad": counts["bad"], "blank": skipped}
    notes = "".join(f", {count} {kind}" for kind, count in others.items() if count)
    report(f"wrote {output}: {counts['done']} {job.done}{notes}")
