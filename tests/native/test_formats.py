"""C follows the same tables as Python: it takes and refuses the same settings and headers."""

import math
import runpy
from pathlib import Path

import numpy as np
import pytest

import intattn
from intattn import options, rows
from intattn.runtime.decoding.settings import Settings
from intattn.runtime.tables import limits, versions
from intattn.runtime.tables.setting_table import CONSTRAINTS, SETTING_RULES, TAGS
from intattn.tiers import registry, selection
from tests.native.api import CModel, CSampler, StatusError, ffi, lib, made, refused, words
from tests.native.forgery import Forgery

NEWER = "newer than this release"
AMENDED = Path(__file__).parents[1] / "release/fixtures/second/amended.export"
ADAPTED = AMENDED.with_name("adapted.export")


def test_the_generated_tables_are_current():
    generated = runpy.run_path(str(Path(__file__).parents[2] / "native/tools/make_formats.py"))["generated"]()
    stale = [path.name for path, text in generated.items() if path.read_text() != text]
    assert len(generated) == 2 and not stale, "run native/tools/make_formats.py"


def test_the_public_headers_limits_are_pythons():
    names = ("ROW_WIDTH", "ROW_KEYS", "HEAD_DIM", "KEYS", "THREADS")
    ours = [rows.MAX_WIDTH, rows.MAX_LENGTH, registry.MAX_HEAD_DIM, options.MAX_KEYS, selection.MAX_THREADS]
    assert [getattr(lib, f"INTATTN_MAX_{name}") for name in names] == ours


def edges():
    """Settings at each limit, and just past it, with whether they are allowed."""
    for name, rule in SETTING_RULES.items():
        for bound, outward in ((rule.low, -1), (rule.high, 1)) if rule.low is not None else ():
            past = bound + outward if rule.kind == "integer" else math.nextafter(bound, outward * math.inf)
            for value, allowed in ((bound, True), (past, False))[: 1 if name == "seed" else 2]:  # it fills its type
                yield {name: [(1, value)] if rule.kind == "biases" else value, "think_end": "a"}, allowed
    for more in (0, 1):
        yield {"stop": ["a"] * (limits.MAX_STOPS + more)}, not more
        for character in "aé€😀":
            yield {"stop": [character * (limits.MAX_STOP_CHARACTERS + more)]}, not more
        for name, character in zip(CONSTRAINTS, "aé😀", strict=True):
            yield {name: f'{{"a":"{character * (limits.MAX_CONSTRAINT_CHARACTERS - 8 + more)}"}}'}, not more
        for name in TAGS:
            yield {"think_end": "a", name: "é" * (limits.MAX_TAG_CHARACTERS + more)}, not more
    yield {"stop": ["a" * 300]}, False
    yield {"think_start": "a"}, False
    yield {"thinking_budget": 1}, False
    yield {"think_end": ""}, False
    yield {"stop": ["a"], "grammar": "a", "call_start": "b"}, True
    yield {"stop": ["a"], "regex": "a", "call_start": "b"}, False


def is_taken(call, refusal):
    try:
        call()
    except refusal:
        return False
    return True


@pytest.mark.parametrize(("settings", "allowed"), list(edges()), ids=lambda value: ascii(value)[:40])
def test_both_take_a_setting_at_its_limit_and_refuse_it_past_that(settings, allowed, small):
    assert is_taken(lambda: Settings.checked(settings, vocab=150, stop_tokens=()), ValueError) == allowed
    assert is_taken(lambda: CSampler(CModel(small("llama")), [1], **settings), StatusError) == allowed


def test_c_takes_a_text_where_it_is_valid_utf8(small):
    model, rng = CModel(small("llama")), np.random.default_rng(0)
    leads = [0x00, 0x7F, 0x80, 0xC1, 0xC2, 0xDF, 0xE0, 0xED, 0xEF, 0xF0, 0xF4, 0xF5, 0xF8, 0xFF]
    followers, taken = [0x41, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0], 0
    for _ in range(1500):
        data = bytes([rng.choice(leads), *rng.choice(followers, rng.integers(4))])
        room = ffi.new("char[]", data + b"\x80\x80\x80")  # which would complete a character, if it were read
        valid = is_taken(data.decode, UnicodeDecodeError)
        assert is_taken(lambda: CSampler(model, [1], regex=(room, len(data))), StatusError) == valid, data  # noqa: B023
        taken += valid
    assert taken > 100


def test_a_program_with_a_later_header_runs_until_it_uses_a_later_setting(small):
    model, size = CModel(small("llama")), ffi.sizeof("intattn_settings")
    room = bytearray(b"\xff" * (size + 8))
    settings = ffi.cast("intattn_settings *", ffi.from_buffer(room))

    def digest(size):
        arguments = model.handle, settings, size, words([1]), 1
        sampler = made("sampler", lib.intattn_sampler_free, lib.intattn_sampler_new_sized, *arguments)
        return ffi.string(lib.intattn_sampler_digest(sampler)).decode()

    lib.intattn_default_settings_sized(model.handle, settings, len(room))
    assert digest(len(room)) == CSampler(model, [1]).digest()
    room[-1] = 1
    with refused("NEWER_VERSION"):
        digest(len(room))
    with refused("BAD_ARGUMENT"):
        digest(8)
    assert NEWER in ffi.string(lib.intattn_status_message(lib.INTATTN_NEWER_VERSION)).decode()


def places(stored, table, path=()):
    """Each object of a header, by its path, with its table."""
    yield path, table
    for name, field in table.items():
        if field.fields and name in stored:
            if field.kind == "objects":
                yield from places(stored[name][0], field.fields, (*path, name, 0))
            else:
                yield from places(stored[name], field.fields, (*path, name))


GONE = object()


def edits(source):
    """Of every field of the header, with what a reader must call the file."""
    for path, table in places(Forgery(source).fields, versions.MODEL_FILE_FIELDS):
        yield path, "novel", 1, NEWER
        for name, field in table.items():
            if name != "checksum":
                yield path, name, 1 if field.kind == "flag" else True, "corrupted"
            if field.since == 1 and name != "checksum":
                yield path, name, GONE, "corrupted"
            if field.choices:
                yield path, name, "novel", NEWER
            if field.choices and field.absent:
                yield path, name, field.absent, "corrupted"
    yield (), "format", 1, "corrupted"


@pytest.mark.parametrize("source", [AMENDED, ADAPTED], ids=lambda path: path.stem)
def test_both_tell_a_later_field_from_a_wrong_one(source, tmp_path):
    for path, name, value, verdict in edits(source):
        forgery = Forgery(source)
        holder = forgery.fields
        for step in path:
            holder = holder[step]
        holder[name] = value
        if value is GONE:
            del holder[name]
        (tmp_path / "edited").write_bytes(data := forgery.with_digests() if path else forgery.with_checksum())
        with pytest.raises(ValueError, match=verdict):
            intattn.load(tmp_path / "edited")
        with refused("NEWER_VERSION" if verdict == NEWER else "CORRUPTED"):
            CModel(data)


def test_a_damaged_name_is_not_a_later_field(tmp_path):
    (tmp_path / "damaged").write_bytes(data := AMENDED.read_bytes().replace(b"qk_norm", b"qk_nors", 1))
    with pytest.raises(ValueError, match="corrupted"):
        intattn.load(tmp_path / "damaged")
    with refused("CORRUPTED"):
        CModel(data)
