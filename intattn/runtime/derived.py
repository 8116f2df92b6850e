"""What C would need `decimal` or a tokenizer to work out. An exported file carries it: see docs/model-file.md."""

import numpy as np

from ..fixed import scale_pair
from .config import Config
from .engine.engine import embedding_scale, score_scale
from .engine.rope import frequencies
from .formats.tensors import Tensors
from .text.assets import TextAssets
from .text.stream import TextStream
from .text.tokenizer import Tokenizer
from .text.vocabulary import Vocabulary


def derived_tensors(config: Config, text: TextAssets) -> Tensors:
    spellings = _token_bytes(config.vocab, text)
    angles = [angle for rope in config.ropes for angle in frequencies(rope, config.head_dim)]
    tensors: Tensors = {
        "frequencies": np.array(angles, np.int64),
        "longest_context": np.array([config.longest_context], np.int64),
        "scales": np.array([*scale_pair(config.norm_eps), *embedding_scale(config)], np.int32),
        "score_scales": np.array([score_scale(config, rope) for rope in config.ropes]).view(np.int64),
        "softcaps": np.array([config.score_softcap, config.logit_softcap]).view(np.int64),
        "token_ends": np.cumsum([len(spelling) for spelling in spellings], dtype=np.int32),
        "token_bytes": np.frombuffer(b"".join(spellings) + b"\0", np.uint8),  # so that it is never empty
    }
    return {f"derived.{name}": tensor for name, tensor in tensors.items()}


def _token_bytes(vocab: int, text: TextAssets) -> list[bytes]:
    """Of each token in the middle of a text, and then of each at a text's start."""
    if text.tokenizer_json is None:
        return [b""] * (2 * vocab)
    backend = Tokenizer(text).backend
    return [*Vocabulary(backend, vocab, ()).table, *map(TextStream(backend).bytes_of, range(vocab))]
