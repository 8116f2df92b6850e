"""The memory of a model's caches. Each kind of layer has a group, whose pages are numbered by themselves."""

from typing import NamedTuple, Protocol

import numpy as np

from ...backend import Array, Store, aligned_zeros

PAGE_SIZE = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class Group(Protocol):
    pages: int
    page_bytes: int  # 0 if the model has no such layer
    pieces: int  # that resizing copies one at a time

    def resize(self, pages: int) -> None: ...
    def copy(self, source: list[int], target: list[int]) -> None: ...


class KeyGroup:
    """A page has the keys and values of PAGE_SIZE tokens."""

    def __init__(self, stores: list[Store], window: int = -1) -> None:
        self.stores, self.window, self.pages, self.pieces = stores, window, 0, len(stores)
        self.page_bytes = PAGE_SIZE * sum(store.shape.token_bytes for store in stores)

    def resize(self, pages: int) -> None:
        self.pages = min(self.pages, pages)  # so that it holds for every store, if this is interrupted
        for store in self.stores:
            store.resize(pages * PAGE_SIZE)
        self.pages = pages

    def copy(self, source: list[int], target: list[int]) -> None:
        for store in self.stores:
            store.copy_pages(np.array(source, np.int64), np.array(target, np.int64), PAGE_SIZE)


class StateGroup:
    """A page is the state of all convolutions and delta nets, after some number of tokens."""

    def __init__(self, words: int) -> None:
        self.page_bytes, self.pages, self.pieces = 4 * words, 0, 0
        self.arrays: list[Array] = []
        self.empty = np.zeros(words, np.int32)  # never written, so it takes no memory

    def resize(self, pages: int) -> None:
        added = [aligned_zeros([self.page_bytes])[0].view(np.int32) for _ in range(len(self.arrays), pages)]
        self.arrays, self.pages = self.arrays[:pages] + added, pages

    def copy(self, source: list[int], target: list[int]) -> None:
        for old, new in zip(source, target, strict=True):
            self.arrays[new][:] = self.arrays[old]


class Groups(NamedTuple):
    full: KeyGroup
    sliding: KeyGroup  # its window is the longest of its layers'
    states: StateGroup

    @property
    def each(self) -> tuple[Group, ...]:
        return self.full, self.sliding, self.states

    @property
    def bytes_held(self) -> int:
        return sum(group.pages * group.page_bytes for group in self.each)
