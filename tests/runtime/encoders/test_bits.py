"""A text's bytes depend on nothing but the text and the encoder."""

import os
import string
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import intattn
from intattn import tiers
from intattn.backend import Rows
from intattn.golden.encoders import FormulaEncoder
from intattn.runtime.architectures.parts import all_parts
from intattn.runtime.conversion.assembly import Assembler
from intattn.runtime.conversion.encoder_fit import encoder_tensors
from intattn.runtime.engine.encoder_engine import EncoderEngine
from intattn.runtime.text.encoder_text import Frame, Slot
from tests.checkpoints import edit_json
from tests.encoders import write_encoder

C_TIERS = [tier for tier in intattn.available_tiers() if tier != "numba"]
FRAME = Frame((Slot(None, 0, 0), Slot(0, 0, 0)))
pytestmark = pytest.mark.skipif(not C_TIERS, reason="the C library is not built")


def random_texts(count, longest):
    rng = np.random.default_rng(0)
    return ["".join(rng.choice([*string.ascii_letters, " "], rng.integers(longest))) for _ in range(count)]


KINDS = {
    "bert": {},
    "roberta": {"ranks": True},
    "mpnet": {"pooling": "max_tokens", "dense": [(40, "Tanh", True)]},
    "distilbert": {"labels": "abc"},
    "nomic_bert": {},
    "modernbert": {"labels": "ab", "problem_type": "multi_label_classification"},
    "qwen3": {"pooling": "lasttoken", "hidden_size": 64, "num_hidden_layers": 2},
    "lfm2": {"hidden_size": 64, "num_hidden_layers": 2},
}


@pytest.fixture(scope="module", params=KINDS)
def call(request, tmp_path_factory):
    folder = write_encoder(tmp_path_factory.mktemp("encoder"), request.param, **KINDS[request.param])

    def made(**options):
        encoder = intattn.load_encoder(folder, **options)
        if encoder.ranks:
            return partial(encoder.rank, "a query")
        return encoder.classify if encoder.labels else encoder.embed

    return made


def test_batch_order_tier_and_threads_change_no_byte(call):
    texts, alone = random_texts(600, 30), call(threads=1)  # more than are tokenized at a time
    expected = np.array([alone(text) for text in texts])
    assert len(np.unique(expected, axis=0)) > 500
    rng = np.random.default_rng(1)
    for tier in C_TIERS:
        for threads, count in ((1, 600), (2, 7), (2, 600), (3, 50), (5, 300)):
            chosen = rng.permutation(600)[:count]
            assert call(tier=tier, threads=threads)([texts[i] for i in chosen]).tobytes() == expected[chosen].tobytes()
    assert call(tier="numba")(texts[:2]).tobytes() == expected[:2].tobytes()


@pytest.mark.parametrize(("family", "settings"), [("modernbert", {}), ("qwen3_5_text", {"pooling": "lasttoken"})])
def test_a_text_longer_than_a_pass_gives_the_same(tmp_path, family, settings):
    folder = write_encoder(tmp_path, family, max_position_embeddings=512, **settings)
    edit_json(folder / "sentence_bert_config.json", max_seq_length=500)
    texts = random_texts(6, 600)
    expected = np.array([intattn.load_encoder(folder, threads=4).embed(text) for text in texts]).tobytes()
    for tier in C_TIERS:
        assert intattn.load_encoder(folder, tier=tier, threads=1).embed(texts).tobytes() == expected


def test_threads_may_share_an_encoder(call):
    texts, shared = random_texts(80, 30), call(threads=2)
    with ThreadPoolExecutor(4) as pool:
        assert len({result.tobytes() for result in pool.map(shared, [texts] * 12)} | {shared(texts).tobytes()}) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gives_the_same(call):
    texts, encoder = random_texts(40, 30), call(threads=2)
    expected = encoder(texts).tobytes()
    if (child := os.fork()) == 0:
        os._exit(encoder(texts).tobytes() != expected)
    assert os.waitpid(child, 0)[1] == 0


@pytest.fixture(scope="module")
def converted():
    sources = map(FormulaEncoder, ("bert", "xlm-roberta"))
    backend, fine = tiers.backend(C_TIERS[0]), FormulaEncoder("mpnet")
    fine.config = replace(fine.config, fine_layers=True)
    return [
        (source.config, next(encoder_tensors(Assembler(source, backend, 1), FRAME, lambda *_: None)))
        for source in sources
    ] + [(fine.config, Assembler(fine, backend, 1).tensors(all_parts(fine.config), {}))]


@pytest.mark.parametrize("seed", range(30))
def test_every_tier_equals_the_reference_on_any_valid_tensors(converted, seed):
    """Another writer's file may hold zeros, codes at their bounds, and exponents far apart."""
    rng = np.random.default_rng(seed)
    config, tensors = converted[seed % 3][0], dict(converted[seed % 3][1])
    for name in (name for name in tensors if rng.random() < 0.15):
        tensor, limit = tensors[name], 127 if tensors[name].dtype == np.int8 else 2**30
        if name.endswith("exponent"):
            changed = np.clip(tensor + rng.choice([-400, -30, -9, 5, 12, 400], p=[0.2] * 4 + [0.18, 0.02]), -400, 400)
        elif name.endswith("codes"):
            changed = rng.choice([[0], [limit], [-limit], [limit, -limit]][rng.integers(4)], tensor.shape)
        else:
            changed = rng.choice([1, 2**30], tensor.shape)
        tensors[name] = changed.astype(tensor.dtype)
    if seed % 6 == 0:  # the first norm gets constant rows
        tensors |= {f"{name}.codes": 0 * tensors[f"{name}.codes"] for name in ("words", "positions", "types")}
    texts = [FRAME.around([rng.integers(config.vocab, size=length).tolist()]) for length in (0, 7)]

    def results(tier):
        engine = EncoderEngine(config, tensors.items(), tier, 2)
        try:
            return [part.tobytes() for part in (*engine.pool(texts, 0), *map(np.copy, engine.body.layer_inputs(texts)))]
        except ValueError as error:
            return str(error)

    expected = results("numba")
    assert [tier for tier in C_TIERS if results(tier) != expected] == []


@pytest.mark.parametrize("tier", C_TIERS)
@pytest.mark.parametrize("width", [1, 7, 33, 384])
def test_floats_of_any_size_equal_the_reference(tier, width):
    """The exponents reach from past the largest float to below the least."""
    rng, exponents = np.random.default_rng(width), np.array([-4096, *range(-220, 110), 4096], np.int32)
    shape = len(exponents), width
    codes = (rng.integers(-(2**31), 2**31, shape) >> rng.integers(0, 32, shape)).astype(np.int32)
    edges = [0, -(2**31), 2**31 - 1, 2**24 + 1, -(2**24) - 1, 2**25 - 1]
    codes = np.where(rng.random(shape) < 0.3, rng.choice(edges, shape), codes).astype(np.int32)
    rows = Rows(codes, np.column_stack([np.full_like(exponents, 2**30), exponents]))
    assert tiers.backend(tier).grid_floats(rows).tobytes() == tiers.backend("numba").grid_floats(rows).tobytes()
