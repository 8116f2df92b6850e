"""Small models of the families that have met no real weights, at their real head sizes: seeded, or trained on a text.

`python -m tests.training TEXT FOLDER` trains each for some minutes, and prints its KL from transformers on the text.
"""

import argparse
import inspect
from pathlib import Path

import numpy as np
import pytest

import intattn
from tests.checkpoints import save_checkpoint, save_tokenizer
from tests.runtime.converted import mean_kl

_BODY = dict(hidden_size=256, intermediate_size=512, num_hidden_layers=4, max_position_embeddings=32768)
_DELTA_NETS = dict(num_attention_heads=2, num_key_value_heads=1, head_dim=256, full_attention_interval=4)
_DELTA_NETS |= dict(linear_num_key_heads=2, linear_key_head_dim=128, linear_value_head_dim=128)
_EXPERTS = dict(num_experts=32, num_experts_per_tok=8, moe_intermediate_size=64, shared_expert_intermediate_size=64)
REAL_HEADS = {
    "lfm2": _BODY | dict(full_attn_idxs=[2], intermediate_size=768),
    "qwen3_5_text": _BODY | _DELTA_NETS,
    "qwen3_5_moe_text": _BODY | _DELTA_NETS | _EXPERTS,
    "gemma4_text": _BODY
    | dict(num_attention_heads=2, num_key_value_heads=1, head_dim=256, global_head_dim=512, sliding_window=128)
    | dict(hidden_size_per_layer_input=64, final_logit_softcapping=30.0),
}
LONG = 20_000
_BATCH, _TOKENS = 4, 256


def seeded(folder, family):
    return save_checkpoint(folder, family, tied=False, **REAL_HEADS[family])


def trained(folder, family, text, steps):
    """From transformers' own first weights, on the text's bytes. Returns the last loss."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(seeded(folder, family))
    )
    for name, parameter in model.named_parameters():
        if name.endswith("dt_bias"):  # steps from 0.001 to 0.1, so that some heads start with a long memory
            parameter.data.uniform_(-7, -2)
    optimiser, data = torch.optim.AdamW(model.parameters()), torch.tensor(list(text))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=steps)
    for starts in torch.randint(len(data) - _TOKENS, (steps, _BATCH, 1)):
        batch = data[starts + torch.arange(_TOKENS)]
        (loss := model(batch, labels=batch, use_cache=False).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step(), schedule.step(), optimiser.zero_grad()
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return loss.item()


def kl_by_part(folder, ids, parts=5):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager", dtype="float32")
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = {keyword: transformers.DynamicCache(config=model.config)}
    with torch.no_grad():  # in pieces, since a mask over all the tokens would be large
        pieces = torch.tensor([list(ids)]).split(2000, dim=1)
        expected = np.concatenate([model(piece, **cache).logits[0].numpy() for piece in pieces])
    found = intattn.load(folder).logits(list(ids))
    return [mean_kl(*pair) for pair in zip(np.array_split(expected, parts), np.array_split(found, parts), strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path, help="models that are there already are not trained again")
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()
    text = args.text.read_bytes()
    for family in REAL_HEADS:
        if not (folder := args.folder / family).exists():
            print(family, f"loss {trained(folder, family, text[:-LONG], args.steps):.2f}", flush=True)
        for kind, made in (("trained", folder), ("seeded", seeded(args.folder / f"seeded {family}", family))):
            print(family, kind, "KL by fifths:", *(f"{kl:.5f}" for kl in kl_by_part(made, text[-LONG:])), flush=True)


if __name__ == "__main__":
    main()
