"""Token ids to text, one token at a time and at a flat cost for each.

tokenizers' own DecodeStream cannot flush an unfinished end, and its byte fallback gives up a whole run of byte tokens
for one invalid byte. So bytes are put together here, and only other tokens are left to the library.
"""

import codecs
import re
from collections.abc import Sequence
from typing import Any

REPLACEMENT = "\ufffd"
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE writes a printable byte as itself, and the others, in order, from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF = {chr(byte): byte for byte in range(256) if byte not in _UNPRINTABLE}
_BYTE_OF |= {chr(0x100 + index): byte for index, byte in enumerate(_UNPRINTABLE)}
_ESCAPES_REPLACED = dict.fromkeys(range(0xDC80, 0xDD00), REPLACEMENT)


class TextStream:
    """The pieces from `push`, then `finish`, join to the text that the tokens add to that of `prompt`."""

    def __init__(self, backend: Any, prompt: Sequence[int] = ()) -> None:
        self._backend = backend
        decoder = backend.decoder
        self._byte_level = decoder is not None and decoder.decode(["Ã©"]) == "é"
        self._byte_fallback = decoder is not None and decoder.decode(["<0x41>"]) == "A"
        # As in the library, byte fallback gives a U+FFFD for each stray byte, and byte level for each broken character.
        errors = "replace" if self._byte_level else "surrogateescape"
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors)
        # Decoders treat a text's first token differently, so each is decoded after the one before it.
        self._previous = next(([token] for token in reversed(prompt) if backend.id_to_token(token) is not None), [])

    def push(self, token: int) -> str:
        """The text that this token completes, which may be none."""
        spelling = self._backend.id_to_token(token)
        if spelling is None:
            return ""
        data = self._bytes_of(token, spelling)
        self._previous = [token]
        return self._utf8.decode(data).translate(_ESCAPES_REPLACED)

    def bytes_of(self, token: int) -> bytes:
        """What the token would add here."""
        spelling = self._backend.id_to_token(token)
        return b"" if spelling is None else self._bytes_of(token, spelling)

    def finish(self) -> str:
        """An unfinished character, as U+FFFD."""
        return self._utf8.decode(b"", final=True).translate(_ESCAPES_REPLACED)

    def _bytes_of(self, token: int, spelling: str) -> bytes:
        if self._byte_level and all(symbol in _BYTE_OF for symbol in spelling):
            return bytes(_BYTE_OF[symbol] for symbol in spelling)
        if self._byte_level:
            return spelling.encode()
        byte = BYTE_TOKEN.fullmatch(spelling) if self._byte_fallback else None
        # A space that opens the text is left to the decoder, which may drop it.
        if byte and (self._previous or byte[1] != "20"):
            return bytes.fromhex(byte[1])
        known = len(self._decode(self._previous))
        return self._decode([*self._previous, token])[known:].encode()

    def _decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)


def text_of(backend: Any, ids: Sequence[int], prompt: Sequence[int] = ()) -> str:
    stream = TextStream(backend, prompt)
    return "".join(map(stream.push, ids)) + stream.finish()
