"""The formats of a language model's weights. native/tools/make_formats.py writes them out for C and the page."""

from typing import NamedTuple


class WeightFormat(NamedTuple):
    layer_bits: int
    table_bits: int  # in the embedding and the head, whose errors nothing averages
    method: str  # its codes are "rounded" as they are, "balanced" first, or "fitted" too
    file_version: int  # the first of the model file that can name it
    receipt_version: int


PLAIN_WEIGHTS = "int8"  # those of a file or a receipt that names none
EVEN_WEIGHTS = "even8"

WEIGHT_FORMATS = {
    "int8": WeightFormat(8, 8, "rounded", file_version=1, receipt_version=1),
    "even8": WeightFormat(8, 8, "balanced", file_version=3, receipt_version=3),
    "fit8": WeightFormat(8, 8, "fitted", file_version=2, receipt_version=2),
    "fit6": WeightFormat(6, 6, "fitted", file_version=2, receipt_version=2),
    "fit4": WeightFormat(4, 6, "fitted", file_version=2, receipt_version=2),
}
