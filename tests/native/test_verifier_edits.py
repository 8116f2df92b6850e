"""Each field of each kind of result and export, edited in turn: the page says what the command says, or why not."""

# ruff: noqa: F811 (each use of an imported fixture)

import json
import random
from collections import Counter, defaultdict
from itertools import zip_longest

import pytest

import intattn
from intattn.runtime.decoding.transcript import with_parts
from intattn.runtime.results.calls import CallOrder, early_ids
from intattn.runtime.results.choices import ChatDeltas, ending
from intattn.runtime.results.line import result_fields
from intattn.runtime.tables.forms import CALL_FORMS, Thinking
from intattn.runtime.text.calls.reading import Calling
from intattn.runtime.text.calls.writing import Call, write_calls
from intattn.runtime.text.parts import ReplyLayout, Splitter
from tests.audit.conftest import judge, model, run, samples  # noqa: F401
from tests.audit.results import ASK, edits
from tests.audit.test_identity import file_edits, resealed
from tests.native.browser import export_digest, json_lines
from tests.native.forgery import Forgery
from tests.release.write_text_fixtures import FIXTURES
from tests.runtime.generating import opened
from tests.runtime.text.forms import save_form

pytestmark = pytest.mark.slow
OF_MASKS = "cannot check that they follow from that rule"
UNUSED = ("name", "revision", "text_amendments")  # of a header, by the page


@pytest.fixture
def compare(verifier, export, judge):
    """The page's rows for a file's bytes, each beside the command's verdict, which it must equal but for masks."""

    def compare(name, data):
        verdicts, rows = judge(data, "--model", name), verifier.check_all(export(name), data)
        for row, verdict in zip(rows, verdicts, strict=True):
            is_of_masks = OF_MASKS in row.reason and (verdict["valid"] or "mask" in verdict["error"])
            assert row.verdict == verdict["verdict"] or is_of_masks, (row, verdict)
            assert row.verdict != "valid" or set(row.not_checked) == set(verdict["not_checked"]), (row, verdict)
        return list(zip(rows, verdicts, strict=True))

    return compare


# ---- Results ----


def test_true_results_of_every_kind(compare, model, samples):
    pairs = compare(model.name, b"".join(sample.saved() for sample in samples.values()))
    assert all(verdict["valid"] for _, verdict in pairs) and sum(row.verdict == "valid" for row, _ in pairs) >= 12


def test_each_field_of_each_result_in_turn(compare, model, samples):
    """The command is held to calling no misleading edit plainly valid. Of a field that repeats, one is drawn."""
    by_field = defaultdict(list)
    for label, sample in samples.items():
        for edit in edits(sample):
            kind = label.split(",")[0], sample.is_stream, sample.values[edit.path[0]].get("type")
            by_field[kind, edit.how, *(key for key in edit.path if isinstance(key, str))].append(edit)
    rng = random.Random(0)
    pairs = compare(model.name, b"data: [DONE]\n".join(rng.choice(each).sample.saved() for each in by_field.values()))
    counts = Counter(row.verdict for row, _ in pairs)
    assert min(counts["valid"], counts["invalid"]) > 300, counts


def test_files_in_every_form(compare, model, samples):
    line, chat, events = (samples[label].values for label in ("line", "chat, stream", "response, stream"))
    completion = samples["completion, stream"].values
    apart = [{name: field for name, field in line[0].items() if name != "receipt"}, line[0]["receipt"]]
    mixed = [chunk for pair in zip_longest(chat, completion) for chunk in pair if chunk]
    values = [*apart, *mixed, *events, {"line": 2, "error": "no"}, *chat[:-3], 7]
    indented = "".join(json.dumps(value, indent=2) for value in values[:-1]).encode()
    for data in (json_lines(values) + b"{\n\xff\n", json.dumps(values).encode(), indented):
        assert [row.verdict for row, _ in compare(model.name, data)].count("valid") == 7


def test_the_second_releases_results_verify(compare):
    pairs = compare(FIXTURES / "llama.safetensors", (FIXTURES / "second/results.jsonl").read_bytes())
    assert all(verdict["valid"] for _, verdict in pairs) and sum(row.verdict == "valid" for row, _ in pairs) >= 4


def test_an_amended_models_fingerprint_is_listed_and_another_is_invalid(verifier, export):
    path = FIXTURES / "second/amended.safetensors"
    amended = intattn.load(path)
    choices = [{"index": 0, "receipt": amended.generate("a", max_tokens=1).receipt}]
    prints = amended.full_digest, amended.digest, "0" * 64
    results = [{"id": digest, "system_fingerprint": digest, "choices": choices} for digest in prints]
    rows = verifier.check_all(export(path), json_lines(results))
    assert [row.verdict for row in rows] == ["valid", "valid", "invalid"] and "system_fingerprint" in rows[
        0
    ].not_checked


FRAGMENTS = ["<think>", "</think>", " ", "\n", "\x1c", "a", ";", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "{"]
FRAGMENTS += ["<|python_tag|>", 'f[ARGS]{"a": 1e400}', 'f[ARGS] {"]": "\\""}', '[{"name": "f"}]', '{"name": "g"}']
FRAGMENTS += ['{"name": "f", "parameters": {"2": 1.0, "1": 12345678901234567890}}']
FRAGMENTS += [r"""{"name": "f", "args": "{'a': 'it's \\ud83d\\q', b: [None,]}"}"""]
ARGUMENTS = [{}, {"s": "a long é😀\n", "n": 1.5}, {"s": "12", "o": {"k k": [None, True, "x"]}}]


@pytest.mark.parametrize("name", CALL_FORMS)
def test_a_reply_is_split_into_thinking_answer_and_calls_as_in_python(compare, name, tmp_path):
    """As lines, and as streams, which also show the calls that failed."""
    scribe, rng, results = opened(save_form(tmp_path, name, num_hidden_layers=1), threads=1), random.Random(0), []
    form, tools = scribe.tokenizer.call_form, {"f": {"s": {"string"}}}
    for number in range(8):
        calls = [write_calls(form, [Call(rng.choice("ffg"), rng.choice(ARGUMENTS))]) for _ in range(9)]
        text = "".join(rng.choices([*FRAGMENTS, *calls, *(call[:-9] for call in calls[:4])], k=rng.randint(1, 4)))
        result = saying_freely(scribe, text, rng.choice(["a", "a<think>"]))
        thinking = Thinking(rng.choice(["", "<think>", "<think>"]), "</think>")
        layout = ReplyLayout(thinking, Calling(form, tools, True, True))
        result = with_parts(result, layout)
        results.append(result_fields(result) | {"receipt": result.receipt})
        order = CallOrder(early_ids(result.receipt["prompt"], 0))
        deltas = [*ChatDeltas(order).of(Splitter(layout).push(text, is_last=True), result)]
        choices = [*({"delta": delta} for delta in deltas), ending(result) | {"receipt": result.receipt}]
        results += [{"id": str(number), "choices": [{"index": 0} | choice]} for choice in choices]
    verdicts = [verdict["valid"] for _, verdict in compare(scribe.name, json_lines(results))]
    assert len(verdicts) == 16 and 4 < sum(verdicts) < 16


def saying_freely(model, text, prompt):
    """Under a grammar, which takes each marker as plain text."""
    return model.generate(prompt, grammar=f"start: {json.dumps(text, ensure_ascii=False)}", max_tokens=900)


def test_stop_strings_pass_over_a_thought_in_the_page_too(compare, model):
    options = {"stop": ["aa"], "logit_bias": {97: 100}, "max_tokens": 4}
    tags = [{"think_end": "b"}, {"think_end": "a"}, {"think_start": "aaa", "think_end": "b"}]
    receipts = [model.generate("a", **options, **each).receipt for each in tags]
    assert [receipt["text"] for receipt in receipts] == ["aaaa", "a", "aaaa"]
    assert [row.verdict for row, _ in compare(model.name, json_lines(receipts))] == ["valid"] * 3


# ---- Exports ----


def test_each_field_of_an_export_in_turn(verifier, export, model, tmp_path):
    path, receipt = export(model.name), model.chat(ASK, max_tokens=2).receipt
    honest, counts = verifier.check(path, receipt), Counter()
    for number, (name, forgery) in enumerate(file_edits(path)):
        if name == "config" and number % 3:  # each is changed, removed or given more, and one digest covers them all
            continue
        for sealing, data in enumerate(dict.fromkeys(map(bytes, resealed(forgery)))):
            (edited := tmp_path / f"{number}-{sealing}").write_bytes(data)
            verifier.page.set_input_files("#model-file", edited)
            counts[verdict := verifier.outcome()] += 1
            if verdict == "valid":  # then the page has relied on nothing that changed
                assert verifier.rows() == [honest] and (name in UNUSED or data == path.read_bytes()), name
    assert counts.keys() == {"valid", "unchecked", "none"}


@pytest.mark.parametrize("tensor", ["token_bytes", "frequencies"])
def test_a_false_reply_from_an_altered_export_is_never_valid_for_the_true_model(
    verifier, export, model, tensor, tmp_path
):
    path, receipt = export(model.name), model.generate([97], max_tokens=1, logit_bias={97: 100}).receipt
    forgery = Forgery(path)
    if tensor == "token_bytes":
        spellings = forgery.tensors["derived.token_bytes"]
        spellings[spellings == ord("a")], receipt["text"] = ord("z"), "z"
    else:  # which one position does not feel, so that its receipt needs no forging
        forgery.tensors["derived.frequencies"][:] //= 2
    (forged := tmp_path / "forged").write_bytes(forgery.with_digests())
    assert forgery.fields["digest"] == model.digest
    for digest in (model.digest, export_digest(path)):
        assert verifier.check(forged, receipt, digest).verdict == "unchecked"
    row = verifier.check(forged, receipt, "")
    if tensor == "token_bytes":
        assert row.verdict == "unchecked" and "otherwise than its own tokenizer" in row.reason
    else:
        assert verifier.text("verdict") == "Valid for this model file" and "Nothing has confirmed" in verifier.text(
            "basis"
        )
