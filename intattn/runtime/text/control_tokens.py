"""Keeping a message's text from becoming the tokens that give a conversation its structure.

The template is rendered a second time, with a stand-in for each character of the caller's that could be the bracket
of a control token. The control tokens left in that rendering are the template's own, however it cut, joined or trimmed
the messages. If the true rendering has just those, nothing more is needed.
"""

import json
import re
import sys
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

from .chat_template import ChatTemplate
from .conversation import ROLES, Conversation

_BRACKET_CATEGORIES = ("Ps", "Pe", "Sm")  # such as [, ] and < | >
_TAG = re.compile(r"""[<\[][^\s<>\[\]'"]+[>\]]""")
# Ideographs that are printable and have no case, so that a template's filters leave them as they are.
_FIRST_STAND_IN = 0x20000


class Found(NamedTuple):
    token: int
    start: int
    end: int


class ControlTokens:
    def __init__(self, backend: Any, template: ChatTemplate, named: set[str]) -> None:
        from tokenizers import Tokenizer, models

        self._backend = backend
        self._template = template
        self._added = backend.get_added_tokens_decoder()
        # Matches added tokens just as the backend does, and gives the text between them as one unknown word.
        self._finder = Tokenizer(models.WordLevel({"": 0}, ""))
        self._finder.normalizer = backend.normalizer
        self._finder.add_tokens(list(self._added.values()))
        self._from_finder = {self._finder.token_to_id(added.content): token for token, added in self._added.items()}

        # Some tokenizers do not flag their turn markers as special.
        framing = {found.token for found in self._find_added(template.frame)}
        marks = named | {self._added[token].content for token in framing if _brackets(self._added[token].content)}
        self._spellings = {
            token: added.content
            for token, added in self._added.items()
            if added.content.strip() and (added.special or added.content in marks)
        }

    @property
    def tokens(self) -> set[int]:
        return set(self._spellings)

    def turn_end(self) -> list[int]:
        """The control token with which the template closes a reply, if it does."""
        return [found.token for found in self._find(self._template.after_reply.lstrip()) if found.start == 0]

    def encode(self, conversation: Conversation, text: str) -> list[int]:
        """The ids of `text`, which is the conversation's rendering, with only the template's control tokens."""
        disguise = _Disguise(text, set(self._spellings.values()), self._template.source)
        disguised = conversation.with_strings(disguise.hide)
        if disguised != conversation:
            rendering = self._template.render(disguised)
            own = self._find(rendering)
            if [found.token for found in own] != [found.token for found in self._find(text)]:
                return self._encode_with_only(own, rendering, disguise)
        return self._backend.encode(text, add_special_tokens=False).ids

    def _find_added(self, text: str) -> list[Found]:
        encoding = self._finder.encode(text)
        pairs = zip(encoding.ids, encoding.offsets, strict=True)
        return [Found(self._from_finder[token], *span) for token, span in pairs if token in self._from_finder]

    def _find(self, text: str) -> list[Found]:
        return [found for found in self._find_added(text) if found.token in self._spellings]

    def _encode_with_only(self, own: list[Found], rendering: str, disguise: "_Disguise") -> list[int]:
        """In one piece, so that prefix spaces fall as usual, by a tokenizer that knows control tokens by aliases."""
        from tokenizers import AddedToken, Tokenizer

        mark = disguise.unused_character()
        aliases = {found.token: f"{mark}{found.token}{mark}" for found in own}
        pieces = []
        position = 0
        for found in own:
            pieces += [disguise.reveal(rendering[position : found.start]), aliases[found.token]]
            position = found.end
        text = "".join(pieces) + disguise.reveal(rendering[position:])

        added = {token: entry for token, entry in self._added.items() if token not in self._spellings}
        added |= {token: AddedToken(alias, normalized=False) for token, alias in aliases.items()}
        aliased = Tokenizer(self._backend.model)
        aliased.normalizer = self._backend.normalizer
        aliased.pre_tokenizer = self._backend.pre_tokenizer
        aliased.add_tokens(list(added.values()))
        true_ids = {aliased.token_to_id(entry.content): token for token, entry in added.items()}
        encoding = aliased.encode(text)
        ids: list[int] = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            ids += [true_ids[token]] if token in true_ids else self._as_text(token, text[start:end])
        return ids

    def _as_text(self, token: int, source: str) -> list[int]:
        """A vocabulary may hold a control token as an ordinary piece too, which is then spelled out."""
        spelling = self._spellings.get(token)
        if spelling is None or spelling not in source:
            return [token]
        return [piece.id for character in spelling for piece in self._backend.model.tokenize(character)]


def _brackets(spelling: str) -> set[str]:
    """The characters that set a token apart from words: its brackets, or else its first if that is punctuation."""
    brackets = {character for character in spelling if unicodedata.category(character) in _BRACKET_CATEGORIES}
    first = spelling.strip()[:1]
    return brackets or ({first} if first and not first.isalnum() else set())


class _Disguise:
    """Stand-ins that `text` does not hold, so that no caller can supply one."""

    def __init__(self, text: str, spellings: set[str], template: str) -> None:
        characters = set(text)
        candidates = map(chr, range(_FIRST_STAND_IN, sys.maxunicode))
        escapes = set(re.findall(r"(?=(\\ud[89ab]\w\w\\ud\w{3}))", text))
        self._unused: Iterator[str] = (c for c in candidates if c not in characters and _escaped(c) not in escapes)
        brackets = set().union(*map(_brackets, spellings))
        # A normalizer may turn a full-width bracket into a plain one.
        brackets |= {c for c in characters if brackets.intersection(unicodedata.normalize("NFKC", c))}
        self._words = [spelling for spelling in spellings if not _brackets(spelling) and spelling in text]
        hidden = sorted(brackets | {word[0] for word in self._words})
        self._stand_ins = {character: self.unused_character() for character in hidden}
        self._table = {ord(bracket): self._stand_ins[bracket] for bracket in brackets}
        # The template may look for its own tags in a message, as for </think>.
        tags = {tag for tag in _TAG.findall(template) if not any(s in tag or tag in s for s in spellings)}
        self._tags = re.compile(f"({'|'.join(map(re.escape, sorted(tags))) or '(?!)'})")

    def unused_character(self) -> str:
        if (character := next(self._unused, None)) is None:
            raise ValueError("messages hold too many different characters")
        return character

    def hide(self, text: str) -> str:
        pieces = self._tags.split(text)
        pieces[::2] = [piece.translate(self._table) for piece in pieces[::2]]
        text = "".join(pieces)
        for word in self._words:
            if text not in ROLES:  # a role's name may be a token, and is the template's to write
                text = text.replace(word, self._stand_ins[word[0]] + word[1:])
        return text

    def reveal(self, text: str) -> str:
        for character, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, character).replace(_escaped(stand_in), _escaped(character))
        return text


def _escaped(character: str) -> str:
    """As `tojson(ensure_ascii=True)` writes it."""
    return json.dumps(character)[1:-1]
