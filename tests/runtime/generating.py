"""What the tests of sequences, batches and receipts share."""

from contextlib import contextmanager, suppress
from functools import cache

import numpy as np
import pytest

import intattn
from intattn.runtime.decoding.sampling import Sampler
from intattn.runtime.engine.runner import Pass

# Hot, since the tiny model would otherwise repeat one token.
SAMPLED = {"temperature": 6.0, "top_k": 100, "top_p": 0.95, "min_p": 0.001, "repetition_penalty": 1.1, "seed": 7}
SAMPLED |= {"max_tokens": 12, "stop_tokens": ()}

opened = cache(intattn.load)


def same(a, b):
    return np.array_equal(a, b)


@contextmanager
def passes(interrupt_at=None):
    """Lists the tokens of each pass that reaches the last layer. Raises KeyboardInterrupt after the given slice.

    Drafts follow the clock, so a test that counts decoding passes must turn them off or fix their cost.
    """
    run, rows, slices = Pass._run_slice, [], []

    def watched(self, layers):
        run(self, layers)
        slices.append(layers)
        if len(slices) == interrupt_at:
            raise KeyboardInterrupt
        if not self.layers_left:
            rows.append(self.rows)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Pass, "_run_slice", watched)
        yield rows


@contextmanager
def scripted(tokens):
    """The sampler chooses these tokens, so that a test can spell out a reply."""
    script = iter(tokens)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("intattn.runtime.decoding.sampling.Sampler.next_token", lambda *_: next(script))
        yield


class _MaskedError(Exception):
    pass


def steered(model, text, messages=({"role": "user", "content": "a"},), **options):
    """A chat whose reply is that text and then a stop token, as far as the request goes. None if a mask forbids it."""
    script = iter([*model.tokenizer.backend.encode(text, add_special_tokens=False).ids, model.config.stop_tokens[0]])

    def choose(_, logits, mask=None):
        token = next(script)
        if isinstance(mask, bytes) and not mask[token >> 3] >> (token & 7) & 1:
            raise _MaskedError
        return token

    with pytest.MonkeyPatch.context() as patch, suppress(_MaskedError):
        patch.setattr(Sampler, "_choose", choose)
        patch.setattr(Sampler, "_choose_allowed", choose)
        return model.chat(messages, **{"max_tokens": 4000, "speculate": False} | options)
