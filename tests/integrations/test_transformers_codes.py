"""The plug-in's kept codes: they save the work that they should, and never change a bit."""

import copy
import gc
import importlib
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from types import SimpleNamespace

import pytest

import intattn
from intattn.attend import PRECISIONS

from ..attend.formula import TIERS

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
plug_in = importlib.import_module("intattn.integrations.transformers")
codes_module = importlib.import_module("intattn.integrations.transformers_codes")
models = importlib.import_module(".test_transformers", __package__)
pytestmark = pytest.mark.usefixtures("inference_on_one_thread")

IDS = models.IDS
PADDED = torch.ones_like(IDS).index_put((torch.tensor(1), torch.arange(7)), torch.tensor(0))


@pytest.fixture
def quantised(monkeypatch):
    """The number of keys that each call quantises."""
    counts, backend = [], type(intattn.tiers.backend(None))
    whole, kept = backend.attention, backend.attention_kept
    monkeypatch.setattr(backend, "attention", lambda *a: counts.append(a[2].shape[2]) or whole(*a))
    monkeypatch.setattr(backend, "attention_kept", lambda *a: counts.append(a[4].slots.shape[1]) or kept(*a))
    return counts


def attend(precision, q, k, v, mask=None, **options):
    return transformers.AttentionInterface()[f"intattn_{precision}"](SimpleNamespace(), q, k, v, mask, **options)[0]


class Layer:
    """A cache's layer, whose every step is compared with one on copies of its tensors, which have no codes."""

    def __init__(self, cache=None, precision="auto", batch=2, dim=32):
        self.cache, self.precision, self.batch, self.dim = cache or transformers.DynamicLayer(), precision, batch, dim
        self.generator = torch.Generator().manual_seed(0)

    def normals(self, heads, tokens):
        return torch.randn(self.batch, tokens, heads, self.dim, generator=self.generator).transpose(1, 2)

    def step(self, tokens=1, mask=lambda queries, keys: None, edit=lambda q, k, v: None, **options):
        q, new = self.normals(4, tokens), (self.normals(2, tokens), self.normals(2, tokens))
        before = self.cache.keys is not None and torch.stack([self.cache.keys, self.cache.values])
        k, v = self.cache.update(*new)
        if type(self.cache) is transformers.DynamicLayer and self.cache.get_seq_length() > tokens:
            assert torch.equal(torch.stack([k, v]), torch.cat([before, torch.stack(new)], dim=3))
        edit(q, k, v)
        shown = mask(tokens, k.shape[2])
        expected = attend(self.precision, q, k.clone(), v.clone(), shown, **options)
        assert torch.equal(attend(self.precision, q, k, v, shown, **options), expected)
        return q, k, v

    def warmed(self):
        for tokens in (10, 1, 1):
            self.step(tokens)
        return self


def causal(queries, keys):
    return torch.ones(1, 1, queries, keys, dtype=torch.bool).tril(keys - queries)


def padded(queries, keys):
    shown = causal(queries, keys).repeat(2, 1, 1, 1)
    shown[0, ..., :3] = shown[1, ..., 5:9] = False
    return shown


def biased(queries, keys):
    return (torch.arange(4.0)[:, None, None] * torch.arange(keys) / 50).where(padded(queries, keys), -torch.inf)


def windowed(queries, keys):
    return causal(queries, keys).triu(keys - queries - 20)


def hiding_all(queries, keys):
    return ~causal(queries, keys) & causal(queries, keys)


@pytest.mark.parametrize("mask", [causal, padded, biased, windowed, hiding_all])
@pytest.mark.parametrize("window", [None, 12])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_kept_codes_change_no_bit(precision, window, mask):
    layer = Layer(window and transformers.cache_utils.DynamicSlidingWindowLayer(window), precision)
    for tokens in (10, 1, 1, 3, 1, 70, 1, 5, 60, 1):
        layer.step(tokens, mask, softcap=5.0, s_aux=torch.arange(4.0), scaling=0.2)


@pytest.mark.parametrize("dim", [8, 32])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_rows_that_leave_int8_keep_the_bits_of_attention(precision, dim):
    def enlarge(q, k, v):
        q[0, 1] *= 100
        q[1, 2, :, 0] += 30

    layer = Layer(precision=precision, dim=dim)
    for tokens in (10, 1, 2, 1):
        q, k, v = layer.step(tokens, biased, enlarge, s_aux=torch.arange(4.0))
    assert intattn.attend.attend(q.numpy(), k.numpy(), v.numpy()).wide_rows.any()


@pytest.mark.parametrize("precision", [name for name in PRECISIONS if name not in ("int8", "auto1")])
@pytest.mark.parametrize("tier", TIERS)
def test_every_tier_keeps_codes(tier, precision, monkeypatch):
    layer = Layer(precision=precision, dim=8)
    layer.step(10, padded)
    monkeypatch.setenv("INTATTN_TIER", tier)
    for _ in range(2):
        layer.step(1, padded, lambda q, k, v: q[0, 0].mul_(100))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    "edit",
    [
        lambda cache: cache.keys[0, 0, 2].neg_(),
        lambda cache: cache.values.data.mul_(2),
        lambda cache: cache.keys.numpy().__imul__(2),
        lambda cache: setattr(cache, "values", cache.values + 1),
        lambda cache: setattr(cache.keys, "data", cache.keys + 1),
        lambda cache: cache.keys.transpose_(0, 1),
        lambda cache: cache.__dict__.update(keys=cache.values, values=cache.keys),
        lambda cache: cache.reorder_cache(torch.tensor([1, 0])),
        lambda cache: cache.reset(),
    ],
)
def test_an_edit_between_steps_is_seen(edit, static, mode, quantised):
    with mode():
        layer = Layer(transformers.StaticLayer(20) if static else None)
        layer.step(10, lambda queries, keys: torch.arange(keys) < 10)
        for end in range(11, 16):
            layer.step(1, lambda queries, keys, end=end: torch.arange(keys) < end)
            if end == 12:
                assert quantised[-1] == 1
                edit(layer.cache)


def test_an_edit_between_update_and_attention_is_seen():
    Layer().warmed().step(edit=lambda q, k, v: v[:, :, 0].zero_())


def test_a_static_cache_with_a_lasting_alias_is_not_trusted():
    layer = Layer(transformers.StaticLayer(20)).warmed()
    alias = layer.cache.keys.numpy()
    for _ in range(4):
        layer.step()
        alias[:, :, 0] += 1


def test_cropping_at_either_end_keeps_the_rest(quantised):
    layer = Layer().warmed()
    layer.cache.crop(-4)
    layer.step(2)
    assert quantised[-1] == 2
    layer.cache.keys, layer.cache.values = layer.cache.keys[:, :, 3:], layer.cache.values[:, :, 3:]
    layer.step()
    assert quantised[-1] == 1
    layer.cache.keys, layer.cache.values = layer.cache.keys[:, :, 1:], layer.cache.values[:, :, :-1]
    layer.step()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_floats_are_seldom_copied(mode):
    with mode():
        layer, addresses = Layer().warmed(), []
        for _ in range(40):
            layer.step()
            addresses.append(layer.cache.keys.const_data_ptr())
    assert sum(a != b for a, b in pairwise(addresses)) < 8
    for later in (torch.no_grad, torch.inference_mode):
        with later():
            layer.warmed()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("hold", [lambda x: x, lambda x: x[:], lambda x: x.detach()])
@pytest.mark.parametrize("name", ["keys", "values"])
def test_a_tensor_that_someone_holds_stays_apart_from_the_cache(name, hold, mode):
    with mode():
        layer = Layer().warmed()
        held = hold(getattr(layer.cache, name))
        expected = held.clone()
        layer.step()
        assert torch.equal(held, expected)
        held.zero_()
        assert torch.equal(getattr(layer.cache, name)[:, :, :-1], expected)


def test_tokens_that_do_not_match_the_cache_are_left_to_transformers():
    layer = Layer().warmed()
    new = layer.normals(2, 1)
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        layer.cache.update(new[:1], new[:1])
    assert layer.warmed().cache.update(new.double(), new.double())[0].dtype == torch.float64
    with torch.enable_grad():
        assert Layer().warmed().cache.update(new.requires_grad_(), new)[0].requires_grad


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_copies_of_a_cache_go_their_own_ways(duplicate):
    first = Layer().warmed()
    second = Layer(duplicate(first.cache))
    for layer in (second, first) * 3:
        layer.step()


def test_a_change_of_precision_or_mask_is_seen():
    layer = Layer().warmed()
    for layer.precision in (*PRECISIONS, "auto"):
        for mask in (causal, padded, padded, windowed):
            layer.step(7, mask)


def test_a_refused_step_leaves_nothing_stale():
    layer = Layer().warmed()
    k, v = layer.cache.update(layer.normals(2, 1) * torch.nan, layer.normals(2, 1))
    with pytest.raises(ValueError, match="k holds NaN"):
        attend("auto", layer.normals(4, 1), k, v)
    layer.cache.crop(-1)
    layer.warmed()


def test_threads_that_share_a_prefix():
    prefix = Layer().warmed().cache
    with ThreadPoolExecutor(3) as pool:
        assert len(list(pool.map(lambda _: Layer(copy.copy(prefix)).warmed(), range(6)))) == 6


def test_codes_are_freed_with_the_floats(monkeypatch):
    alive, start = weakref.WeakSet(), codes_module.KeptCodes.__init__
    monkeypatch.setattr(codes_module.KeptCodes, "__init__", lambda codes: alive.add(codes) or start(codes))
    gc.disable()
    try:
        first, second, unused = Layer().warmed(), Layer().warmed(), Layer()
        unused.step(10)
        assert len(alive) == 2
        first.cache.reset()
        del second
        assert not alive
    finally:
        gc.enable()


def generated(model, **options):
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "inputs": IDS} | options
    return torch.stack(model.generate(output_logits=True, return_dict_in_generate=True, **options).logits)


@pytest.mark.parametrize(
    ("family", "options", "last_step"),
    [
        ("llama", {}, 1),
        ("llama", {"attention_mask": PADDED}, 1),
        ("llama", {"attention_mask": PADDED, "cache_implementation": "static"}, 1),
        ("llama", {"inputs": IDS[:1].repeat(1, 2), "prompt_lookup_num_tokens": 3}, 1),
        ("llama", {"num_beams": 3}, 25),
        ("gpt_oss", {"attention_mask": PADDED}, 1),
        ("mistral", {}, 1),
        ("mistral", {"cache_implementation": "static"}, 5),
    ],
)
def test_generation_quantises_only_new_keys(family, options, last_step, quantised, monkeypatch):
    model = models.small(family, "intattn_int8")
    got = generated(model, **options)
    assert quantised[-2:] == [last_step] * 2
    monkeypatch.setattr(plug_in, "take_trail", lambda keys, values: None)
    assert torch.equal(got, generated(model, **options))


def test_cross_attention_quantises_nothing_again(quantised, monkeypatch):
    sizes = {"vocab_size": 64, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(decoder_start_token_id=0, **sizes)
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="intattn_int8").eval()
    got = generated(model, attention_mask=PADDED)
    assert quantised[-2:] == [1, 0]
    monkeypatch.setattr(plug_in, "take_trail", lambda keys, values: None)
    assert torch.equal(got, generated(model, attention_mask=PADDED))


def test_other_models_tensors_are_not_sealed():
    cache = models.small("llama", "sdpa").generate(IDS, max_new_tokens=3, return_dict_in_generate=True).past_key_values
    assert not torch._C._is_cow_tensor(cache.layers[0].keys)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("is_causal", [False, True])
def test_padding_changes_no_bit(precision, is_causal):
    layer = Layer(batch=3)
    q, k, v = layer.normals(4, 150), layer.normals(2, 150), layer.normals(2, 150)
    real = torch.ones(3, 150, dtype=torch.bool)
    real[0, :37] = real[1, 20:45] = real[2, 131:] = False
    together = attend(precision, q, k, v, real[:, None, None] & (causal(150, 150) | (not is_causal)))
    for entry, own in enumerate(real):
        count = int(own.sum())
        alone = attend(
            precision, *(x[entry, None][:, :, own] for x in (q, k, v)), causal(count, count) | (not is_causal)
        )
        assert torch.equal(together[entry, own], alone[0])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_fast_keeps_the_codes_of_a_padded_batch(cache, quantised):
    got = generated(models.small("llama", "intattn_fast"), attention_mask=PADDED, cache_implementation=cache)
    assert quantised[-2:] == [1, 1]
    expected = generated(models.small("llama", "eager"), attention_mask=PADDED)
    torch.testing.assert_close(got[:3], expected[:3], atol=0.1, rtol=0)
