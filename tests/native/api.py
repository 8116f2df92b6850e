"""The whole-model C API, as the extension module holds it."""

import numpy as np
import pytest

import intattn

native = pytest.importorskip("intattn._native")
ffi, lib = native.ffi, native.lib
C_TIERS = [tier for tier in intattn.available_tiers() if tier != "numba"]


class StatusError(Exception):
    pass


def ok(status):
    if status:
        raise StatusError(ffi.string(ffi.cast("intattn_status", status)).removeprefix("INTATTN_"))


def refused(status):
    return pytest.raises(StatusError, match=f"^({status})$")


def made(kind, destroy, make, *arguments):
    out = ffi.new(f"intattn_{kind} **")
    status = make(*arguments, out)
    assert (out[0] == ffi.NULL) == bool(status)
    ok(status)
    return ffi.gc(out[0], destroy)


def words(values):
    return ffi.from_buffer("int32_t[]", np.ascontiguousarray(values, np.int32))


def copied(pointer, count):
    return np.frombuffer(ffi.buffer(pointer, 4 * count), np.int32).copy()


class CModel:
    def __init__(self, path_or_bytes, tier=None, threads=2):
        name = ffi.new("char[]", tier.encode()) if tier else ffi.NULL
        options = ffi.new("intattn_model_options *", (name, threads))
        if isinstance(path_or_bytes, bytes):
            call = lib.intattn_model_open_memory, path_or_bytes, len(path_or_bytes)
        else:
            call = lib.intattn_model_open, str(path_or_bytes).encode()
        self.handle = made("model", lib.intattn_model_close, *call, options)
        self.facts = lib.intattn_model_describe(self.handle)

    def sequence(self, reserved=0):
        return CSequence(self, lib.intattn_sequence_new, reserved)

    def restore(self, blob):
        return CSequence(self, lib.intattn_sequence_restore, ffi.from_buffer(blob), len(blob))

    def token_bytes(self, token, opens_text=False):
        start, size = ffi.new("char **"), ffi.new("size_t *")
        ok(lib.intattn_token_bytes(self.handle, token, opens_text, start, size))
        return ffi.unpack(start[0], size[0])


class CSequence:
    def __init__(self, model, make, *arguments):
        self.model = model
        self.handle = made("sequence", lib.intattn_sequence_free, make, model.handle, *arguments)

    def __len__(self):
        return lib.intattn_sequence_length(self.handle)

    def tokens(self):
        return copied(lib.intattn_sequence_tokens(self.handle), len(self)).tolist()

    def logits(self):
        out = ffi.new("int32_t **")
        ok(lib.intattn_sequence_logits(self.handle, out))
        return copied(out[0], self.model.facts.vocab)

    def feed(self, ids):
        ok(lib.intattn_sequence_feed(self.handle, words(ids), len(ids)))
        return self.logits()

    def feed_all_logits(self, ids):
        rows = np.empty((len(ids), self.model.facts.vocab), np.int32)
        ok(lib.intattn_sequence_feed_all_logits(self.handle, words(ids), len(ids), words(rows)))
        return rows

    def begin(self, ids):
        ok(lib.intattn_sequence_begin(self.handle, words(ids), len(ids)))

    def step(self, layers=None, tokens=None):
        done = ffi.new("int *")
        ok(lib.intattn_sequence_step(self.handle, layers or 0, tokens or 0, done))
        return self.logits() if done[0] else None

    def rewind(self, length):
        ok(lib.intattn_sequence_rewind(self.handle, length))

    def save(self, short_by=0):
        room = bytearray(lib.intattn_sequence_saved_size(self.handle) - short_by)
        ok(lib.intattn_sequence_save(self.handle, ffi.from_buffer(room), len(room)))
        return bytes(room)


class CSampler:
    """Takes the settings of `Model.generate`."""

    def __init__(self, model, prompt, *, stop=(), stop_tokens=None, logit_bias=(), **given):
        self.model, kept = model, []

        def text(string):
            kept.append(ffi.new("char[]", string.encode()))
            return kept[-1], len(string.encode())

        settings = ffi.new("intattn_settings *", lib.intattn_default_settings(model.handle))
        for name, value in given.items():
            setattr(settings, name, text(value) if isinstance(value, str) else value)
        stops, biases = ffi.new("intattn_text[]", list(map(text, stop))), ffi.new("intattn_bias[]", list(logit_bias))
        settings.stops, settings.stop_count = stops, len(stops)
        settings.biases, settings.bias_count = biases, len(biases)
        if stop_tokens is not None:
            kept.append(ffi.new("int32_t[]", list(stop_tokens)))
            settings.stop_tokens, settings.stop_token_count = kept[-1], len(stop_tokens)
        arguments = model.handle, settings, words(prompt), len(prompt)
        self.handle = made("sampler", lib.intattn_sampler_free, lib.intattn_sampler_new, *arguments)

    def next(self, logits, mask=None):
        token = ffi.new("int32_t *")
        ok(lib.intattn_sampler_next(self.handle, words(logits), ffi.NULL if mask is None else mask, token))
        return token[0]

    def finish_reason(self):
        return (None, "stop", "length")[lib.intattn_sampler_finish_reason(self.handle)]

    def digest(self):
        return ffi.string(lib.intattn_sampler_digest(self.handle)).decode()


def generate(model, prompt, **settings):
    """The tokens, the finish reason and the digest."""
    sampler, sequence, tokens = CSampler(model, prompt, **settings), model.sequence(), []
    while not sampler.finish_reason():
        tokens.append(sampler.next(sequence.feed(tokens[-1:] or prompt)))
    return tokens, sampler.finish_reason(), sampler.digest()
