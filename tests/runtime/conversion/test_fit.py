"""Fitted models as users meet them: close to float32, one digest everywhere, stored, cached and named in receipts."""

import itertools
import pickle

import numpy as np
import pytest

import intattn
from intattn.runtime import progress
from intattn.runtime.accuracy.float_model import FloatModel
from intattn.runtime.architectures.config import Need
from intattn.runtime.conversion import feedback as matrix
from intattn.runtime.loading import loader as loading
from intattn.runtime.loading.files import convert_to_file
from intattn.runtime.sources.checkpoint import Checkpoint
from tests.checkpoints import (
    LATER_FAMILIES,
    ODD_WIDTHS,
    save_llama,
    token_ids,
)
from tests.runtime.converted import Edited, converted, mean_kl

FITTED = ("fit8", "fit6", "fit4")
SHORT = {"max_position_embeddings": 48}  # which is the length of each sample too
IDS = token_ids(48)


def fitted(source, weights, **how):
    return loading.from_source(source, name="made", weights=weights, **how)


def kl(source, weights):
    return mean_kl(FloatModel(source).logits(IDS), fitted(source, weights).logits(IDS))


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("short"), tied=False, **SHORT)


@pytest.mark.parametrize(
    "settings",
    [
        {"attention_bias": True, "mlp_bias": True},
        {"model_type": "mistral", "sliding_window": 9, "dtype": "bfloat16", **ODD_WIDTHS},
        {"model_type": "qwen2", "dtype": "float16"},
        {"model_type": "qwen3", "head_dim": 32},
        {"model_type": "gemma2", "head_dim": 32, "tied": True},
        {"model_type": "gemma3_text", "head_dim": 32},
        {"model_type": "gpt2", "tied": True},
        *({"model_type": family} for family in LATER_FAMILIES if family not in ("gpt2", "phi3")),
        {"model_type": "phi3", "partial_rotary_factor": 0.5},
    ],
)
def test_every_family_is_as_close_as_its_bits_allow(tmp_path, settings):
    source = Checkpoint.open(save_llama(tmp_path, **{"tied": False} | SHORT | settings))
    found = {weights: kl(source, weights) for weights in FITTED}
    assert found["fit8"] < 0.002 and found["fit6"] < 0.02 and found["fit4"] < 0.15, found
    assert found["fit8"] < found["fit6"] < found["fit4"]


@pytest.mark.parametrize(
    ("maker", "reader"), [("v", "out"), ("up", "down"), ("mlp_norm", ("gate", "up")), ("final_norm", "head")]
)
def test_a_huge_channel_is_balanced_wherever_it_is_made(short, maker, reader):
    def spoil(role, layer, tensor):
        if role == maker:
            tensor[3] *= 300
        elif role in ((reader,) if isinstance(reader, str) else reader):
            tensor[:, [3, 35] if role == "out" else 3] /= 300  # two query heads share each value

    source = Edited(short, spoil)
    assert max(kl(source, "fit8"), kl(source, "even8")) < min(0.002, kl(source, "int8") / 3)


@pytest.mark.parametrize("weights", ["even8", "fit8", "fit4"])
def test_zero_rows_columns_and_matrices(short, weights):
    def spoil(role, layer, tensor):
        if tensor.ndim == 2:
            tensor[7], tensor[:, 9] = 0, 0
        if (role, layer) in (("down", 0), ("v", 1), ("mlp_norm", 2)):
            tensor[:] = 0

    assert kl(Edited(short, spoil), weights) < (0.15 if weights == "fit4" else 0.002)


def test_wide_matrices_are_fitted_in_spans(short, monkeypatch):
    source = Checkpoint.open(short)
    whole = fitted(source, "fit8").digest
    monkeypatch.setattr(matrix, "MAX_SPAN", 128)
    assert fitted(source, "fit8").digest != whole and kl(source, "fit8") < 0.002


@pytest.mark.parametrize("context", [1, 2])
def test_a_context_too_short_to_sample(tmp_path, context):
    model = intattn.load(save_llama(tmp_path, max_position_embeddings=context), weights="fit6")
    assert model.logits([65]).argmax() == 65


def test_threads_and_context_do_not_change_the_digest(short, tmp_path, monkeypatch):
    digests = set()
    for threads in (1, 2, 5):
        monkeypatch.setenv("INTATTN_CACHE", str(tmp_path / str(threads)))
        digests.add(intattn.load(short, weights="fit4", threads=threads, context=8 * threads).digest)
    assert len(digests) == 1


@pytest.mark.parametrize("weights", FITTED)
def test_files_caches_pickles_and_receipts_keep_the_format(short, tmp_path, capfd, weights):
    plain, model = intattn.load(short), intattn.load(short, weights=weights)
    capfd.readouterr()
    cached = intattn.load(short, weights=weights)
    assert capfd.readouterr().err == ""
    convert_to_file(short, tmp_path / "file", revision=None, weights=weights, tier=None, threads=None)
    assert b'\\"format\\":2' in (tmp_path / "file").read_bytes()[:2000]
    out = model.generate("a", max_tokens=5, temperature=1)
    assert (out.receipt["version"], out.receipt["model"]["weights"]) == (2, weights)
    for other in (cached, intattn.load(tmp_path / "file"), pickle.loads(pickle.dumps(model))):
        assert (other.weights, other.digest, other.verify(out.receipt)) == (weights, model.digest, out)
    assert model._engine.weight_bytes <= plain._engine.weight_bytes * {"fit8": 1, "fit6": 0.75, "fit4": 0.53}[weights]

    with pytest.raises(intattn.ReceiptError, match=f"names {weights} weights"):
        plain.verify(out.receipt)
    with pytest.raises(ValueError, match="another model"):
        plain.restore(model.sequence().save())
    with pytest.raises(ValueError, match=f"holds {weights} weights"):
        intattn.load(tmp_path / "file", weights="int8")
    for claim, cause in (("int8", "must leave out the field"), ("fit3", "newer than this release")):
        with pytest.raises(intattn.ReceiptError, match=cause):
            model.verify(out.receipt | {"model": out.receipt["model"] | {"weights": claim}})


@pytest.mark.parametrize("weights", ["Q4_0", "FIT4", 4, ["fit4"], ""])
def test_an_unknown_format_is_refused_before_any_download(weights):
    with pytest.raises(ValueError, match="weights must be one of int8, even8, fit8, fit6, fit4"):
        intattn.load("no/such-model", weights=weights)


def test_an_interrupted_fit_leaves_nothing(short, tmp_path, monkeypatch):
    def fit(*arguments):
        if next(calls) % 6 == 5:
            raise KeyboardInterrupt
        return real(*arguments)

    real, calls = matrix.MatrixFitter.fit, itertools.count()
    monkeypatch.setattr(matrix.MatrixFitter, "fit", fit)
    monkeypatch.setenv("INTATTN_CACHE", str(tmp_path / "cache"))
    with pytest.raises(KeyboardInterrupt):
        intattn.load(short, weights="fit4")
    with pytest.raises(KeyboardInterrupt):
        convert_to_file(short, tmp_path / "file", revision=None, weights="fit4", tier=None, threads=None)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_a_long_fit_reports_progress_to_a_log(short, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(progress, "_SECONDS_A_LINE", 0)
    monkeypatch.setenv("INTATTN_CACHE", str(tmp_path))
    intattn.load(short, weights="fit4")
    first, *rest = capfd.readouterr().err.splitlines()
    shares = [int(line.rpartition(" ")[2].removesuffix("%")) for line in rest]
    assert first.startswith("Fitting fit4 weights") and shares == sorted(shares) and shares[-1] == 100
    assert np.diff(shares).max() < 25


def test_experts_that_no_sample_reaches_are_fitted_too(tmp_path):
    source = Checkpoint.open(
        save_llama(tmp_path, model_type="qwen3_moe", num_experts=40, max_position_embeddings=1, tied=False)
    )
    model, reference = fitted(source, "fit8"), FloatModel(source)
    assert np.mean([mean_kl(reference.logits([token]), model.logits([token])) for token in range(200)]) < 0.002


@pytest.mark.parametrize(
    ("family", "maker", "row", "reader", "columns"),
    [
        ("lfm2", "conv_in", 128 + 3, "conv_out", [3]),
        ("qwen3_5_text", "delta_norm", 3, "delta_out", [3, 19, 35, 51]),
        ("qwen3_5_text", "v", 3, "out", [3, 35]),
    ],
)
def test_a_huge_channel_is_balanced_in_every_kind_of_mixer(tmp_path, family, maker, row, reader, columns):
    def spoil(role, layer, tensor):
        if role == maker:
            tensor[row] *= 300
        elif role == reader:
            tensor[:, columns] /= 300

    source = Edited(save_llama(tmp_path, model_type=family, tied=False, **SHORT), spoil)
    assert max(kl(source, "fit8"), kl(source, "even8")) < min(0.003, kl(source, "int8") / 3)


def test_a_layer_that_needs_wide_attention_gets_it_from_the_one_whose_keys_it_reads(tmp_path):
    def sharpen(role, layer, tensor):
        if layer == 2:
            tensor *= {"q_norm": 100, "attention_output_norm": 4}.get(role, 1)

    source = Edited(save_llama(tmp_path, model_type="gemma4_text", tied=False, **SHORT), sharpen)
    needs = converted(source, "even8")[0].layer_needs
    assert [need & Need.WIDE_ATTENTION for need in needs] == [2, 0, 2, 0] and kl(source, "even8") < 0.005
