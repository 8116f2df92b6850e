"""Every token's bytes, and tokens that spell exactly some given bytes."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

from .stream import TextStream


class Vocabulary:
    """Of a model with `size` logits. A token's bytes are those that it adds in the middle of a text."""

    def __init__(self, backend: Any, size: int, also_special: Collection[int]) -> None:
        self._backend, self.size = backend, size
        self._stream = TextStream(backend, backend.encode("a", add_special_tokens=False).ids)
        flagged = (token for token, added in backend.get_added_tokens_decoder().items() if added.special)
        self.special = frozenset(token for token in (*flagged, *also_special) if token < size)  # these are not text

    def bytes_of(self, token: int) -> bytes:
        return self._stream.bytes_of(token)

    @cached_property
    def table(self) -> list[bytes]:
        return [self.bytes_of(token) for token in range(self.size)]

    def special_token(self, spelling: str) -> int | None:
        token = self._backend.token_to_id(spelling)
        return token if token in self.special else None

    def token_of(self, data: bytes) -> int | None:
        return self._by_bytes.get(data)

    def tag_tokens(self, tag: str) -> list[int]:
        """Those that spell it, special ones included."""
        token = self._backend.token_to_id(tag)
        if token is not None and token < self.size and self.bytes_of(token) == tag.encode():
            return [token]
        head, bracket, rest = tag.partition(">")
        return self.tag_tokens(head + bracket) + self.spell(rest) if rest else self.spell(tag)

    def spell(self, text: str) -> list[int]:
        """The tokenizer's own tokens, unless it would add to the text, change it or read a special token in it."""
        data = text.encode()
        for anchor in ("", "\n"):  # the second takes the space that some tokenizers put before a text
            tokens = self._backend.encode(anchor + text, add_special_tokens=False).ids
            count = spelled = 0
            while spelled < len(data) and count < len(tokens):
                count += 1
                spelled += len(self.bytes_of(tokens[-count]))
            tail = tokens[len(tokens) - count :]
            is_text = all(token < self.size and token not in self.special for token in tail)
            if is_text and b"".join(map(self.bytes_of, tail)) == data:
                return tail
        return self._longest_first(data)

    @cached_property
    def _by_bytes(self) -> dict[bytes, int]:
        return {data: token for token, data in enumerate(self.table) if data and token not in self.special}

    def _longest_first(self, data: bytes) -> list[int]:
        tokens, start, longest = [], 0, max(map(len, self._by_bytes))
        while start < len(data):
            ends = range(min(start + longest, len(data)), start, -1)
            end = next((end for end in ends if data[start:end] in self._by_bytes), None)
            if end is None:
                raise ValueError(f"the model has no token for the byte {data[start]:#04x}")
            tokens.append(self._by_bytes[data[start:end]])
            start = end
        return tokens
