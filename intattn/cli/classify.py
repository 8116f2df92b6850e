"""intattn classify"""

import argparse
from typing import Any

import numpy as np

from .encoder_job import Job, add_job_arguments, run_job
from .encoder_output import Spelling

_DEFAULT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser, _DEFAULT_MODEL)
    parser.add_argument("--query", metavar="TEXT", help="read each text as a pair, after this")


def run(args: argparse.Namespace) -> int:
    return run_job(_Classifying(args))


class _Classifying(Job):
    doing, done = "Classifying", "classified"

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(args)
        self.reading["query"] = args.query
        self.spelling = Spelling("labels", "label", self._result)

    def rows(self, texts: list[str]) -> np.ndarray:
        return self.encoder.classify(texts, **self.reading)

    def facts(self) -> dict[str, Any]:
        return {"labels": self.encoder.labels}

    def _result(self, row: np.ndarray) -> dict[str, Any]:
        labels = self.encoder.labels
        return {"label": labels[row.argmax()], "probabilities": dict(zip(labels, row.tolist(), strict=True))}
