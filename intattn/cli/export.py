"""intattn export"""

import argparse

from ..runtime.loading.files import export_to_file
from .common import model_choices
from .convert import add_file_arguments, checked_output, report_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_arguments(parser, "FILE")


def run(args: argparse.Namespace) -> int:
    identity, digest = export_to_file(args.model, checked_output(args), **model_choices(args))
    report_file(identity, args.json, export=digest)
    return 0
