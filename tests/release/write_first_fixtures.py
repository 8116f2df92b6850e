"""Wrote the models, receipts, states and pickle in fixtures/, which never change.

It runs only on commit 3801a21, with this folder copied into that checkout:

python -m tests.release.write_first_fixtures tests/release/fixtures
"""

import hashlib
import json
import os
import pickle
import sys
from pathlib import Path

import intattn
from intattn.cli import main
from tests.checkpoints import save_checkpoint

SHAPE = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1)
MODELS = {
    "llama": dict(family="llama", rope="yarn"),
    "qk-norm": dict(family="qwen3", head_dim=16),
    "wide-layer": dict(family="qwen2", large_biases=(300, 30)),
}
SAMPLED = dict(temperature=6.0, top_k=100, top_p=0.95, min_p=0.001, repetition_penalty=1.1, seed=7, max_tokens=24)


def write_model(name, settings):
    save_checkpoint(name, dtype="bfloat16", **SHAPE, **settings)
    main(["convert", f"{name}.safetensors", "--model", name])
    model = intattn.load(f"{name}.safetensors")

    sequence = model.sequence()
    sequence.feed(model.encode("the state of the release"))
    Path(f"{name}.state").write_bytes(sequence.save())
    continued = hashlib.sha256(sequence.feed([1, 2, 3]).astype("<i4").tobytes()).hexdigest()

    sampled = model.generate("the river", **SAMPLED)
    stop = next(character for character in sampled.text[8:] if character.isascii())
    results = [
        model.generate("the river", max_tokens=8),
        sampled,
        model.generate("the river", **SAMPLED, stop=[stop, "never"]),
        model.generate("the river", **SAMPLED, stop_tokens=[sampled.tokens[5]]),
        model.generate("the river", max_tokens=0),
        model.generate(list(range(250)) * 2, **SAMPLED),  # ends with the context
        model.chat([{"role": "user", "content": "Name a river."}], **SAMPLED),
    ]
    Path(f"{name}.receipts.jsonl").write_text("".join(json.dumps(result.receipt) + "\n" for result in results))
    return {"digest": model.digest, "continued": continued}


def write_pickle():
    model = intattn.load("llama.safetensors")
    model._identity = model._identity._replace(source="llama.safetensors")  # else the path would be absolute
    Path("model.pickle").write_bytes(pickle.dumps(model))


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    expected = {name: write_model(name, settings) for name, settings in MODELS.items()}
    write_pickle()
    Path("models.json").write_text(json.dumps(expected, indent=1) + "\n")
