"""Shared by the tests of conversion, model files and families."""

import numpy as np

from intattn import tiers
from intattn.runtime.checkpoint.convert import convert
from intattn.runtime.checkpoint.reader import Checkpoint
from intattn.runtime.engine.engine import Engine
from intattn.runtime.engine.pages import Past, as_tokens
from intattn.runtime.engine.runner import Pass, Runner


class Edited:
    """A checkpoint's tensors in float32, after `edit(role, layer, tensor)` has changed them in place."""

    def __init__(self, folder, edit):
        self._checkpoint, self._edit = Checkpoint.open(folder), edit
        self.config = self._checkpoint.config

    def tensor(self, role, layer=None):
        tensor = self._checkpoint.tensor(role, layer).astype(np.float32)
        self._edit(role, layer, tensor)
        return tensor


def tensors_of(source, tier=None, threads=1):
    return convert(source, tiers.backend(tier), threads)


def engine_logits(config, tensors, ids, *, tier=None, threads=1, cuts=(), precision="int8"):
    """Every token's logits, with a new pass starting at each of `cuts`."""
    runner, past, logits = Runner(Engine(config, tensors.items(), tier, threads, precision)), Past(), []
    for tokens in np.split(np.array(ids, np.int64), cuts):
        current = Pass(runner, [(past, as_tokens(tokens.tolist()))])
        current.run()
        logits.append(current.logits(list(range(len(tokens)))))
        (past,) = current.pasts
    return np.concatenate(logits)


def mean_kl(float_logits, logits):
    """From the definition, in float64, apart from the code that `intattn eval` uses."""
    p, q = (np.exp(z - z.max(axis=1, keepdims=True)) for z in (float_logits.astype(np.float64), logits / 2**16))
    p, q = (weights / weights.sum(axis=1, keepdims=True) for weights in (p, q))
    return (p * np.log(p / q)).sum(axis=1).mean()
