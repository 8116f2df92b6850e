"""intattn embed"""

import argparse
from typing import Any

import numpy as np

import intattn

from .encoder_job import Job, add_job_arguments, run_job
from .encoder_output import Spelling


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser, intattn.DEFAULT_ENCODER)
    parser.add_argument("--dtype", choices=("float32", "int8"), default="float32", help="(default: %(default)s)")
    parser.add_argument(
        "--dimensions", type=int, metavar="N", help="keep the first N, if the model is trained for that (default: all)"
    )


def run(args: argparse.Namespace) -> int:
    return run_job(_Embedding(args))


class _Embedding(Job):
    doing, done = "Embedding", "embedded"
    spelling = Spelling("vectors", "embedding", lambda vector: {"embedding": vector.tolist()})

    def rows(self, texts: list[str]) -> np.ndarray:
        dtype = np.dtype(self.args.dtype)
        return self.encoder.embed(texts, dtype=dtype, dimensions=self.args.dimensions, **self.reading)

    def facts(self) -> dict[str, Any]:
        return {"dimensions": self.args.dimensions or self.encoder.dimensions, "dtype": self.args.dtype}
