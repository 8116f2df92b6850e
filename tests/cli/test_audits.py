"""`intattn verify` on many receipts, and the commands that write them."""

import io
import json

import pytest

from intattn.server.running import listener
from tests.checkpoints import save_llama
from tests.cli.conftest import changed
from tests.runtime.generating import opened


def verdicts(run, *argv):
    status, out, _ = run("verify", *argv, "--json")
    return status, [json.loads(line) for line in out.splitlines()]


def kinds(run, *argv):
    status, found = verdicts(run, *argv)
    return status, [verdict["verdict"] for verdict in found]


@pytest.fixture
def receipt(tiny):
    return opened(tiny).generate("Hello\x1b", max_tokens=3).receipt


def test_the_batch_commands_own_output(run, generate, tiny, tmp_path, monkeypatch):
    lines = [{"prompt": "One", "regex": "ab"}, {"prompt": "Two", "schema": {"const": 1}, "top_logprobs": 2}]
    lines += [{"prompt": "Three", "logit_bias": {"5": 9}, "presence_penalty": 1}]
    (asked := tmp_path / "in").write_text("\n".join(json.dumps(line | {"receipt": True}) for line in lines))
    status, out, _ = run(*generate, "--batch", asked, "--regex", "c")
    results = [json.loads(line) for line in out.splitlines()]
    assert [result["text"] for result in results] == ["ab", "1", "c"] and len(results[1]["top_logprobs"][0]) == 2
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(out.encode())))
    status, found = verdicts(run, "-")
    assert status == 0 and [v["source"] for v in found] == [f"standard input, line {n}" for n in (1, 2, 3)]
    assert {v["model_digest"] for v in found} == {opened(tiny).digest} and "Two" in found[1]["prompt"]
    results[0]["text"] = "ba"
    results += [{"line": 4, "error": "bad"}, {"line": 5, "text": "a"}]
    (log := tmp_path / "out").write_text("\r\n".join(map(json.dumps, results)), encoding="utf-16")
    assert kinds(run, log) == (1, ["invalid", "valid", "valid", "unchecked", "unchecked"])


def test_files_and_folders(run, receipt, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "a.json").write_text(json.dumps(receipt, indent=2))
    (tmp_path / "sub" / "b.jsonl").write_text(json.dumps({"choices": [{"receipt": receipt}] * 2}))
    for ignored in ("notes.txt", "._a.json"):
        (tmp_path / ignored).write_text("no receipt")
    status, out, err = run("verify", tmp_path, tmp_path / "a.json")
    assert (status, err) == (0, "intattn: 4 valid, 0 invalid, 0 unchecked\n")
    assert out.count(f"model digest {receipt['model']['digest']}; ") == out.count("prompt <s> 'Hello\\x1b'; ") == 4
    assert kinds(run, tmp_path / "absent", tmp_path / "a.json") == (3, ["unchecked", "valid"])
    (tmp_path / "empty").mkdir()
    assert kinds(run, tmp_path / "empty") == (3, ["unchecked"])
    line = json.dumps(receipt).encode()
    (tmp_path / "cut").write_bytes(b"\n".join([line[:50], b"\xff", line, b'{"receipt": 5}']))
    assert kinds(run, tmp_path / "cut") == (1, ["invalid", "valid", "invalid"])


def test_invalid_is_told_from_unchecked(run, receipt, tiny, tmp_path):
    def judged(change, *flags):
        (path := tmp_path / "receipt.json").write_text(json.dumps(receipt | change))
        status, (kind,) = kinds(run, path, *flags)
        return status, kind

    other, digest = save_llama(tmp_path / "other", seed=1), receipt["model"]["digest"]
    assert judged({}, "--digest", digest.upper()) == (0, "valid")
    assert judged({}, "--digest", "0" * 64) == judged({"text": "x"}) == judged({}, "--model", other) == (1, "invalid")
    for place in (other, tmp_path / "gone.safetensors"):
        moved = {"model": receipt["model"] | {"name": str(place)}}
        assert judged(moved) == judged(moved, "--digest", digest) == (3, "unchecked")
        assert judged(moved, "--model", tiny) == (0, "valid")
    assert judged({"version": 4}) == (3, "unchecked")
    assert run("verify", "-", "--digest", "abc")[0] == 2


def test_chat_adds_receipts_to_a_log_and_to_nothing_else(run, refusal, generate, tmp_path, monkeypatch):
    chat, log = ["chat", *generate[1:], "--receipt"], tmp_path / "log.jsonl"
    for _ in range(2):
        monkeypatch.setattr("sys.stdin", io.StringIO("Hi\nMore\n"))
        assert run(*chat, log)[0] == 0
        log.write_text(log.read_text().rstrip())
    assert kinds(run, log) == (0, ["valid"] * 4)
    (notes := tmp_path / "notes").write_text("mine\n")
    assert "not a log of receipts" in refusal(*chat, notes) and notes.read_text() == "mine\n"


def test_constraint_and_tool_flags(result, refusal, generate, tmp_path):
    (path := tmp_path / "given").write_text('{\r\n"const": 7}\r\n', encoding="utf-8-sig")
    assert [result(*generate, "Hi", "--schema", given)["text"] for given in (path, '{"const": 7}')] == ["7", "7"]
    path.write_text('start: "ok"')
    assert (first := result(*generate, "Hi", "--grammar", path))["text"] == "ok"
    path.write_bytes(b'start: "ok"\r\n\r\n')
    assert result(*generate, "Hi", "--grammar", path) == first
    assert result(*generate, "Hi", "--logit-bias", '{"65": 100}', "--frequency-penalty", 1)["text"] == "AAAA"
    assert "not valid JSON" in refusal(*generate, "Hi", "--schema", path)
    path.write_text('[{"name": "now"}]')
    called = result(*changed(generate, "--max-tokens", 99), "Hi", "--tools", path, "--tool-choice", "now")
    assert (called["tool_calls"][0]["function"], called["answer"]) == ({"name": "now", "arguments": {}}, "")
    assert "only one flag" in refusal(*generate, "--prompt-file", "-", "--schema", "-")
    assert "not a size" in refusal(*generate, "Hi", "--memory", "much")
    assert "leaves room for 16 tokens" in refusal(*generate, "Hi " * 20, "--memory", "7 KiB")


def test_serve_refuses_before_it_loads(refusal):
    with listener("127.0.0.1", 0) as taken:
        assert "cannot listen" in refusal("serve", "--port", taken.getsockname()[1], "--model", "absent.safetensors")
    assert "API key" in refusal("serve", "--api-key", "")
