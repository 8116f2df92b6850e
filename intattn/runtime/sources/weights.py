"""Float tensors by role: what any source of them provides, and those of a checkpoint."""

from dataclasses import replace
from functools import cached_property
from typing import Generic, Protocol, TypeVar

import numpy as np

from ..architectures.config import Config
from ..architectures.encoder_config import EncoderConfig
from ..architectures.names import Names, Place
from ..architectures.parts import EMBEDDING, HEAD, TensorKey, tensor_shapes
from .shards import Shards

Kind_co = TypeVar("Kind_co", Config, EncoderConfig, covariant=True)
Kind = TypeVar("Kind", Config, EncoderConfig)


class Source(Protocol[Kind_co]):
    """A checkpoint, or a model made from a formula."""

    @property
    def config(self) -> Kind_co: ...

    def tensor(self, role: str, layer: int | None = None) -> np.ndarray:
        """One tensor of `tensor_shapes(config)`, as float32, float16 or bfloat16."""
        ...


WeightSource = Source[Config]


class StoredWeights(Generic[Kind]):
    """A checkpoint's own tensors, found as transformers finds them. It checks their headers, and reads none."""

    def __init__(self, name: str, declared: Kind, names: Names, shards: Shards) -> None:
        self._name, self._shards = name, shards
        self._declared: Kind = declared
        is_tied = isinstance(declared, Config) and declared.tied_head
        places = names.places(tensor_shapes(replace(declared, tied_head=False) if is_tied else declared))  # type: ignore[call-arg]
        self._places: dict[TensorKey, Place] = {}
        for key, possible in places.items():
            if found := next((place for place in possible if place.name in shards), None):
                shards.check(found.name, found.shape)
                self._places[key] = found
        if is_tied and (either := self._places.get(EMBEDDING) or self._places.get(HEAD)):
            self._places = dict.fromkeys((EMBEDDING, HEAD), either) | self._places
        if missing := [places[key][0].name for key in tensor_shapes(declared) if key not in self._places]:
            raise ValueError(f"model {name!r} lacks tensor {missing[0]} ({len(set(missing))} missing in all)")

    @cached_property
    def config(self) -> Kind:
        """A stored head that differs from the embedding overrules tie_word_embeddings."""
        declared = self._declared
        if isinstance(declared, Config) and declared.tied_head and self._places[EMBEDDING] != self._places[HEAD]:
            return replace(declared, tied_head=np.array_equal(self.tensor(*EMBEDDING), self.tensor(*HEAD)))
        return declared

    def tensor(self, role: str, layer: int | None = None) -> np.ndarray:
        if (role, layer) not in self._places:
            raise ValueError(f"model {self._name!r} has no tensor with role {role!r} and layer {layer!r}")
        return self._shards.read_place(self._places[role, layer])

    def unused(self) -> list[str]:
        """Early checkpoints also store RoPE's frequencies, which follow from the config."""
        used = {place.name for place in self._places.values()}
        return sorted(name for name in self._shards if name not in used and ".rotary_emb." not in name)
