"""When a reply stops, and what its text is, by the rules of version 1 of the receipt format."""

from .reply import Reply
from .tokenizer import Tokenizer


class ReleasedReply(Reply):
    def __init__(self, tokenizer: Tokenizer, stops: tuple[str, ...]) -> None:
        super().__init__(tokenizer, stops)
