"""A file for each family. Every `Family` and `EncoderFamily` in this folder is found by itself."""

from importlib import import_module
from pkgutil import iter_modules

from ..encoder_family import EncoderFamily
from ..family import Family

_DEFINED = [item for file in iter_modules(__path__) for item in vars(import_module(f".{file.name}", __name__)).values()]

FAMILIES = {item.model_type: item for item in _DEFINED if isinstance(item, Family)}
ENCODER_FAMILIES = {item.model_type: item for item in _DEFINED if isinstance(item, EncoderFamily)}
