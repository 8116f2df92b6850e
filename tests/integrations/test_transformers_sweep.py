"""The plug-in against eager attention, over many architectures and every way of calling them."""

import importlib

import pytest

transformers = pytest.importorskip("transformers")
pytest.importorskip("torch")
importlib.import_module("intattn.integrations.transformers")
architectures = importlib.import_module(".architectures", __package__)
pytestmark = pytest.mark.usefixtures("inference_on_one_thread")

DECODERS = (
    "llama mistral qwen3 gemma2 gemma3_text gemma4_text gpt2 gpt_neox gptj opt falcon gpt_oss llama4_text doge "
    "deepseek_v3 deepseek_v32 deepseek_v4 inkling2_text lfm2 bigbird_pegasus"
)
ENCODERS = "bert distilbert modernbert splinter markuplm"
ENCODER_DECODERS = "t5 bart bigbird_pegasus pegasus_x nllb-moe longt5"
CASES = [
    *(("AutoModelForCausalLM", family) for family in DECODERS.split()),
    *(("AutoModel", family) for family in ENCODERS.split()),
    *(("AutoModelForSeq2SeqLM", family) for family in ENCODER_DECODERS.split()),
    ("AutoModel", "paligemma"),
]
OVERRIDES = {
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "minimax_m3_sparse"]},
}
CLOSE = 1e-3  # the wide precision gives under a tenth of this, and a wrong mask over ten times as much


def build(loader, family, implementation):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    return architectures.build(loader, family, implementation, **OVERRIDES.get(family, {}))


@pytest.mark.parametrize(("loader", "family"), CASES)
def test_matches_eager_attention(loader, family, calls):
    eager, wide = (build(loader, family, name) for name in ("eager", "intattn_wide"))
    for name, call in architectures.calls_for(eager).items():
        calls.clear()
        assert architectures.error(call(wide), call(eager)) < CLOSE, name
        assert calls, name
    leak = architectures.future_leak(wide)
    if family in ENCODERS.split():
        assert leak > 10 * CLOSE
    else:
        assert leak < CLOSE / 10


@pytest.mark.parametrize(
    ("family", "cause"), [("bloom", "bloom"), ("mpt", "mpt"), ("minimax_m3_vl_text", "block_indices")]
)
def test_the_others_are_refused_by_name(family, cause):
    with pytest.raises(ValueError, match=f"intattn.*{cause}"):
        architectures.run(build("AutoModelForCausalLM", family, "intattn"), architectures.IDS)
