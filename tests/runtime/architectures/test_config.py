import json
from dataclasses import replace

import pytest

from intattn.runtime.architectures.config import Config, Rope
from intattn.runtime.architectures.families import FAMILIES
from intattn.runtime.architectures.reading import read_config

LLAMA = read_config({"model_type": "llama"})


@pytest.mark.parametrize("family", FAMILIES)
def test_json_round_trip(family):
    scaling = {"type": "yarn", "factor": 4, "short_factor": [1.5] * 48, "long_factor": [3] * 48}  # LongRoPE, to phi3
    config = read_config({"model_type": family, "rope_scaling": scaling})
    assert Config.from_json(config.to_json()) == config


def test_equal_configs_give_equal_text():
    assert replace(LLAMA, ropes=(Rope(10000),), score_divisor=128, score_softcap=-0.0).to_json() == LLAMA.to_json()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("hidden", value) for value in (8193, 0, "64", 64.0, True)],
        *[("norm_eps", value) for value in (-1e-6, float("nan"), None)],
        ("mlp", 65537),
        ("head_dim", 514),
        ("head_dim", 33),
        ("kv_heads", 5),
        ("vocab", 2**20 + 1),
        ("activation", "relu"),
        ("tied_head", 1),
        ("score_softcap", -1),
        ("ropes", []),
        ("layer_ropes", [1] * 32),
        ("layer_windows", [-1]),
        ("stop_tokens", [32000]),
        ("surprise", 1),
    ],
)
def test_bad_fields_are_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        Config.from_json(json.dumps(json.loads(LLAMA.to_json()) | {name: value}))


@pytest.mark.parametrize("text", ["", "[]", "{}", b"\xff", LLAMA.to_json()[:-1]], ids=range(5))
def test_malformed_json_is_refused(text):
    with pytest.raises(ValueError, match="invalid model config"):
        Config.from_json(text)
