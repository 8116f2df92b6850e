"""Results as users save them, and files that are no results."""

import json

import pytest

import intattn
from intattn.runtime.audit.verdicts import overall
from tests.audit.results import ASK, CALLS, THINKS
from tests.server.conftest import running


def kinds(verdicts):
    return [verdict["verdict"] for verdict in verdicts]


def lines(values, **options):
    return "\n".join(json.dumps(value, **options) for value in values).encode()


FORMS = {
    "JSON Lines": lambda sample: lines(sample.values),
    "an array": lambda sample: json.dumps(sample.values, indent=1).encode(),
    "indented by jq": lambda sample: lines(sample.values, indent=2, ensure_ascii=False, sort_keys=True),
    "from PowerShell": lambda sample: sample.saved().decode().replace("\n", "\r\n").encode("utf-16"),
    "twice": lambda sample: sample.saved() + lines(sample.values),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_verdicts(form, samples, judge):
    for label in ("receipt", "chat, stream", "completion", "completion, echo, stream", "response, thinking, stream"):
        clean, found = (judge(data) for data in (samples[label].saved(), FORMS[form](samples[label])))
        assert [v | {"source": 0} for v in found] == [v | {"source": 0} for v in clean] * (2 if form == "twice" else 1)


def test_what_the_openai_client_dumps(model, judge):
    with running(model) as server:
        chat, responses = server.client.chat.completions, server.client.responses
        for asked in (THINKS, CALLS):
            body = {"model": "m", "extra_body": asked | {"receipt": True}}
            whole = chat.create(messages=ASK, **body)
            saved = [[whole], whole.choices, chat.create(messages=ASK, stream=True, **body)]
            saved += [[responses.create(input=ASK, **body)], responses.create(input=ASK, stream=True, **body)]
            saved.append(list(chat.create(messages=ASK, stream=True, **body))[-1:])
            for parts in saved:
                assert kinds(judge(lines(part.model_dump() for part in parts))) == ["valid"]


def test_a_result_of_generate_with_its_receipt_after_it(model, run, judge, tmp_path):
    out = run("generate", "Hi", "--model", model.name, "--max-tokens", 2, "--logprobs", "--receipt", "-")[1]
    result, receipt = map(json.loads, out.splitlines())
    assert kinds(judge(out.encode())) == ["valid"]
    assert kinds(judge([result | {"logprobs": [-1, -1]}, receipt])) == ["invalid"]
    assert kinds(judge([result, result | {"digest": "0"}, receipt])) == ["unchecked", "unchecked", "valid"]
    for name, value in (("a.json", result), ("b.json", receipt)):
        (tmp_path / name).write_text(json.dumps(value))
    assert run("verify", tmp_path / "a.json", tmp_path / "b.json")[0] == 0


def test_streams_that_are_mixed_filtered_or_cut(samples, judge):
    first, second = samples["chat, thinking, stream"].values, samples["chat, calls, stream"].values
    assert kinds(judge(lines([*first[:2], second[0], *first[2:], *second[1:]]))) == ["valid"] * 2
    events = samples["response, thinking, stream"].values
    assert kinds(judge(events[-1]) + judge([e for e in events if "delta" in e] + events[-1:])) == ["valid"] * 2
    for cut in (first[:3], events[:-1]):
        (verdict,) = judge(lines(cut))
        assert verdict["verdict"] == "unchecked" and "cut short" in verdict["error"]
    assert not overall(judge(lines([*first[:-1], first[2]])))["valid"]  # text after its end
    renamed = samples["response, stream"].saved().replace(b"event: response.completed", b"event: response.failed")
    renamed = renamed.replace(b"event: response.incomplete", b"event: response.failed")
    assert "events.event:" in judge(renamed)[0]["not_checked"]


def test_a_holder_of_two_kinds_must_be_true_as_both(samples, judge):
    (response,), (chat,) = samples["response, thinking"].values, samples["chat, thinking"].values
    true = chat["choices"][0]["message"]
    assert kinds(judge({"choices": [response | {"message": true}]})) == ["valid"]
    for holder in (response | {"message": true | {"content": "No"}}, chat["choices"][0] | {"text": "No"}):
        assert kinds(judge({"choices": [holder]}) + judge(holder)) == ["invalid"] * 2


def test_an_answer_cannot_pass_for_thinking(model, samples, judge):
    receipt = model.chat(ASK, regex="Yes").receipt
    for message, kind in (({"content": "Yes"}, "valid"), ({"content": "", "reasoning_content": "Yes"}, "invalid")):
        assert kinds(judge({"message": message, "receipt": receipt})) == [kind]


def test_a_file_of_another_kind_gives_one_line(model, run, refusal, samples, tmp_path):
    run("convert", path := tmp_path / "model.safetensors", "--model", model.name)
    for file in (path, f"{model.name}/model.safetensors"):
        assert "is a model file, not a receipt" in refusal("verify", file)
    for data in (b"\x89PNG\0\n{}\n" * 999, b"a\n{}\n" * 999, b'{"prompt": "a"}\n' * 999, b"[1, 2, 3]", b"null", b"[]"):
        path.write_bytes(data)
        refusal("verify", path)
    path.write_bytes(b"\0\n" * 999 + samples["receipt"].saved())
    assert run("verify", path)[2] == "intattn: 1 valid, 1 invalid, 0 unchecked\n"


def test_the_server_takes_streams_and_bounds_what_it_takes(model, samples):
    with running(model, max_queue=3) as server:
        verdict = server.ask("/v1/verify", samples["chat, stream"].saved(), {"Content-Type": "text/event-stream"})[1]
        assert verdict["valid"] and kinds(verdict["verdicts"]) == ["valid"] * 2
        assert server.ask("/v1/verify", samples["receipt"].saved(), {"Content-Type": "text/plain"})[0] == 415
        assert server.ask("/v1/verify", samples["receipt"].saved() * 4)[0] == 413
        assert server.ask("/v1/verify", b"{")[0] == 400


@pytest.mark.parametrize("error", [MemoryError, RecursionError])
@pytest.mark.parametrize("place", ["decoding.verify.Check.__init__", "audit.checker.check_reply"])
def test_a_checker_that_runs_out_says_unchecked(error, place, model, samples, judge, monkeypatch):
    def run_out(*_):
        raise error

    monkeypatch.setattr(f"intattn.runtime.{place}", run_out)
    with running(model) as server:
        served = server.ask("/v1/verify", samples["line"].saved())[1]
    assert kinds([served, *judge(samples["line"].saved())]) == ["unchecked"] * 2


def test_a_receipt_past_the_servers_memory_is_unchecked(model):
    with running(intattn.load(model.name, memory=8 << 10)) as server:
        verdict = server.ask("/v1/verify", model.generate([1] * 400, max_tokens=1).receipt)[1]
    assert verdict["verdict"] == "unchecked" and "out of memory" in verdict["error"]
