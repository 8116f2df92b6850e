from intattn.runtime.text.assets import TextAssets
from intattn.runtime.text.tokenizer import Tokenizer


class Counted:
    """A backend that lists the size of each text that it encodes, and of each list that it decodes."""

    def __init__(self, backend):
        self.backend, self.sizes = backend, []

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def encode(self, text, **options):
        self.sizes.append(len(text))
        return self.backend.encode(text, **options)

    def decode(self, ids, **options):
        self.sizes.append(len(ids))
        return self.backend.decode(ids, **options)


def counted(backend):
    tokenizer = Tokenizer(TextAssets(backend.to_str()))
    tokenizer.backend = Counted(tokenizer.backend)
    return tokenizer
