"""What C would need `decimal` or a tokenizer to work out. An exported file carries it: see docs/model-file.md."""

import numpy as np

from ...fixed import scale_pair
from ..architectures.config import Config
from ..engine.engine import embedding_scale, score_scale
from ..engine.rope import frequencies
from ..formats.model_layout import export_digest, hashes_of
from ..formats.tensors import Tensors
from ..identity import Identity
from ..text.assets import TextAssets
from ..text.stream import TextStream
from ..text.tokenizer import Tokenizer
from ..text.vocabulary import Vocabulary


def derived_tensors(config: Config, text: TextAssets) -> Tensors:
    spellings = _token_bytes(config.vocab, text)
    angles = [angle for rope in zip(config.ropes, config.rope_dims, strict=True) for angle in frequencies(*rope)]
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


def check_export(identity: Identity, config: Config, text: TextAssets) -> None:
    """A model's digest speaks for an export only if its derived tensors are those that follow from the model."""
    if identity.export is not None and identity.export != export_digest(
        identity.digest, hashes_of(derived_tensors(config, text))
    ):
        raise ValueError(
            f"{identity.origin} holds derived tensors that are not its model's: do not trust it, and export it again"
        )


def _token_bytes(vocab: int, text: TextAssets) -> list[bytes]:
    """Of each token in the middle of a text, and then of each at a text's start."""
    if text.tokenizer_json is None:
        return [b""] * (2 * vocab)
    backend = Tokenizer(text).backend
    return [*Vocabulary(backend, vocab, ()).table, *map(TextStream(backend).bytes_of, range(vocab))]
