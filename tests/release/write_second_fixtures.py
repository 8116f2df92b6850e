"""Wrote fixtures/second/, which never changes. It runs only on commit e5ddcb5, with this folder copied there:

python -m tests.release.write_second_fixtures
"""

import hashlib
import io
import json
import pickle
import re
import shutil
import subprocess
from contextlib import chdir, redirect_stdout
from itertools import count
from pathlib import Path

import intattn
from intattn.cli import main
from tests.checkpoints import CHAT_TEMPLATE, save_adapter
from tests.encoders import write_encoder
from tests.release import interface
from tests.runtime.text.layouts import listed, piece_tokenizer, save_text, special

FIXTURES = Path(__file__).parent / "fixtures"
RELEASES = ("3801a21", "e5ddcb5")
SECOND = Path("second")  # in FIXTURES, from where the files name each other
# The flags that convert each model.
MODELS = {
    "fit8": ["--model", "llama", "--weights", "fit8"],
    "fit6": ["--model", "qk-norm", "--weights", "fit6"],
    "fit4": ["--model", "wide-layer", "--weights", "fit4"],
    "adapted": ["--model", "llama", "--adapter", "second/adapter"],
    "amended": ["--model", "second/amended"],
}
EXPORTS = {"llama": "llama.safetensors"} | {
    name: f"second/{name}.safetensors" for name in ("fit4", "adapted", "amended")
}
ENCODERS = {
    "embedder": dict(family="bert", prompts={"query": "q: "}),
    "roberta": dict(family="roberta"),
    "ranker": dict(family="bert", ranks=True),
}
TEXTS = ["the river", "A longer text, which is cut short because it has too many letters.", ""]

SAMPLED = dict(temperature=6.0, seed=7, max_tokens=12)
ASK = [{"role": "user", "content": "Add."}]
NUMBER = {"type": "object", "properties": {"value": {"type": "number"}}, "required": ["value"]}
NUMBER["additionalProperties"] = False
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": NUMBER}}]


def sha256(array):
    return hashlib.sha256(array.astype(array.dtype.newbyteorder("<")).tobytes()).hexdigest()


def encoder_results(encoder):
    if encoder.ranks:
        return [sha256(encoder.rank("a query", TEXTS))]
    prompted = [encoder.embed(TEXTS, prompt_name=name) for name in encoder.prompts]
    return list(map(sha256, [encoder.embed(TEXTS), encoder.embed(TEXTS, dtype="int8"), *prompted]))


def printed(*arguments):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO())) as out:
        assert main([*map(str, arguments)]) == 0
        out.seek(0)
        return [json.loads(line) for line in out]


def write_json(name, value):
    (SECOND / name).write_text(json.dumps(value, indent=1) + "\n")


def write_lines(name, values):
    (SECOND / name).write_text("".join(json.dumps(value) + "\n" for value in values))


def write_sources():
    save_adapter(SECOND / "adapter", "llama", dtype="bfloat16")
    pieces, template = piece_tokenizer(), CHAT_TEMPLATE.replace("eos_token", "eot_token")
    save_text(  # with every kind of amendment
        SECOND / "amended",
        pieces,
        tokenizer_class="LlamaTokenizer",
        legacy=False,
        added_tokens_decoder=listed(pieces, special("<|end|>")),
        extra_special_tokens={"eot_token": "<|end|>"},
        chat_template=[
            {"name": "default", "template": template},
            {"name": "tool_use", "template": "{{ tools | tojson }}" + template},
        ],
    )
    for name in ("config.json", "model.safetensors"):
        shutil.copy(Path("llama", name), SECOND / "amended")


def first(make, wanted):
    """The first seed's result that is wanted."""
    return next(result for result in map(make, count()) if wanted(result))


def model_results(name, model):
    results = [model.generate("the river", **SAMPLED), model.chat(ASK, **SAMPLED)]
    if name == "amended":
        for reply in (
            lambda seed: model.generate("a<|end|>b", **SAMPLED | {"seed": seed}),
            lambda seed: model.chat(ASK, **SAMPLED | {"seed": seed}),
        ):
            results.append(first(reply, lambda result: "reading" in result.receipt))
        results.append(model.chat(ASK, tools=TOOLS, **SAMPLED))
    return results


def write_model(name, flags):
    (facts,) = printed("convert", SECOND / f"{name}.safetensors", *flags, "--json")
    model = intattn.load(SECOND / f"{name}.safetensors")
    write_lines(f"{name}.receipts.jsonl", [result.receipt for result in model_results(name, model)])
    sequence = model.sequence()
    sequence.feed(list(b"the state"))
    (SECOND / f"{name}.state").write_bytes(sequence.save())
    return {"digest": facts["digest"], "continued": sha256(sequence.feed([1, 2, 3]))}


def write_setting_receipts():
    """Of the first release's llama: one for each later setting, and for `context`."""
    model, closing = intattn.load("llama.safetensors"), {"logit_bias": {ord("}"): 12}}

    def finished(**options):
        def reply(seed):
            return model.chat(ASK, temperature=6.0, seed=seed, max_tokens=90, **options)

        return first(reply, lambda result: result.finish_reason == "stop" and re.search(r"\d\.\d", result.text))

    results = {
        "presence_penalty": model.generate("the river", **SAMPLED, presence_penalty=1.5),
        "frequency_penalty": model.generate("the river", **SAMPLED, frequency_penalty=-0.25),
        "logit_bias": model.generate("the river", **SAMPLED, logit_bias={97: 20.5, 10: -100}),
        "context": intattn.load("llama.safetensors", context=12).generate("the river", **SAMPLED),
        "regex": model.generate("the river", **SAMPLED, regex="[a-z]{3} (yes|nö)"),
        "grammar": model.generate("the river", **SAMPLED, grammar='start: "a" /[0-9]{2}/ ("b" | "c")'),
        "number": finished(schema=NUMBER, **closing),
        "endless number": model.chat(ASK, **SAMPLED | {"max_tokens": 60}, schema=NUMBER, logit_bias={ord("1"): 60}),
        "required tool": finished(tools=TOOLS, tool_choice="required", **closing),
        "strict tool": model.chat(ASK, **SAMPLED, tools=[TOOLS[0]["function"] | {"strict": True}]),
    }
    assert results["required tool"].tool_calls
    write_lines("llama.receipts.jsonl", [result.receipt for result in results.values()])


def write_results():
    """What holds receipts: the lines of a batch, and the server's answers."""
    from fastapi.testclient import TestClient

    asked = {"receipt": True, "temperature": 1.5, "seed": 3}
    call = {"tools": TOOLS, "tool_choice": "required", "logit_bias": {ord("}"): 30}, "max_tokens": 90}
    lines = [{"id": "a", "prompt": "Add.", "logprobs": True, "top_logprobs": 2}, {"messages": ASK} | call]
    write_lines("batch", [asked | line for line in lines])
    results = printed("generate", "--model", "llama.safetensors", "--max-tokens", 6, "--batch", SECOND / "batch")
    (SECOND / "batch").unlink()
    bodies = [
        ("chat/completions", {"messages": ASK, "max_tokens": 6, "n": 2, "logprobs": True, "top_logprobs": 2}),
        ("chat/completions", {"messages": ASK} | call),
        ("completions", {"prompt": "the river", "max_tokens": 6, "echo": True, "logprobs": 2}),
        ("responses", {"input": "Add.", "instructions": "Be brief.", "max_output_tokens": 16}),
    ]
    with TestClient(interface.server_app(intattn.load("llama.safetensors")), base_url="http://localhost") as client:
        results += [client.post(f"/v1/{path}", json=asked | body).raise_for_status().json() for path, body in bodies]
    write_lines("results.jsonl", results)


def write_encoder_file(name, settings):
    write_encoder(SECOND / name, hidden_size=32, intermediate_size=48, num_hidden_layers=1, **settings)
    (facts,) = printed("convert", SECOND / f"{name}.safetensors", "--model", SECOND / name, "--json")
    return {"digest": facts["digest"], "results": encoder_results(intattn.load_encoder(SECOND / f"{name}.safetensors"))}


def write_pickles():
    def relative(loaded):
        loaded._identity = loaded._identity._replace(source=str(Path(loaded._identity.source).relative_to(Path.cwd())))
        return loaded

    draft = relative(intattn.load("llama.safetensors"))
    model = intattn.load(SECOND / "adapted.safetensors", context=100, draft=draft, memory=1 << 22)
    for name, value in (("model", model), ("encoder", intattn.load_encoder(SECOND / "embedder.safetensors"))):
        (SECOND / f"{name}.pickle").write_bytes(pickle.dumps(relative(value)))


def write_interface():
    """Of Python's names, only those that the user docs of a release spell."""
    command = ["git", "grep", "-hoE", r"\w+", *RELEASES, "--", "README.md", "docs/*.md"]
    words = set(subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).split())

    def documented(names):
        return {name: value for name, value in names.items() if name.endswith("__") or name.split(".")[-1] in words}

    model = intattn.load("llama.safetensors")
    snapshot = {"python": documented(interface.python_names(model)), "settings": interface.setting_defaults()}
    snapshot |= {name: documented(interface.integration_names(name)) for name in interface.INTEGRATIONS}
    snapshot |= {"commands": interface.command_flags(), "routes": interface.routes(model)}
    write_lines("interface.json", [snapshot])
    for name in ("intattn.h", "intattn_model.h"):  # under another suffix, so that no formatter touches them
        shutil.copy(Path(__file__).parents[2] / "native" / "include" / name, SECOND / f"{name}.txt")


if __name__ == "__main__":
    with chdir(FIXTURES):
        SECOND.mkdir()
        write_sources()
        expected = {"models": {name: write_model(name, flags) for name, flags in MODELS.items()}}
        expected["exports"] = {
            name: printed("export", SECOND / f"{name}.export", "--model", path, "--json")[0]["export"]
            for name, path in EXPORTS.items()
        }
        expected["encoders"] = {name: write_encoder_file(name, settings) for name, settings in ENCODERS.items()}
        write_json("expected.json", expected)
        write_setting_receipts()
        write_results()
        write_pickles()
        write_interface()
