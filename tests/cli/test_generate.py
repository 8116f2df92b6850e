"""generate and verify."""

import json

import pytest

from intattn.cli import main
from intattn.runtime.engine import budget
from tests.runtime.generating import opened

OPTIONS = {"max_tokens": 8, "temperature": 6.0, "seed": 3}


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture
def command(tiny, capsys):
    def call(name, *arguments, status=0):
        flags = [] if name == "verify" else ["--model", tiny, "--max-tokens", 8, "--temperature", 6.0, "--seed", 3]
        opened(tiny)
        capsys.readouterr()
        assert main([name, *map(str, [*flags, *arguments])]) == status
        return capsys.readouterr()

    return call


def test_generate_streams_the_chat_reply_or_prints_json(tiny, command):
    model = opened(tiny)
    assert command("generate", "Hi").out == model.chat([user("Hi")], **OPTIONS).text + "\n"
    out = model.chat([{"role": "system", "content": "Be brief"}, user("Hi")], top_k=5, stop=["q"], **OPTIONS)
    shown = json.loads(command("generate", "Hi", "--json", "--system", "Be brief", "--top-k", 5, "--stop", "q").out)
    assert shown.pop("prompt_tokens") == len(out.receipt["prompt"])
    assert shown == {"text": out.text, "tokens": out.tokens, "finish_reason": out.finish_reason, "digest": out.digest}
    raw = json.loads(command("generate", "Hi", "--raw", "--logprobs").out)
    assert raw["logprobs"] == model.generate("Hi", logprobs=True, **OPTIONS).logprobs


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("flags", [["--json"], ["--json", "--raw"]])
def test_a_prompt_file_reads_as_the_clean_text(command, tmp_path, encoding, flags):
    (path := tmp_path / "prompt.txt").write_bytes("Café\r\nnow\r\n".encode(encoding))
    assert command("generate", "--prompt-file", path, *flags).out == command("generate", "Café\nnow", *flags).out


def test_a_prompt_file_follows_the_prompt(command, tmp_path, monkeypatch):
    expected = command("generate", "Why?\n\nSome text", "--json")
    (path := tmp_path / "text").write_text("Some text\n")
    assert command("generate", "Why?", "--prompt-file", path, "--json") == expected
    with path.open() as file:
        monkeypatch.setattr("sys.stdin", file)
        assert command("generate", "--prompt-file", "-", "Why?", "--json") == expected


def test_faults_get_one_line(command, tmp_path):
    (empty := tmp_path / "empty").write_text("\n")
    (latin := tmp_path / "latin").write_bytes(b"caf\xe9")
    (array := tmp_path / "array").write_text('[\n{"prompt": "a"},\n{"prompt": "b"}\n]')
    for arguments, message in [
        (["--batch", array], "one JSON array"),
        (["--prompt-file", empty], "is empty"),
        (["--batch", empty], "is empty"),
        (["--prompt-file", latin], "not UTF-8"),
        (["--prompt-file", tmp_path / "none"], "No such file"),
        ([""], "is empty"),
        (["a" * 600], "context is 512"),
        (["a", "--top-p", 2], "top_p"),
        (["a", "--raw", "--system", "b"], "--system"),
        (["a", "--raw", "--template-args", "{}"], "--template-args"),
        (["a", "--receipt", tmp_path], "not a regular file"),
        (["a", "--receipt", tmp_path / "no" / "r.json"], "not a writable folder"),
    ]:
        out, err = command("generate", *arguments, status=1)
        assert out == "" and message in err and err.count("\n") == 1


def test_a_bad_batch_line_costs_no_other(tiny, command, tmp_path):
    model = opened(tiny)
    good = [{"prompt": f"n{i}", "id": i, "seed": float(i), "top_k": None, "max_tokens": 20 - i} for i in range(18)]
    good += [{"messages": [user("a\u2028b")]}, {"prompt": "Hi", "raw": True}, {"prompt": [1, 2], "receipt": True}]
    bad = [b"{", b"[]", b"{}", b'{"prompt": "caf\xe9"}', b'{"prompt": [9999]}', b'{"prompt": "a", "sed": 1}']
    bad += [
        b'{"prompt": "a", "raw": "no"}',
        b'{"prompt": "a", "id": [NaN], "seed": -1}',
        b'{"prompt": 1, "id": "x"}',
        b"[" * 10**5,
    ]
    lines = [json.dumps(line, ensure_ascii=False).encode() for line in good]
    (path := tmp_path / "batch.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join([lines[0], b"", *bad, *lines[1:]]))
    out, err = command("generate", "--batch", path, status=1)
    results = [json.loads(line) for line in out.splitlines()]
    assert [result["line"] for result in results] == [1, *range(3, 33)]
    assert [result["line"] for result in results if "error" in result] == list(range(3, 13))
    assert all(f"line {number}:" in err for number in range(3, 13))
    expected = [model.chat([user(f"n{i}")], **OPTIONS | {"seed": i, "max_tokens": 20 - i}) for i in range(18)]
    expected += [model.chat([user("a\u2028b")], **OPTIONS), *model.generate_batch(["Hi", [1, 2]], **OPTIONS)]
    assert [result["digest"] for result in results if "error" not in result] == [out.digest for out in expected]
    assert [result["id"] for result in results if "id" in result] == [0, [None], "x", *range(1, 18)]
    assert model.verify(results[-1]["receipt"]) == expected[-1]


def test_a_batch_line_that_needs_too_much_memory_costs_no_other(tiny, command, tmp_path, monkeypatch):
    prompts = [[1] * length for length in (5, 500, 30)]
    expected = [out.digest for out in opened(tiny).generate_batch(prompts[::2], **OPTIONS)]
    (path := tmp_path / "batch.jsonl").write_text("\n".join(json.dumps({"prompt": ids, "id": 7}) for ids in prompts))
    room = opened(tiny)._engine.weight_bytes + 100_000  # the keys and values of about 230 tokens
    monkeypatch.setattr(budget, "memory_limit", lambda: room)
    out, err = command("generate", "--batch", path, status=1)
    first, failed, last = map(json.loads, out.splitlines())
    assert [first["digest"], last["digest"]] == expected
    assert list(failed) == ["line", "id", "error"] and failed["error"].startswith("out of memory")
    assert err == f"intattn: {path}, line 2: {failed['error']}\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_batch_file_may_have_any_byte_order_mark(command, tmp_path, encoding):
    (path := tmp_path / "batch.jsonl").write_bytes('\ufeff\r\n{"prompt": "Café"}\r\n'.encode(encoding))
    expected = {"line": 2} | json.loads(command("generate", "Café", "--json").out)
    assert json.loads(command("generate", "--batch", path).out) == expected


def test_equal_lines_share_the_seed_unless_they_give_their_own(command, tmp_path):
    (path := tmp_path / "batch.jsonl").write_text('{"prompt": "Hi"}\n{"prompt": "Hi"}\n{"prompt": "Hi", "seed": 4}')
    first, second, third = (
        json.loads(line)["tokens"] for line in command("generate", "--batch", path).out.splitlines()
    )
    assert first == second != third


def test_verify_checks_what_generate_wrote(command, tmp_path):
    path = tmp_path / "receipt.json"
    digest = json.loads(command("generate", "Hi", "--json", "--receipt", path).out)["digest"]
    assert digest in command("verify", path).out
    text = path.read_text()
    receipt = json.loads(text)
    receipt["tokens"][2] ^= 1
    path.write_text(json.dumps(receipt), encoding="utf-16")
    out, err = command("verify", path, "--json", status=1)
    assert (json.loads(out)["valid"], json.loads(out)["index"]) == (False, 2) and "output token 2 differs" in err
    for damaged, message in ((text[:-40], "not valid JSON"), ('{"text": "", ' + text[1:], "repeated"), ("{}", "not a")):
        path.write_text(damaged)
        assert message in command("verify", path, status=1).err
    path.write_text("\n")
    assert "is empty" in command("verify", path, status=3).err
