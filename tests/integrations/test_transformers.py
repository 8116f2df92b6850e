import importlib
import inspect
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest

import intattn
from intattn.attend import PRECISIONS, attend

from ..attend.formula import assert_same, normals, operands
from ..attend.hard_inputs import two_close_keys

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
importlib.import_module("intattn.integrations.transformers")
forward = transformers.AttentionInterface()["intattn"]
pytestmark = pytest.mark.usefixtures("inference_on_one_thread")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The harbour froze early that year, and the ferry stayed at its mooring until March. People who had always "
    "crossed by water learned the long road around the bay, and the baker, whose flour came from the other side, "
    "began to grind his own. By spring nobody wanted the old bread back, although it had been cheaper.",
    inspect.getsource(textwrap.indent)[:400],
    "Water boils at a lower temperature on a mountain.",
]


def mean_kl(expected, got, mask):
    p, q = (logits[mask.bool()].double().log_softmax(-1) for logits in (expected, got))
    return (p.exp() * (p - q)).sum(-1).mean().item()


def both(kind, name, inputs):
    """One model at a time, to hold less memory."""
    for implementation in ("eager", "intattn"):
        loader = getattr(transformers, kind)
        yield loader.from_pretrained(name, attn_implementation=implementation, dtype=torch.float32)(**inputs)[0]


def encoded(name, texts, side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(texts, padding=True, return_tensors="pt"))


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count", "limit"), [(SMOL, 1, 0.001), (SMOL, 3, 0.001), ("openai-community/gpt2", 3, 0.005)]
)
def test_decoders(name, count, limit, calls):
    inputs = encoded(name, TEXTS[:count], "left")
    inputs["position_ids"] = (inputs["attention_mask"].cumsum(-1) - 1).clamp(min=0)
    kl = mean_kl(*both("AutoModelForCausalLM", name, inputs), inputs["attention_mask"])
    print(f"{name}, {count} texts: KL {kl:.2g}")
    assert calls and kl < limit


@pytest.mark.hub
@pytest.mark.slow
def test_t5(calls):
    name = "google-t5/t5-small"
    inputs, targets = encoded(name, [f"summarize: {text}" for text in TEXTS], "right"), encoded(name, TEXTS, "right")
    inputs["decoder_input_ids"] = torch.nn.functional.pad(targets["input_ids"], (1, -1))
    kl = mean_kl(*both("AutoModelForSeq2SeqLM", name, inputs), targets["attention_mask"])
    print(f"{name}: KL {kl:.2g}")
    assert len(calls) == 18 and kl < 0.005


@pytest.mark.hub
@pytest.mark.slow
def test_bert(calls):
    name = "google-bert/bert-base-uncased"
    inputs = encoded(name, TEXTS, "right")
    cosine = torch.cosine_similarity(*both("AutoModel", name, inputs), dim=-1)[inputs["attention_mask"].bool()].mean()
    print(f"{name}: cosine {cosine:.5f}")
    assert len(calls) == 12 and cosine > 0.999


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(("implementation", "limit"), [("sdpa", 1e-5), ("intattn", 3e-3), ("intattn_wide", 3e-5)])
def test_how_far_a_batch_moves_an_embedding(implementation, limit):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name, attn_implementation=implementation, dtype=torch.float32)

    def embedded(texts):
        inputs = encoded(name, texts, "right")
        return torch.nn.functional.normalize((model(**inputs)[0] * inputs["attention_mask"][..., None]).sum(1))

    texts = [" ".join(text.split()[:words]) for text in TEXTS for words in (1, 3, 9, 60)]
    moved = (embedded(texts) - torch.cat([embedded([text]) for text in texts])).abs().max().item()
    print(f"{implementation}: moved by {moved:.1g}")
    assert moved < limit


@pytest.mark.hub
@pytest.mark.slow
def test_real_rows_stay_on_int8(calls):
    model = transformers.AutoModel.from_pretrained(SMOL, attn_implementation="intattn_careful", dtype=torch.float32)
    inputs = encoded(SMOL, ["\n\n".join([*TEXTS, inspect.getsource(textwrap.dedent)])], "left")
    model(**inputs)
    for precision, limit in (("auto1", 0.005), ("auto", 0.01), ("careful", 0.1), ("fast", 0.1)):
        wide = [attend(*tensors, right=0, precision=precision).wide_rows for tensors, _ in calls]
        print(f"{precision}: {1 - np.mean(wide):.3%} of {np.size(wide)} rows, {inputs['input_ids'].numel()} tokens")
        assert len(wide) == 30 and np.mean(wide) < limit


def test_the_default_is_right_on_two_close_keys():
    y, _ = forward(SimpleNamespace(), *map(torch.from_numpy, two_close_keys()), None)
    assert y.item() == pytest.approx(-0.197, abs=5e-4)


SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1, "pad_token_id": 0}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 0.3, "query_pre_attn_scalar": 4},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
}


def small(family, implementation):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES.get(family, {}))
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation).eval()


IDS = torch.from_numpy(np.random.default_rng(0).integers(1, 64, (2, 20)))


@pytest.mark.parametrize("padding", [0, 7])
@pytest.mark.parametrize("family", FAMILIES)
def test_prefill_in_chunks_then_decode(family, padding, calls):
    mask = torch.ones_like(IDS)
    mask[1, :padding] = 0
    model, logits = small(family, "intattn"), []
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    past = {keyword: transformers.DynamicCache(config=model.config)}
    for start, end in ((0, 12), (12, 18), (18, 19), (19, 20)):
        logits.append(model(IDS[:, start:end], attention_mask=mask[:, :end], use_cache=True, **past).logits)
    expected = small(family, "eager")(IDS, attention_mask=mask).logits
    assert len(calls) == 8 and mean_kl(expected, torch.cat(logits, dim=1), mask) < 2e-4


def test_a_static_cache_generates_the_same_tokens():
    model, options = small("llama", "intattn"), {"max_new_tokens": 5, "do_sample": False}
    assert torch.equal(model.generate(IDS, cache_implementation="static", **options), model.generate(IDS, **options))


def test_attention_weights_on_request():
    expected, got = (small("llama", name)(IDS, output_attentions=True).attentions for name in ("eager", "intattn"))
    assert len(got) == 2
    torch.testing.assert_close(got, expected, atol=0.02, rtol=0)


def test_bfloat16_models():
    expected, got = (small("llama", name).bfloat16()(IDS).logits for name in ("eager", "intattn"))
    assert got.dtype == torch.bfloat16 and mean_kl(expected, got, torch.ones_like(IDS)) < 1e-3


def through(arrays, mask, causal=True, layer=None, **options):
    y, _ = forward(layer or SimpleNamespace(is_causal=causal), *map(torch.from_numpy, arrays), mask, **options)
    return y.numpy().swapaxes(1, 2)


def test_causality_comes_from_the_module_only_without_a_mask():
    arrays, everything = operands(), torch.ones(1, 1, 9, 1, dtype=torch.bool)
    assert_same(through(arrays, None), intattn.attention(*arrays, is_causal=True))
    assert_same(through(arrays, None, causal=False), intattn.attention(*arrays))
    assert_same(through(arrays, None, is_causal=False), intattn.attention(*arrays))
    assert_same(through(arrays, everything, sliding_window=2), intattn.attention(*arrays))
    assert_same(through(operands(queries=1), None), intattn.attention(*operands(queries=1)))


def test_causality_is_not_invented():
    arrays, built_in = operands(), small("llama", "intattn").model.layers[0].self_attn
    assert built_in.is_causal
    assert_same(through(arrays, None, layer=built_in), intattn.attention(*arrays))
    assert_same(through(arrays, None, layer=SimpleNamespace()), intattn.attention(*arrays))


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])  # one has boolean masks, the other floats
def test_plain_causal_masks_take_the_causal_path(family, calls):
    small(family, "intattn").generate(IDS[:, :3], max_new_tokens=2, do_sample=False)
    sights = [(options.get("attn_mask"), options.get("q_offset")) for _, options in calls]
    assert sights == [(None, 0)] * 2 + [(None, None)] * 2  # the newest query sees every key


@pytest.mark.parametrize("offset", [-1, 0, 17, 31, 39])
def test_one_entry_off_a_causal_mask_counts(offset):
    arrays, causal = operands(batch=2), np.tile(np.tri(9, 40, offset, dtype=bool), (2, 1, 1, 1))
    assert_same(through(arrays, torch.from_numpy(causal)), intattn.attention(*arrays, causal))
    for entry in ((0, 0, 0, 0), (0, 0, 0, 39), (1, 0, 4, 20), (1, 0, 8, 39)):
        mask = causal.copy()
        mask[entry] = ~mask[entry]
        assert_same(through(arrays, torch.from_numpy(mask)), intattn.attention(*arrays, mask))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.float16, torch.bfloat16])
def test_masks_with_a_position_bias_and_every_option(dtype):
    arrays, (bias, sinks) = operands(), normals(1, (1, 4, 9, 40), (4,))
    shown = torch.from_numpy(bias[:, :1] > 0)
    shown[:, :, 0] = False
    mask = shown if dtype == torch.bool else torch.zeros(shown.shape, dtype=dtype).where(shown, torch.finfo(dtype).min)
    options = {"position_bias": torch.from_numpy(bias), "s_aux": torch.from_numpy(sinks), "softcap": 2.0}
    expected = intattn.attention(*arrays, np.where(shown, bias, -np.inf), scale=0.3, softcap=2.0, sinks=sinks)
    assert_same(through(arrays, mask, scaling=0.3, **options), expected)
    assert_same(through(arrays, mask), intattn.attention(*arrays, shown))


def test_sinks_for_each_head_or_each_query():
    arrays, (sinks,) = operands(), normals(1, (1, 4, 9, 1))
    sinks += 4  # comparable with the 40 keys together
    by_query = through(arrays, None, causal=False, sinks=torch.from_numpy(sinks))
    for query in range(9):
        own = sinks[0, :, query, 0]
        expected = intattn.attention(*arrays, sinks=own)
        assert_same(through(arrays, None, causal=False, sinks=torch.from_numpy(own)), expected)
        np.testing.assert_allclose(by_query[:, :, query], expected[:, :, query], atol=1e-3)


def packed_mask(*lengths):
    return torch.block_diag(*(torch.ones(length, length) for length in lengths)).bool()[None, None]


@pytest.mark.parametrize(
    ("name", "value", "mask"),
    [
        ("block_indices", torch.zeros(1, 4, 9, 2), packed_mask(9)),
        ("head_mask", torch.ones(4), None),
        ("never_seen", 0, None),
        ("indices", torch.zeros(1, 9, 2), None),
        ("sliding_window", 8, None),
        ("cu_seq_lens_q", torch.tensor([0, 4, 9]), None),
        ("cu_seq_lens_k", torch.tensor([0, 4, 6, 9]), packed_mask(4, 5)),
        ("cu_seq_lens_q", torch.tensor([0, 4, 9]), torch.zeros(1, 1, 9, 9)),
        ("sinks", torch.zeros(4, 9), None),
    ],
)
def test_keywords_that_cannot_be_applied_are_refused(name, value, mask):
    with pytest.raises(ValueError, match=name):
        through(operands(keys=9), mask, **{name: value})


def test_keywords_that_add_nothing_to_the_mask_are_accepted():
    arrays, mask, bounds = operands(keys=9), packed_mask(4, 5), torch.tensor([0, 4, 9])
    keywords = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 5, "sliding_window": 5}
    keywords |= {"use_cache": True, "position_ids": IDS, "block_indices": None, "never_seen": None}
    assert_same(through(arrays, mask, **keywords), intattn.attention(*arrays, mask))
    assert_same(through(arrays, None, sliding_window=9), intattn.attention(*arrays, is_causal=True))


def test_an_unknown_keyword_is_ignored_from_the_caller_but_refused_from_the_layer():
    model = small("llama", "intattn")
    assert torch.equal(model(IDS, offset_mapping=IDS).logits, model(IDS).logits)
    layer = model.model.layers[0].self_attn

    class Gated(type(layer)):
        def forward(self, *args, **kwargs):
            return super().forward(*args, gate=0.5, **kwargs)

    layer.__class__ = Gated
    with pytest.raises(ValueError, match="cannot apply gate, which Gated passes"):
        model(IDS)


def test_each_model_has_its_own_precision(calls):
    names = {"intattn": "auto"} | {f"intattn_{precision}": precision for precision in PRECISIONS}
    models = {name: small("llama", name) for name in names}
    for name, model in models.items():
        calls.clear()
        model(IDS)
        assert [options["precision"] for _, options in calls] == [names[name]] * 2


@pytest.fixture
def fresh_compiler():
    yield
    torch.compiler.reset()


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_model_gives_the_same_bits():
    model = small("gpt_oss", "intattn")
    options = {"attention_mask": (IDS > 9).long(), "output_attentions": True, "offset_mapping": IDS}
    expected, got = model(IDS, **options), torch.compile(model, backend="eager", fullgraph=True)(IDS, **options)
    torch.testing.assert_close((got.logits, got.attentions), (expected.logits, expected.attentions), atol=0, rtol=0)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_model_generates_the_same_logits():
    model = small("llama", "intattn")
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(IDS, **options).logits
    model.forward = torch.compile(model.forward, backend="eager")
    torch.testing.assert_close(model.generate(IDS, **options).logits, expected, atol=0, rtol=0)


@pytest.mark.parametrize("with_weights", [False, True])
def test_the_operator_declares_its_true_shapes_and_strides(with_weights):
    q, k, v = map(torch.from_numpy, operands())
    arguments = (q, k, v[..., :8], None, None, None, 0.0, "auto", with_weights)
    torch.library.opcheck(torch.ops.intattn.attend, arguments, test_utils=("test_schema", "test_faketensor"))


def test_refusals():
    with pytest.raises(ValueError, match="sinks or s_aux"):
        through(operands(), None, sinks=torch.ones(4), s_aux=torch.ones(4))
    with pytest.raises(ValueError, match="intattn_fast keeps no attention weights"):
        small("llama", "intattn_fast")(IDS, output_attentions=True)
    with pytest.raises(ValueError, match="no dropout"):
        through(operands(), None, dropout=0.1)
    with pytest.raises(ValueError, match="attention_mask is on meta"):
        through(operands(), torch.ones(9, 40, device="meta"))
    with torch.enable_grad(), pytest.raises(ValueError, match="no gradients"):
        small("llama", "intattn")(IDS)
    with pytest.raises(ValueError, match="intattn"):
        small("bloom", "intattn")(IDS)
