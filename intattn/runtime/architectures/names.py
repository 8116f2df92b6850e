"""Where a checkpoint keeps each tensor: under what name, and in which rows of it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from .parts import OWN_TABLE, Shape, TensorKey

Modules = dict[str, str]  # by role. Roles that share a module are fused in it, one under the other

_EXPERT = re.compile(r"(?<=^experts\.)\d+")
_BARE_ROLES = ("step_offsets", "rate_logs", "layer_gain")  # parameters, which have no suffix


class Place(NamedTuple):
    module: str
    suffix: str
    shape: Shape  # of all that is stored under the name
    rows: slice
    expert: int | None = None  # its index on the first axis, where a layer's experts are stacked
    is_transposed: bool = False  # stored as [inputs, outputs]
    columns: slice | None = None  # where tables lie side by side

    @property
    def name(self) -> str:
        return self.module + self.suffix


Places = dict[TensorKey, list[Place]]  # each tensor's possible places, the usual one first


class Names(NamedTuple):
    """What a family calls its tensors. A * stands for an expert's number; a module without one stacks them all.

    A module that starts with / lies outside the layers, and holds that role of them all.
    """

    ends: Modules
    layer: str  # what comes before each of the next
    spellings: tuple[Modules, ...]
    prefixes: tuple[str, ...] = ("model.", "")  # of the body: a model that was saved without its head has none
    head_prefixes: tuple[str, ...] = ("",)
    weights: tuple[str, ...] = (".weight",)
    biases: tuple[str, ...] = (".bias",)
    is_transposed: bool = False  # each layer's matrices
    other_ends: Modules | None = None  # those that differ in the spellings after the first

    def but(self, *spellings: Modules) -> "Names":
        """With these changes to a layer's usual modules, in one spelling or in several."""
        return self._replace(spellings=tuple(self.spellings[0] | changes for changes in spellings))

    def places(self, shapes: dict[TensorKey, Shape]) -> Places:
        places: Places = defaultdict(list)
        for modules in self.spellings:
            for key, place in self._spelled(modules, shapes):
                is_bias, is_stacked = key[0].endswith("_bias"), place.expert is not None
                suffixes = (self.biases if is_bias else self.weights) + (("",) if is_stacked else ())
                suffixes = ("",) if key[0] in _BARE_ROLES else suffixes
                prefixes = self.head_prefixes if key[0] == "head" else self.prefixes
                places[key] += [place._replace(module=p + place.module, suffix=s) for s in suffixes for p in prefixes]
        return dict(places)

    def _spelled(self, modules: Modules, shapes: dict[TensorKey, Shape]) -> Iterator[tuple[TensorKey, Place]]:
        """With no prefix and no suffix."""
        fused: dict[tuple[str, bool, int | None], list[TensorKey]] = defaultdict(list)
        for role, layer in shapes:
            module, expert = self._module(modules, role.removesuffix("_bias"), layer)
            fused[module, role.endswith("_bias"), expert].append((role, layer))
        experts = 1 + max((expert or 0 for _, _, expert in fused), default=0)
        for (module, _, expert), keys in fused.items():
            if keys[0][0] == OWN_TABLE:
                yield from _side_by_side(module, keys, *shapes[keys[0]])
                continue
            shape = sum(shapes[key][0] for key in keys), *shapes[keys[0]][1:]
            if keys[0][0] == "filter":  # torch's, with one input channel for each output
                shape = shape[0], 1, shape[1]
            is_transposed = self.is_transposed and len(shape) == 2 and keys[0][1] is not None
            stored = shape[::-1] if is_transposed else shape if expert is None else (experts, *shape)
            end = 0
            for key in keys:
                start, end = end, end + shapes[key][0]
                yield key, Place(module, "", stored, slice(start, end), expert, is_transposed)

    def _module(self, modules: Modules, role: str, layer: int | None) -> tuple[str, int | None]:
        if layer is None:
            others = self.other_ends if modules is not self.spellings[0] else None
            return (self.ends | (others or {}))[role], None
        module, number = modules[_EXPERT.sub("*", role)], _EXPERT.search(role)
        module = module[1:] if module.startswith("/") else self.layer.format(layer) + module
        if number is None:
            return module, None
        return (module.replace("*", number[0]), None) if "*" in module else (module, int(number[0]))


def _side_by_side(module: str, keys: list[TensorKey], rows: int, width: int) -> Iterator[tuple[TensorKey, Place]]:
    for index, key in enumerate(keys):
        columns = slice(index * width, (index + 1) * width)
        yield key, Place(module, "", (rows, len(keys) * width), slice(0, rows), columns=columns)
