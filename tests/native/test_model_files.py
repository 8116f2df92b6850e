import numpy as np
import pytest

import intattn
from intattn.runtime.loading.files import convert_to_file, describe_file
from tests.checkpoints import VOCAB, save_llama
from tests.native.api import CModel, StatusError, ffi, lib, made, refused
from tests.native.forgery import Forgery
from tests.runtime.generating import opened
from tests.runtime.text.layouts import PIECES, piece_tokenizer


def double(value):
    return np.float64(value).view(np.int64)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "lfm2", "qwen3_5_text", "gemma4_text"])
def test_a_forgery_that_changes_nothing_is_the_file_itself(family, small):
    assert Forgery(small(family)).with_digests() == small(family).read_bytes()


def test_each_tokens_bytes_are_pythons(tiny, export, tmp_path):
    model = CModel(export(tiny))
    assert [model.token_bytes(token) for token in range(VOCAB)] == [*map(opened(tiny).token_bytes, range(VOCAB))]
    piece_tokenizer().save(str(save_llama(tmp_path) / "tokenizer.json"))
    model, word = CModel(export(tmp_path)), PIECES.index("▁a")
    assert (model.token_bytes(word), model.token_bytes(word, opens_text=True)) == (b" a", b"a")
    assert model.token_bytes(0xC3) == b"\xc3" and model.token_bytes(VOCAB - 1) == b""


def test_what_is_no_exported_file_is_refused_by_cause(tiny, small, tmp_path):
    convert_to_file(tiny, tmp_path / "plain", revision=None, tier=None, threads=None)
    for status, source in (
        ("CANNOT_READ", tmp_path / "missing"),
        ("CANNOT_READ", tmp_path),
        ("WRONG_FORMAT", tiny / "model.safetensors"),
        ("WRONG_FORMAT", tiny / "config.json"),
        ("NOT_EXPORTED", tmp_path / "plain"),
    ):
        with refused(status):
            CModel(source)
    with refused("UNKNOWN_TIER"):
        CModel(small("llama"), tier="numba")
    with refused("BAD_ARGUMENT"):
        CModel(small("llama"), threads=257)


def test_a_reader_that_fails_is_not_asked_again(small):
    whole, calls = small("llama").read_bytes(), []

    @ffi.callback("intattn_reader")
    def read(context, offset, buffer, count):
        calls.append(offset)
        ffi.memmove(buffer, whole[offset : offset + count], count)
        return len(calls) == 9

    with refused("CANNOT_READ"):
        made("model", lib.intattn_model_close, lib.intattn_model_open_reader, read, ffi.NULL, len(whole), ffi.NULL)
    assert len(calls) == 9


def test_every_cut_every_extension_and_every_changed_byte_is_noticed(small):
    whole, rng = small("mistral").read_bytes(), np.random.default_rng(0)
    header = 8 + int.from_bytes(whole[:8], "little")
    for size in (*range(40), header - 1, header, *rng.integers(0, len(whole), 50), len(whole) - 1):
        with refused("TRUNCATED"):
            CModel(whole[:size])
    with refused("CORRUPTED"):
        CModel(whole + b"\0")
    for place in (*range(header), *rng.integers(header, len(whole), 200), len(whole) - 1):
        with pytest.raises(StatusError):
            CModel(whole[:place] + bytes([whole[place] ^ 1 << rng.integers(8)]) + whole[place + 1 :], threads=1)


@pytest.mark.parametrize("name", ["layers.1.down.codes", "text", "derived.frequencies", "derived.token_bytes"])
def test_a_changed_tensor_under_a_valid_checksum_is_refused_by_both_readers(name, small, tmp_path):
    forgery = Forgery(small("qwen3"))
    forgery.tensors[name][0] ^= 1
    (tmp_path / "forged").write_bytes(forgery.with_checksum())
    with refused("CORRUPTED"):
        CModel(tmp_path / "forged")
    with pytest.raises(ValueError, match=r"do not match its (export )?digest"):
        intattn.load(tmp_path / "forged")


@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        ("embedding.codes", -1, -128),
        *(("layers.0.out.row_scales", 3, value) for value in (0, -1, 2**30 + 1)),
        *(("layers.1.q_norm.codes", -1, value) for value in (2**30 + 1, -(2**31))),
        *((name, 0, value) for name in ("final_norm.exponent", "head.exponent") for value in (401, -401)),
        *(("layers.0.ratios", 0, value) for value in (-1, 2**31 + 1)),
        *(("wide_layers", 1, value) for value in (2, -1)),
        *(("derived.longest_context", 0, value) for value in (255, 2**31)),
        *(("derived.scales", index, value) for index in range(4) for value in (-(2**31), 5)),
        *((f"derived.{name}", 0, double(x)) for name in ("softcaps", "score_scales") for x in (np.nan, np.inf, -1)),
        *(("derived.token_ends", index, value) for index, value in ((0, -1), (-1, 1), (7, 2**31 - 1))),
    ],
)
def test_a_value_out_of_range_is_refused_under_valid_digests(name, index, value, small):
    forgery = Forgery(small("qwen3"))
    forgery.tensors[name][index] = value
    with refused("CORRUPTED"):
        CModel(forgery.with_digests())


@pytest.mark.parametrize(
    "change",
    [
        *({name: value} for name in ("vocab", "hidden", "mlp", "layers", "heads") for value in (0, 3, 2**31, 2**70)),
        *({"kv_heads": value} for value in (0, 3, -1, 1.0, "1", None)),
        *({"head_dim": value} for value in (127, 64, 514)),
        *({"layer_ropes": value} for value in ([0], [0, 1], [0, -1], [0] * 2000, {})),
        *({"layer_windows": value} for value in ([-2, -1], [2**31, 1], [[1], 1])),
        *({"ropes": value} for value in ([], [{}] * 2, [{}] * 3)),
        *({"stop_tokens": value} for value in ([150], [-1], 7)),
        *({name: True} for name in ("tied_head", "qkv_bias", "mlp_bias", "output_norms")),
        *({"qk_norm": value} for value in (False, 1)),
        *({"weights": value} for value in ("fit4", "int8")),
        {"context": 0},
        *({name: True} for name in ("layer_norm", "whole_qk_norm", "plain_mlp", "learned_positions", "fine_embedding")),
        *({"layer_needs": value} for value in ([0], [8, 0], [-1, 0], [4, 0])),
        {"experts": 2},
    ],
    ids=lambda change: str(change)[:40],
)
def test_a_config_that_is_invalid_or_is_not_the_tensors_is_refused_under_valid_digests(change, small):
    forgery = Forgery(small("qwen3", precision="fast"))  # whose version has every field
    forgery.config |= change
    with refused("CORRUPTED"):
        CModel(forgery.with_digests())


WRONG_LAYERS = {
    "qwen3_moe": dict(
        experts=(0, 2, 4, 1025), active_experts=(0, 4, -1), expert_mlp=(0, 71, 2**31), dense_layers=([], [0], [2], [-1])
    ),
    "lfm2": dict(
        layer_mixers=([0], [0, 0], [1, 0], [0, 2], [0, 3]), conv_taps=(0, 1, 4, 9), layer_windows=([3, -1], [-1, 3])
    ),
    "qwen3_5_text": dict(
        delta_key_heads=(0, 2, 3), delta_heads=(0, 1, 2**31), delta_key_dim=(0, 17, 32), delta_dim=(16, 33, 208)
    ),
    "gemma4_text": dict(
        shared_layers=(1, 3, 4, -1),
        shared_mlp=(96, 2**31),
        own_embedding=(0, 11, 2**31),
        full_head_dim=(16, 31, 514),
        full_kv_heads=(2, 3),
        layer_windows=([2, -1, -1, 2], [2] * 4),
    ),
}


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [(family, name, value) for family, wrong in WRONG_LAYERS.items() for name in wrong for value in wrong[name]],
    ids=str,
)
def test_layers_that_are_not_the_tensors_are_refused_by_both_readers(family, name, value, small, tmp_path):
    forgery = Forgery(small(family))
    forgery.config[name] = value
    (tmp_path / "forged").write_bytes(forgery.with_digests())
    with refused("CORRUPTED"):
        CModel(tmp_path / "forged")
    with pytest.raises(ValueError, match="corrupted"):
        describe_file(tmp_path / "forged", 1)


def test_an_export_cannot_reach_past_its_learned_positions(small):
    forgery = Forgery(small("gpt2"))
    forgery.tensors["derived.longest_context"][0] += 1
    with refused("CORRUPTED"):
        CModel(forgery.with_digests())


@pytest.mark.parametrize(
    "change",
    [
        *({"shape": value} for value in ([], [0], [2**40, 2**40], [128, 150], [150, 128, 1], [19200])),
        *({"data_offsets": value} for value in ([0, 19200], [2**62, 2**62 + 19200], [-19200, 0], [0])),
        *({"dtype": value} for value in ("U8", "F32", "I64")),
        {"more": 1},
    ],
    ids=str,
)
def test_a_table_that_lies_is_refused_under_valid_digests(change, small):
    forgery = Forgery(small("qwen3"))
    forgery.table["embedding.codes"] |= change
    with refused("CORRUPTED"):
        CModel(forgery.with_digests())


def test_a_header_that_promises_terabytes_is_refused_for_its_size(small):
    forgery = Forgery(small("llama"))
    start, _ = forgery.table["text"]["data_offsets"]
    forgery.table["text"] |= {"shape": [2**42], "data_offsets": [start, start + 2**42]}
    with refused("TRUNCATED"):
        CModel(forgery.with_checksum())


@pytest.mark.parametrize("field", ["format", "arithmetic"])
def test_a_newer_version_is_named(field, small):
    forgery = Forgery(small("llama"))
    forgery.fields[field] = 99
    with refused("NEWER_VERSION"):
        CModel(forgery.with_checksum())


def test_derived_numbers_that_are_in_range_but_false_show_in_the_export_digest_and_to_info(small, tmp_path):
    forgery, honest = Forgery(small("llama")), CModel(small("llama"))
    forgery.tensors["derived.frequencies"][0] //= 2
    (tmp_path / "forged").write_bytes(forgery.with_digests())
    forged = CModel(tmp_path / "forged")
    assert ffi.string(forged.facts.digest) == ffi.string(honest.facts.digest)
    assert ffi.string(forged.facts.export_digest) != ffi.string(honest.facts.export_digest)
    assert describe_file(small("llama"), 1)["export"] == ffi.string(honest.facts.export_digest).decode()
    with pytest.raises(ValueError, match="derived tensors that are not its model's"):
        describe_file(tmp_path / "forged", 1)
