"""The formats of a language model's weights. native/tools/make_formats.py writes them out for C and the page."""

from typing import NamedTuple


class WeightFormat(NamedTuple):
    layer_bits: int
    table_bits: int  # in the embedding and the head, whose errors nothing averages
    is_fitted: bool
    file_version: int  # the first of the model file that can name it
    receipt_version: int


PLAIN_WEIGHTS = "int8"  # those of a file or a receipt that names none

WEIGHT_FORMATS = {
    "int8": WeightFormat(8, 8, is_fitted=False, file_version=1, receipt_version=1),
    "fit8": WeightFormat(8, 8, is_fitted=True, file_version=2, receipt_version=2),
    "fit6": WeightFormat(6, 6, is_fitted=True, file_version=2, receipt_version=2),
    "fit4": WeightFormat(4, 6, is_fitted=True, file_version=2, receipt_version=2),
}
