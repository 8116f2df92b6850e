"""No edit of a result that changes what a reader would believe leaves a plain "valid"."""

import json
import random
from collections import defaultdict

import pytest

from intattn.runtime.audit.verdicts import overall
from tests.audit.results import edits
from tests.server.conftest import running

NAME = {"receipt.model.name"}  # the model is a folder
ENVELOPE = NAME | {"id", "created", "model", "usage.prompt_tokens_details"}
RESPONSE = {"id", "created_at", "model", "parallel_tool_calls", "tool_choice", "tools"}
# What no receipt can show, by the first word of a sample's label and then by the whole of it.
UNPROVEN = {"receipt": NAME, "line": NAME | {"line", "id"}, "chat": ENVELOPE, "completion": ENVELOPE}
UNPROVEN |= {"message": NAME | {"id", "model", "usage.cache_read_input_tokens"}}
UNPROVEN |= {"response": NAME | RESPONSE | {"output.id", "usage.input_tokens_details"}}
ALSO_UNPROVEN = {
    "response": {"instructions"},
    "response, calls": {"text"},
    "response, schema": {"metadata", "text.format.name"},
}
OF_EVENTS = {"sequence_number", "item_id", "item.id"}
# True results have these checked, but an edited one could be true of another request.
DOUBTED_ONCE_CHANGED = {
    "choices.index",
    "choices.logprobs.text_offset",
    "receipt.masks.library",
    "receipt.model.revision",
    "instructions",
    "metadata",
}
SAID = {"content", "reasoning_content", "reasoning", "answer", "tool_calls", "function", "name", "arguments", "delta"}


def plain(path):
    """A verdict's path or an edit's, as if it led into a whole answer."""
    dotted = path if isinstance(path, str) else ".".join(key for key in path if isinstance(key, str))
    return (
        dotted.removeprefix("events.")
        .removeprefix("response.")
        .removeprefix("message.")
        .replace("choices.receipt", "receipt")
    )


def covers(paths, edit, label):
    path = plain(("receipt", *edit.path) if label.startswith("receipt") else edit.path)
    if label.startswith("message") and edit.sample.is_stream:  # these become a block's fields, or the message's
        path = path.replace("content_block.", "content.")
        path = path.removeprefix("delta.") if edit.sample.values[edit.path[0]]["type"] == "message_delta" else path
    return any(f"{path}.".startswith(f"{listed}.") for listed in map(plain, paths))


def unproven(label):
    whole = label.removesuffix(", stream")
    of_events = OF_EVENTS if whole != label and label.startswith("response") else set()
    return UNPROVEN[label.split(",")[0]] | ALSO_UNPROVEN.get(whole, set()) | of_events


def holds_text(piece):
    """Of a chunk, one of its choices, or an event."""
    if "type" in piece:
        return bool(piece.get("delta")) and piece["type"] != "message_delta"
    delta = piece.get("delta", piece)
    return any(map(delta.get, (*SAID, "text"))) or any(map(holds_text, piece.get("choices", ())))


def could_mislead(edit):
    """To leave a field out says nothing, unless it holds some of the reply. Nor does a stream's empty piece."""
    if edit.sample.is_stream and edit.path[1:2] == ("choices",) and edit.path[3:] in [(), ("index",)]:
        is_gone = edit.how == "removed" and len(edit.path) == 3
        return holds_text(edit.old if is_gone else edit.sample.values[edit.path[0]])
    if edit.how != "removed":
        return edit.how == "changed" or edit.path[-2:-1] not in [("stop",), ("stop_tokens",)]  # these are sets
    if len(edit.path) == 1:
        return holds_text(edit.old)
    is_item = isinstance(edit.path[-1], int) and edit.path[-2] != "choices"
    is_item &= edit.path[1:-1] != ("logprobs",) or "line" in edit.sample.values[0]  # a delta's may end early
    is_said = edit.path[-1] in SAID and edit.old not in (None, "", [], {}, {"role": "assistant", "content": ""})
    return is_item or is_said


def test_true_results_are_valid_and_list_only_what_no_receipt_can_show(samples, judge):
    for label, sample in samples.items():
        verdict = overall(judge(sample.saved()))
        assert verdict["valid"], (label, verdict)
        assert set(map(plain, verdict["not_checked"])) == unproven(label), label


@pytest.mark.parametrize("share", [0.04, pytest.param(1, marks=pytest.mark.slow)])
def test_each_field_in_turn(share, samples, model, run, tmp_path):
    rng, cases = random.Random(0), {}
    for label, sample in samples.items():
        for edit in edits(sample):
            if rng.random() < (share if sample.is_stream else 3 * share):
                (path := tmp_path / f"{len(cases)}.json").write_bytes(edit.sample.saved())
                cases[str(path)] = label, edit
    flags = "--json", "--threads", 1, "--model", model.name, "--digest", model.digest
    by_file = defaultdict(list)
    for verdict in map(json.loads, run("verify", tmp_path, *flags)[1].splitlines()):
        by_file[verdict.pop("source").split(", ")[0]].append(verdict)
    assert by_file.keys() == cases.keys() and len(cases) > 3000 * share
    misleading = []
    with running(model) as server:
        for path, (label, edit) in cases.items():
            verdict = overall(by_file[path])
            if verdict["valid"] and could_mislead(edit):
                if edit.path[-2:-1] == ("choices",):  # a true choice again, out of its place
                    edit = edit._replace(path=(*edit.path, "index"))
                is_new = edit.path[-1] == "extra" or covers(DOUBTED_ONCE_CHANGED, edit, label)
                may_be_true = is_new or covers(unproven(label), edit, label)
                is_listed = covers(verdict["not_checked"], edit, label) or edit.how == "removed"
                misleading += [] if may_be_true and is_listed else [f"{label}: {edit}"]
            if rng.random() < 0.1:
                served = server.ask("/v1/verify", edit.sample.saved())[1]
                assert all(served.get(key) == verdict.get(key) for key in ("verdict", "not_checked")), (
                    f"{label}: {edit}"
                )
    assert not misleading, "\n".join(misleading)
