"""The text half of a multimodal checkpoint."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import intattn
from intattn.runtime.accuracy.float_model import FloatModel
from intattn.runtime.architectures.wrappers import WRAPPERS
from intattn.runtime.sources.checkpoint import Checkpoint
from tests.checkpoints import edit_tensors, save_adapter, save_llama, token_ids
from tests.runtime.generating import same

IDS = token_ids(40)
HALVES = {"gemma3": "gemma3_text", "mistral3": "mistral", "internvl": "qwen2", "llava_onevision": "qwen2"}
HALVES |= {"gemma4": "gemma4_text", "lfm2_vl": "lfm2", "qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text"}
VISION = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_each_wrapper_gives_transformers_logits_on_text(tmp_path, wrapper):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    half = save_llama(tmp_path / "half", model_type=HALVES.get(wrapper, "llama"), head_dim=32, tied=False)
    usual = transformers.AutoConfig.for_model(wrapper, vision_config={} if wrapper == "gemma4" else None).vision_config
    text = json.loads((half / "config.json").read_text()) | {"pad_token_id": 0}
    audio = {"audio_config": VISION} if wrapper == "gemma4" else {}
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=text, vision_config=usual.to_dict() | VISION, **audio
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path / "whole")
    unused = ("mtp.fc.weight", "model.language_model.layers.3.self_attn.k_proj.weight")  # a draft's, and a shared key's
    edit_tensors(tmp_path / "whole/model.safetensors", dict.fromkeys(unused, np.ones(3, np.float32)))
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([IDS]), use_cache=False).logits[0].numpy()
    np.testing.assert_allclose(FloatModel(Checkpoint.open(tmp_path / "whole")).logits(IDS), expected, atol=1e-5)


def wrap(folder, prefix):
    settings, path = json.loads((folder / "config.json").read_text()), folder / "model.safetensors"
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": settings}))
    tensors = load_file(path)
    moved = {name.replace("model.", prefix, 1): tensor for name, tensor in tensors.items()}
    edit_tensors(path, dict.fromkeys(tensors) | moved | {"vision_tower.weight": np.ones(3, np.float32)})


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_it_is_the_same_model_as_its_half_and_says_that_images_are_not_read(tmp_path, capsys, prefix):
    folder = save_llama(tmp_path / "model", model_type="gemma3_text", head_dim=32)
    adapter = save_adapter(tmp_path / "adapter", folder)
    half, adapted = intattn.load(folder), intattn.load(folder, adapter=adapter)
    wrap(folder, prefix)
    factors = load_file(path := adapter / "adapter_model.safetensors")
    moved = {name.replace("model.layers", f"{prefix}layers"): tensor for name, tensor in factors.items()}
    vision = {"base_model.model.vision_tower.q_proj.lora_A.weight": np.ones((4, 4), np.float32)}
    edit_tensors(path, dict.fromkeys(factors) | moved | vision)
    capsys.readouterr()
    whole = intattn.load(folder)
    assert "images are not read" in capsys.readouterr().err
    assert whole.digest == half.digest and same(whole.logits(IDS), half.logits(IDS))
    assert intattn.load(folder, adapter=adapter).digest == adapted.digest != half.digest
    with pytest.raises(ValueError, match="images and audio are not read"):
        whole.chat([{"role": "user", "content": [{"type": "image", "url": "cat.png"}]}])
