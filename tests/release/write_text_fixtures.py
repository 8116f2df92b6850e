"""Wrote fixtures/text.jsonl, which never changes. It runs only on commit 3801a21, with this folder and
tests/runtime/text/layouts.py copied into that checkout:

python -m tests.release.write_text_fixtures
"""

import json
import shutil
import tempfile
from contextlib import chdir
from itertools import count
from pathlib import Path

import intattn
from tests.runtime.text.layouts import save_layout

FIXTURES = Path(__file__).parent / "fixtures"
LAYOUTS = ("listed", "extra name", "not legacy", "no prefix space")
FILES = ("tokenizer.json", "tokenizer_config.json")
SAMPLED = dict(temperature=50.0, max_tokens=8)


def save_model(folder, files):
    """The weights of fixtures/llama, under these tokenizer files."""
    shutil.copytree(FIXTURES / "llama", folder)
    for name, content in files.items():
        (folder / name).write_text(content, encoding="utf-8")
    return folder


def first(model, wanted):
    """The first seed's result with the wanted tokens."""
    results = (model.generate("a<|end|></s>b", seed=seed, **SAMPLED) for seed in count())
    return next(result for result in results if wanted(result.tokens))


def receipts(model):
    """Of what the release read wrongly: added tokens, a leading space, stop strings and broken characters."""
    opening = first(model, lambda tokens: tokens[0] == 263)  # "▁a", or a token that tokenizer.json lacks
    added = first(model, lambda tokens: 261 in tokens)
    newline = first(model, lambda tokens: 0x0A in tokens[:3])
    results = [
        opening,
        added,
        model.generate(opening.receipt["prompt"], **opening.receipt["settings"] | {"stop": " a"}),
        model.generate(newline.receipt["prompt"], **newline.receipt["settings"] | {"stop": "\n"}),
        model.chat([{"role": "user", "content": "a</s> b"}], **SAMPLED),
    ]
    return [result.receipt for result in results]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch), (FIXTURES / "text.jsonl").open("w") as out:
        for layout in LAYOUTS:
            folder = save_layout(Path("text", layout), layout)
            files = {name: (folder / name).read_text(encoding="utf-8") for name in FILES}
            model = intattn.load(save_model(Path(layout), files))
            print(json.dumps({"layout": layout, "files": files, "receipts": receipts(model)}), file=out)
