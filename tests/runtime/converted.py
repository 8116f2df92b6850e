"""Shared by the tests of conversion, model files and families."""

import numpy as np

from intattn.backend import padded_width
from intattn.runtime.architectures.parts import all_parts
from intattn.runtime.conversion.recipe import Recipe
from intattn.runtime.engine.engine import Engine
from intattn.runtime.engine.past import Past, as_tokens
from intattn.runtime.engine.runner import Addition, Pass, Runner
from intattn.runtime.formats.model_layout import hashes_of, model_digest
from intattn.runtime.formats.model_writer import ModelWriter
from intattn.runtime.sources.checkpoint import Checkpoint
from intattn.runtime.text.assets import TextAssets


class Edited:
    """A checkpoint's tensors in float32, after `edit(role, layer, tensor)` has changed them in place."""

    def __init__(self, folder, edit):
        self._checkpoint, self._edit = Checkpoint.open(folder), edit
        self.config = self._checkpoint.config

    def tensor(self, role, layer=None):
        tensor = self._checkpoint.tensor(role, layer).astype(np.float32)
        self._edit(role, layer, tensor)
        return tensor


def converted(source, weights=None, tier=None, threads=1):
    """Its config and its tensors, by default in the default format."""
    recipe = Recipe(source, "made", TextAssets(), tier, threads)
    config, parts = recipe.conversion(weights or recipe.default_weights())
    return config, {name: tensor for part in parts() for name, tensor in part.items()}


def tensors_of(source, tier=None, threads=1):
    return converted(source, "int8", tier, threads)[1]


def engine_logits(config, tensors, ids, *, tier=None, threads=1, cuts=(), precision="int8"):
    """Every token's logits, with a new pass starting at each of `cuts`."""
    runner, past, logits = Runner(Engine(config, tensors.items(), tier, threads, precision)), Past(), []
    for tokens in np.split(np.array(ids, np.int64), cuts):
        current = Pass(runner, [Addition(past, as_tokens(tokens.tolist()))])
        current.run()
        logits.append(current.logits(list(range(len(tokens)))))
        (past,) = current.pasts
    return np.concatenate(logits)


def mean_kl(float_logits, logits):
    """From the definition, in float64, apart from the code that `intattn eval` uses."""
    p, q = (np.exp(z - z.max(axis=1, keepdims=True)) for z in (float_logits.astype(np.float64), logits / 2**16))
    p, q = (weights / weights.sum(axis=1, keepdims=True) for weights in (p, q))
    return (p * np.log(p / q)).sum(axis=1).mean()


def write_model(file, config, tensors, text, **label):
    writer = ModelWriter(file, config, text, **label)
    writer.add(tensors)
    return writer.finish()


def digest_of(config, tensors, text):
    return model_digest(config, hashes_of(tensors), text)


def matrices(config):
    """By path: its rows and its padded width, and the bits of a weight."""
    found = (part for part in all_parts(config) if part.kind == "matrix")
    return {part.path: ((part.rows, padded_width(part.width, 64)), part.bits) for part in found}
