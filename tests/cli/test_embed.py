"""`intattn embed`: each line's vector is the Python API's, whatever lies around it."""

import io
import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import intattn
from intattn.cli import encoder_input
from intattn.runtime import progress
from tests.encoders import write_encoder

LONG = "word " * 50
TEXTS = ["the cat", "", " sat on\tthe mat ", LONG, "a\x0cb\u2028c"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"), prompts={"query": "ask: "})


@pytest.fixture(scope="module")
def encoder(folder):
    return intattn.load_encoder(folder, threads=1)


@pytest.fixture
def embed(folder, encoder, tmp_path, monkeypatch):
    """The start of a command line, to run in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return ["embed", "--model", folder, "--threads", 1]


@pytest.fixture
def pipe(monkeypatch):
    """Makes standard input give these blocks, one for each read."""

    def pipe(blocks):
        blocks = iter(blocks)
        buffer = SimpleNamespace(read1=lambda size: next(blocks, b""))
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=buffer, isatty=lambda: False))

    return pipe


def results(out):
    return [json.loads(line) for line in out.splitlines()]


def bits(out, dtype=np.float32):
    return np.array([result["embedding"] for result in results(out) if "embedding" in result], dtype).tobytes()


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_both_outputs_hold_the_bits_of_the_api(embed, encoder, run, result, tmp_path, dtype):
    (tmp_path / "in.txt").write_text("\n".join(TEXTS), "utf-8")
    command, expected = [*embed, "in.txt", "--dtype", dtype.__name__], encoder.embed(TEXTS, dtype=dtype)
    status, out, err = run(*command)
    assert status == 0 and bits(out, dtype) == expected.tobytes() and "in.txt, line 4: cut to 24 tokens" in err
    assert "in.txt, line 2: blank" in err
    assert [(found["line"], found["truncated"]) for found in results(out)] == [(n, n == 4) for n in range(1, 6)]
    for _ in range(2):  # the second time, over the first's
        facts = result(*command, "-o", "out.npy")
        assert result(*command, "-o", "out.jsonl") == facts | {"output": "out.jsonl"}
    assert [facts[name] for name in ("digest", "lines", "truncated", "bad")] == [encoder.digest, 5, 1, 0]
    np.save(saved := io.BytesIO(), expected)
    assert (tmp_path / "out.npy").read_bytes() == saved.getvalue() and (tmp_path / "out.jsonl").read_text() == out


def test_prompts(embed, encoder, run, refusal, pipe):
    for flags in (["--prompt", "ask: "], ["--prompt-name", "query"]):
        pipe([b"a cat\n"])
        assert bits(run(*embed, *flags)[1]) == encoder.embed(["ask: a cat"]).tobytes()
    assert "other" in refusal(*embed, "--prompt-name", "other")


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-32", "\r")])
def test_any_encoding_and_line_end_a_byte_at_a_time(embed, encoder, run, pipe, encoding, end):
    pipe(bytes([byte]) for byte in (end.join(TEXTS) + end).encode(encoding))
    assert bits(run(*embed)[1]) == encoder.embed(TEXTS).tobytes()


def test_rows_stay_in_step_across_batches(embed, encoder, run, tmp_path, monkeypatch):
    monkeypatch.setattr(encoder_input, "_BLOCK_BYTES", 700)
    monkeypatch.setattr(encoder_input, "_BATCH_LINES", 50)
    texts = [LONG if n in (2, 4, 5) else str(n) for n in range(1, 301)]
    (tmp_path / "in").write_text("\n".join(texts) + "\n")
    run(*embed, "in", "-o", "out.npy")
    assert np.load("out.npy").tobytes() == encoder.embed(texts).tobytes()
    (tmp_path / "in").write_text("\n".join(["a", "a " * 30, "a", "a " * 30, "a " * 30, ""]))
    assert "in, lines 2, 4-5: cut" in run(*embed, "in")[2]


def test_a_bad_line_loses_no_other(embed, encoder, run, tmp_path, monkeypatch):
    monkeypatch.setattr(encoder_input, "MAX_LINE_CHARACTERS", 100)
    monkeypatch.setattr(encoder_input, "_BLOCK_BYTES", 64)
    bad = {b"{": "not valid JSON", b'{"text": "\xe9"}': "not UTF-8", b'{"text": null}': "not null", b"7": "object"}
    bad |= {b'{"text": "\\ud800"}': "surrogate", b"a" * 999: "limit", b'{"id": "b", "body": "a"}': "'body'"}
    lines = [b'{"text": "a", "id": 1.0, "more": []}', *bad, b" ", b'\xef\xbb\xbf{"text": "b"}']
    (tmp_path / "in.jsonl").write_bytes(b"\n".join(lines))
    status, out, err = run(*embed, "in.jsonl")
    first, *errors, last = results(out)
    assert (status, first["id"], errors[-1]["id"], last["line"]) == (1, 1, "b", 10)
    for number, (found, cause) in enumerate(zip(errors, bad.values(), strict=True), 2):
        assert cause in found["error"] and f"in.jsonl, line {number}: {found['error']}" in err
    status, _, err = run(*embed, "in.jsonl", "-o", "out.npy")
    rows = np.load("out.npy")
    assert status == 1 and err.endswith("2 embedded, 7 bad, 1 blank\n") and not rows[1:9].any()
    assert rows[[0, 9]].tobytes() == bits(out) == encoder.embed(["a", "b"]).tobytes()


def test_utf16_that_is_cut_short_loses_only_its_last_line(embed, run, pipe):
    pipe(["a\nbc".encode("utf-16")[:-1]])
    assert ["not UTF-16" in found.get("error", "") for found in results(run(*embed)[1])] == [False, True]


def test_json_is_not_taken_for_text_unasked(embed, encoder, run, pipe):
    for flags, text in ((["--field", "body"], "a"), (["--lines"], '{"body": "a"}')):
        pipe([b'{"body": "a"}\n'])
        assert bits(run(*embed, *flags)[1]) == encoder.embed([text]).tobytes()


RECORDS = ['a, "b"\nc;', "d"]
TABLE = 'id,body\n7,"a, ""b""\nc;"\n\n8,d\n'
OBJECTS = [{"id": str(7 + n), "body": text} for n, text in enumerate(RECORDS)]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", TABLE),
        ("a.CSV", "\ufeff\n" + TABLE.replace("\n", "\r\n") + ",\r\n"),
        ("a.csv", '"Body";"ID"\n"a, ""b""\nc;";7\nd;8'),
        ("a.txt", 'id, body\n7, "a, ""b""\nc;"\n8, d\n'),
        ("a.tsv", 'id\tbody\n7\t"a, ""b""\nc;"\n8\td\n'),
        ("a.json", json.dumps(OBJECTS)),
        ("a.jsonl", json.dumps(OBJECTS, indent=1)),
        ("a.csv", "".join(json.dumps(record, indent=0).replace("\n", " ") + "\n" for record in OBJECTS)),
    ],
)
def test_records_are_read_by_their_field_from_a_file_or_a_pipe(embed, encoder, run, pipe, tmp_path, name, data):
    (tmp_path / name).write_bytes(data.encode())
    pipe(bytes([byte]) for byte in data.encode())
    status, out, _ = run(*embed, name, "--field", "body")
    assert (status, out) == run(*embed, "--field", "body")[:2]
    assert status == 0 and bits(out) == encoder.embed(RECORDS).tobytes()
    assert [found["id"] for found in results(out)] == ["7", "8"]


@pytest.mark.parametrize(
    ("data", "flags", "texts"),
    [
        ('["a", {"text": "b"}]', [], ["a", "b"]),
        ('{\n"body": "a"\n}', ["--field", "body"], ["a"]),
        ("[1] a\n{b}", [], ["[1] a", "{b}"]),
        ("a, b\nc, d", [], ["a, b", "c, d"]),
        ('["a"]\nid,text', ["--lines"], ['["a"]', "id,text"]),
        ('text\tn\n"a" b\t1\n"c\t2\nd "e"\t3\nf\t4', ["--field", "text"], ['"a" b', '"c', 'd "e"', "f"]),
    ],
)
def test_what_a_pipe_holds(embed, encoder, run, pipe, data, flags, texts):
    pipe([data.encode()])
    assert bits(run(*embed, *flags)[1]) == encoder.embed(texts).tobytes()


@pytest.mark.parametrize(
    ("name", "data", "flags", "cause"),
    [
        ("a.csv", "n;body\n1;a", [], "columns ['n', 'body']: --field NAME"),
        ("a", TABLE, [], "columns ['id', 'body']: --field NAME"),
        ("a.csv", TABLE, ["--field", "text"], "columns ['id', 'body']"),
        ("a.csv", "a,a\n1,2", ["--field", "a"], "exactly one"),
        ("a.csv", 'a,b\n1,"2\n3,4', ["--field", "a"], "line 2 is malformed"),
        ("a", '\n{ "text": "a" }', [], "--field NAME"),
        ("a", '{\n "text": "a"\n}', [], "--field NAME"),
        ("a", '[{"text": "a"}, {"te', [], "not valid JSON"),
        ("a", '["a", "b",]', [], "not valid JSON"),
        ("a", "Text\tLabel\na\t1", [], "columns ['Text', 'Label']"),
        ("a", '["a"]\n["b"]', [], "--lines"),
    ],
)
def test_syntax_is_never_embedded(embed, run, tmp_path, name, data, flags, cause):
    (tmp_path / name).write_text(data)
    status, _, err = run(*embed, name, *flags, "-o", "out.npy")
    assert status == 1 and cause in err and not (tmp_path / "out.npy").exists()


def test_a_bad_record_keeps_its_row(embed, encoder, run, tmp_path):
    (tmp_path / "a.csv").write_bytes(b'id,text\n1,"a\nb"\n2,c,d\n\n3,\xe9\nid,text\n,\n5,\n4,e')
    status, _, err = run(*embed, "a.csv", "--field", "text", "-o", "out.npy")
    assert status == 1 and np.load("out.npy").any(axis=1).tolist() == [True, *[False] * 5, True]
    assert all(cause in err for cause in ("line 4: the record has 3 cells", "line 6: the line is not", "7: the record"))


def test_an_id_of_any_type_is_copied(embed, run, tmp_path):
    ids = [None, True, 1.5, 2**70, "é", [1, "a"], {"$oid": "5f"}]
    (tmp_path / "a.json").write_text(json.dumps([{"id": id, "text": "a"} for id in [*ids, float("nan")]]))
    for _ in range(2):  # the second time, over the first's
        assert run(*embed, "a.json", "-o", "out.jsonl")[0] == 0
    assert [found["id"] for found in results((tmp_path / "out.jsonl").read_text())] == [*ids, None]


def test_an_array_on_one_line_may_pass_the_limit_of_a_line(embed, run, tmp_path, monkeypatch):
    monkeypatch.setattr(encoder_input, "MAX_LINE_CHARACTERS", 100)
    monkeypatch.setattr(encoder_input, "_BLOCK_BYTES", 64)
    (tmp_path / "a.json").write_text(json.dumps(["a"] * 60))
    assert [found["line"] for found in results(run(*embed, "a.json")[1])] == list(range(1, 61))


def test_each_line_of_a_pipe_is_answered_before_the_next_is_read(embed, run, pipe, capfd, monkeypatch):
    seen = []

    def typed():
        for _ in range(3):
            yield b"a\n"
            seen.append(capfd.readouterr())

    monkeypatch.setattr(progress, "_SECONDS_A_LINE", 0)
    pipe(typed())
    run(*embed)
    assert [results(out)[0]["line"] for out, _ in seen] == [1, 2, 3] and "3 so far" in seen[-1].err


def test_a_run_that_fails_leaves_the_old_vectors(embed, run, pipe, tmp_path):
    def interrupted():
        yield b"a cat\n"
        raise KeyboardInterrupt

    np.save("out.npy", [7])
    for blocks, status in ((interrupted(), 130), ([], 1), ([b"\xff\n"], 1)):
        pipe(blocks)
        assert run(*embed, "-o", "out.npy")[0] == status
        assert np.load("out.npy").tolist() == [7] and len(list(tmp_path.iterdir())) == 1


def test_refusals(embed, refusal, tiny, tmp_path):
    for name in ("in.jsonl", "notes"):
        (tmp_path / name).write_text('{"text": "a"}\n')
    assert "is the input" in refusal(*embed, "in.jsonl", "-o", tmp_path / "in.jsonl")
    assert "not replaced" in refusal(*embed, "in.jsonl", "-o", "notes")
    assert "cannot write" in refusal(*embed, "in.jsonl", "-o", "absent/out.npy")
    assert "cannot read" in refusal(*embed, "absent")
    for model in (tiny, write_encoder(tmp_path / "ranker", ranks=True)):
        assert "twice" not in refusal("embed", "in.jsonl", "--model", model)


def test_results_are_not_added_to_the_input(embed, shell, tmp_path):
    (tmp_path / "in").write_text("a\n")
    assert "is the input" in shell(embed, "< in >> in")[2] and (tmp_path / "in").read_text() == "a\n"


def test_fewer_dimensions(embed, encoder, run, pipe):
    pipe([b"the cat\n"])
    assert bits(run(*embed, "--dimensions", 5)[1]) == encoder.embed("the cat", dimensions=5).tobytes()
    status, _, err = run(*embed, "--dimensions", 65)
    assert status and "dimensions" in err
