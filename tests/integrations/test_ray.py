"""The classes for Ray Data, called with no cluster."""

import json
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

import intattn
from tests.checkpoints import save_llama
from tests.encoders import write_encoder
from tests.runtime.generating import SAMPLED, opened, passes, scripted

ray = pytest.importorskip("ray")
pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

from intattn.integrations.ray import Chat, Classify, Embed, Generate, Score, Verify  # noqa: E402

# numpy's strings would lose the final NUL.
TEXTS = ["Roses are", None, "the end\0", "x" * 600, "", " é\n", "Roses are"]
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"name": "add", "parameters": {"type": "object"}}]


opened_encoder = cache(intattn.load_encoder)


def digest_of(kind, folder):
    return (opened_encoder if kind in (Embed, Classify) else opened)(folder).digest


def made(kind, folder, **options):
    return kind(folder, digest=digest_of(kind, folder), **options)


def rows(stage, **columns):
    return stage(pa.table(columns)).to_pylist()


def fields(result):
    names = ("text", "tokens", "finish_reason", "digest", "prompt_tokens")
    return {name: getattr(result, name) for name in names} | {"receipt": json.dumps(result.receipt)}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("bert"), prompts={"query": "q: "})


@pytest.fixture(params=[Embed, Generate, Chat, Score, Verify])
def job(request, tiny, bert):
    """A class, its model, its options, and the cells of a column: the first is good, and the second bad."""
    if request.param is Verify:
        cells = [json.dumps(opened(tiny).generate(text, **SAMPLED).receipt) for text in "ab"]
        cells = [cells[0], None, "{", cells[1]]
    elif request.param is Chat:
        cells = [None if text is None else [{"role": "user", "content": text}] for text in TEXTS]
    else:
        cells = TEXTS
    options = SAMPLED | {"top_logprobs": 2} if request.param in (Generate, Chat) else {}
    folder = bert if request.param is Embed else tiny
    return SimpleNamespace(kind=request.param, folder=folder, options=options | {"column": "in"}, cells=cells)


def test_a_row_is_the_same_in_any_batch_and_every_block_has_one_schema(job, tmp_path):
    stage, error = made(job.kind, job.folder, **job.options), f"{job.kind.__name__.lower()}_error"
    table = pa.table({"in": job.cells, "id": [2**60 + 1, *[None] * (len(job.cells) - 1)]})
    together = stage(table)
    assert together.select(["in", "id"]).equals(table)
    assert together[error].to_pylist()[:2] == [None, "in is null"]
    backwards = list(range(len(table)))[::-1]
    assert stage(table.take(backwards)).take(backwards).equals(together)
    blocks = [stage(table.slice(0, 0)), *(stage(table.slice(index, 1)) for index in range(len(table)))]
    assert pa.concat_tables(blocks).equals(together)
    for index, block in enumerate(blocks):
        parquet.write_table(block, tmp_path / f"{index}.parquet")
    assert parquet.read_table(tmp_path).equals(together)


def test_what_would_fail_every_row_is_raised(job):
    stage, table = made(job.kind, job.folder, **job.options), pa.table({"in": job.cells[:1]})
    with pytest.raises(ValueError, match=r"no column 'in', only \['other'\]"):
        stage(table.rename_columns(["other"]))
    with pytest.raises(TypeError, match='batch_format="pyarrow"'):
        stage(table.to_pydict())
    with pytest.raises(TypeError, match="colour"):
        made(job.kind, job.folder, colour=1)
    with pytest.raises(TypeError, match="column must be a str"):
        made(job.kind, job.folder, column=0)


def test_no_column_is_overwritten(job):
    once = made(job.kind, job.folder, **job.options)(pa.table({"in": job.cells[:2]}))
    with pytest.raises(ValueError, match="already: prefix="):
        made(job.kind, job.folder, **job.options)(once)
    twice = made(job.kind, job.folder, prefix="new_", **job.options)(once)
    assert twice.column_names == once.column_names + [f"new_{name}" for name in once.column_names[1:]]


def test_the_digest_is_required_and_checked(job):
    with pytest.raises(TypeError, match="digest"):
        job.kind(job.folder)
    with pytest.raises(ValueError, match="64 hex digits"):
        job.kind(job.folder, digest=None)
    with pytest.raises(ValueError, match=f"another model .* {digest_of(job.kind, job.folder)}, not 0{{64}}"):
        job.kind(job.folder, digest="0" * 64)
    job.kind(job.folder, digest=digest_of(job.kind, job.folder).upper())


@pytest.mark.parametrize("kind", [Generate, Chat])
@pytest.mark.parametrize("bad", [{"temperature": -1}, {"regex": "("}, {"seed": 1, "seed_column": "s"}, {"context": 0}])
def test_a_bad_setting_is_raised_before_any_row(tiny, kind, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        made(kind, tiny, **bad)


@pytest.mark.parametrize("options", [{}, {"dtype": np.int8, "prompt_name": "query"}, {"prompt": "a b c " * 9}])
def test_embed_equals_the_plain_api(bert, options):
    encoder, texts = opened_encoder(bert), ["Roses are", "", "a b " * 40]
    found = made(Embed, bert, **options)(pa.table({"text": [None, *texts]}))
    assert (
        found["embedding"].combine_chunks().flatten().to_numpy().tobytes() == encoder.embed(texts, **options).tobytes()
    )
    assert found["truncated"].to_pylist() == [None, "prompt" in options, "prompt" in options, True]


def test_what_embed_refuses(bert, tmp_path):
    assert rows(made(Embed, bert), text=[1])[0]["embed_error"] == "text must be text, not int"
    for bad, cause in (({"dtype": np.int16}, "dtype"), ({"prompt_name": "other"}, "no prompt named")):
        with pytest.raises(ValueError, match=cause):
            made(Embed, bert, **bad)
    with pytest.raises(ValueError, match="cross-encoder"):
        made(Embed, write_encoder(tmp_path, ranks=True))


def test_classify_equals_the_plain_api(bert, tmp_path):
    folder, texts = write_encoder(tmp_path, labels="abc"), ["Roses are", "a b " * 40]
    missing, *found = rows(made(Classify, folder, query="q"), text=[None, *texts])
    assert missing["classify_error"] and missing["prediction"] is None
    for row, expected in zip(found, opened_encoder(folder).classify(texts, query="q"), strict=True):
        assert (row["probabilities"], row["prediction"]) == (expected.tolist(), "abc"[expected.argmax()])
    assert [row["truncated"] for row in found] == [False, True]
    with pytest.raises(ValueError, match="not a classifier"):
        made(Classify, bert)


def test_generate_equals_the_plain_api(tiny):
    for text, row in zip(TEXTS, rows(made(Generate, tiny, top_logprobs=2, **SAMPLED), prompt=TEXTS), strict=True):
        if text is None or len(text) > 512:
            assert {name for name, value in row.items() if value is not None} - {"prompt"} == {"generate_error"}
            continue
        out = opened(tiny).generate(text, top_logprobs=2, **SAMPLED)
        likeliest = [[other._asdict() for other in place] for place in out.top_logprobs]
        scores = {"logprobs": out.logprobs, "top_logprobs": likeliest}
        assert row == {"prompt": text, "generate_error": None} | fields(out) | scores


def test_rows_share_passes_and_may_outnumber_the_batch(tiny):
    prompts, options = [[index] for index in range(40)], SAMPLED | {"max_tokens": 2, "speculate": False}
    stage = made(Generate, tiny, **options)
    with passes() as sizes:
        found = rows(stage, prompt=prompts)
    assert sizes == [16, 16, 16, 16, 8, 8]
    assert [row["digest"] for row in found] == [out.digest for out in opened(tiny).generate_batch(prompts, **options)]


def test_each_row_may_have_a_seed(tiny):
    options = {name: value for name, value in SAMPLED.items() if name != "seed"}
    stage = made(Generate, tiny, seed_column="seed", **options)
    for seeds in (pa.array([1, 2**64 - 1, None], pa.uint64()), pa.array([1, 2, 0.5]), pa.array([1, 2, 2.0**53])):
        *good, bad = rows(stage, prompt=["a"] * 3, seed=seeds)
        expected = [opened(tiny).generate("a", seed=int(row["seed"]), **options).digest for row in good]
        assert [row["digest"] for row in good] == expected and "seed" in bad["generate_error"]
    with pytest.raises(ValueError, match="no column 'seed'"):
        rows(stage, prompt=["a"])


def test_a_bad_cell_does_not_spoil_its_neighbour(tiny):
    stage = made(Score, tiny)
    not_utf8 = pa.array([b"ab", b"\xff"]).view(pa.string())
    for cells, ids in ((not_utf8, opened(tiny).encode("ab")), ([[1, 2], [1.5]], [1, 2]), ([[1, 2], [1, None]], [1, 2])):
        good, bad = stage(pa.table({"text": cells})).drop_columns("text").to_pylist()
        scores = opened(tiny).score(ids).tolist()
        assert good == {"logprobs": scores, "total": sum(scores), "score_error": None}
        assert bad["score_error"] and bad["total"] is None


def test_a_row_past_the_memory_budget_fails_alone(tiny):
    stage = made(Generate, tiny, memory=64 << 10, **SAMPLED)
    long, short = rows(stage, prompt=["x" * 400, "a"])
    assert long["generate_error"].startswith("out of memory") and long["receipt"] is None
    assert short["digest"] == opened(tiny).generate("a", **SAMPLED).digest
    assert rows(stage, prompt=["x" * 400]) == [long]


@pytest.fixture(scope="module")
def literal(tmp_path_factory):
    """Its template prints the messages whole, so that any change to a key, its place or its value shows."""
    folder = save_llama(tmp_path_factory.mktemp("literal"))
    refusal = "{% if messages[0].role == 'bad' %}{{ raise_exception(messages[0].content) }}{% endif %}"
    (folder / "chat_template.jinja").write_text(refusal + "{{ messages | tojson }}")
    return folder


def calling(**arguments):
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    return [*HELLO, {"role": "assistant", "tool_calls": [call]}]


def test_structs_do_not_take_on_the_keys_of_their_neighbours(literal):
    stage = made(Chat, literal, **SAMPLED)
    part = {"type": "text", "text": "Hi"}
    named = [{"name": "Ann", "content": [{"note": "x"} | part], "role": "user"}]
    plain = [{"role": "user", "content": [part]}]
    assert rows(stage, messages=[named, plain])[1]["digest"] == opened(literal).chat(plain, **SAMPLED).digest
    refused, kept = rows(stage, messages=[calling(a=1), HELLO])
    assert "give the chat as JSON" in refused["chat_error"]
    assert kept.items() >= fields(opened(literal).chat(HELLO, **SAMPLED)).items()


def test_json_holds_any_chat(literal):
    chats = [calling(b=1, a=None), calling(a=0.5)]
    bad = ["Hello", "{}", "[]", json.dumps([{"role": "bad", "content": "\ud800"}])]
    found = rows(made(Chat, literal, **SAMPLED), messages=[*map(json.dumps, chats), *bad])
    assert [row["digest"] for row in found[:2]] == [opened(literal).chat(chat, **SAMPLED).digest for chat in chats]
    assert all(row["chat_error"] for row in found[2:])


def test_tool_calls_are_json(tmp_path):
    folder = save_llama(tmp_path, max_position_embeddings=2048)
    reply = list(b'<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>')
    options = {"tools": TOOLS, "max_tokens": len(reply), "speculate": False}
    with scripted(reply * 2):
        (row,), out = rows(made(Chat, folder, **options), messages=[HELLO]), opened(folder).chat(HELLO, **options)
    assert out.tool_calls and (json.loads(row["tool_calls"]), row["answer"]) == (out.tool_calls, out.answer)


def test_verdicts(tiny, literal):
    stage = made(Verify, tiny)
    (row,) = rows(made(Generate, tiny, seed=2**64 - 1, regex="[a-z]{3}"), prompt=["a"])
    assert rows(stage, receipt=[row["receipt"]])[0].items() >= {"verdict": "valid", "verify_error": None}.items()
    true = opened(tiny).generate("a", **SAMPLED).receipt
    cases = [
        (true | {"tokens": [true["tokens"][0] ^ 1, *true["tokens"][1:]]}, "invalid", "output token 0 differs"),
        (opened(literal).generate("a", **SAMPLED).receipt, "invalid", "another model"),
        ([], "invalid", "must be a JSON object"),
        (true | {"version": 99}, "unchecked", "99"),
    ]
    found = rows(stage, receipt=[json.dumps(receipt) for receipt, _, _ in cases])
    for row, (_, verdict, cause) in zip(found, cases, strict=True):
        assert row["verdict"] == verdict and cause in row["verify_error"]
    assert rows(stage, receipt=[true])[0]["verdict"] == "unchecked"


@pytest.mark.parametrize("prefix", ["", "first_"])
def test_the_columns_beside_a_receipt_are_checked_or_listed(tiny, prefix):
    (row,) = rows(made(Chat, tiny, max_tokens=3, top_logprobs=1, prefix=prefix), messages=[HELLO])
    stage = made(Verify, tiny, column=f"{prefix}receipt")

    def judged(fields):
        return rows(stage, **{name: [value] for name, value in fields.items()})[0]

    assert set(judged(row)["not_checked"]) == {f"{prefix}chat_error", "messages", "receipt.model.name"}
    others = [[{"token": 1, "bytes": b"a", "logprob": -1.0}]] * 3
    false = {"text": "x", "answer": "x", "reasoning": "x", "logprobs": [-1.0] * 3, "top_logprobs": others}
    false |= {"tokens": [1], "prompt_tokens": 1, "finish_reason": "x", "digest": "x", "tool_calls": "[{}]"}
    assert {judged(row | {prefix + name: value})["verdict"] for name, value in false.items()} == {"invalid"}
    assert "text" in judged({f"{prefix}receipt": row[f"{prefix}receipt"], "text": "x"})["not_checked"]


@pytest.mark.parametrize(("cpus", "given", "threads"), [(3.0, None, 3), (0.5, None, 1), (0, None, 1), (3.0, 2, 2)])
def test_threads_follow_the_assigned_cpus(tiny, monkeypatch, cpus, given, threads):
    resources = {"CPU": cpus} if cpus else {}
    context = SimpleNamespace(worker=SimpleNamespace(mode=ray.WORKER_MODE), get_assigned_resources=lambda: resources)
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
    assert made(Score, tiny, threads=given)._model.threads == threads


def test_a_fast_model_is_pinned_by_its_own_digest(tiny, bert):
    model, encoder = opened(tiny, precision="fast"), opened_encoder(bert, precision="fast")
    (row,) = rows(Generate(tiny, digest=model.digest, precision="fast", column="c", **SAMPLED), c=["Hi"])
    assert row["digest"] == model.generate("Hi", **SAMPLED).digest
    (verdict,) = rows(Verify(tiny, digest=model.digest, precision="fast"), receipt=[row["receipt"]])
    assert verdict["verdict"] == "valid"
    (row,) = rows(Embed(bert, digest=encoder.digest, precision="fast"), text=["a cat"])
    assert row["embedding"] == encoder.embed("a cat").tolist()
    with pytest.raises(ValueError, match=r"another model.*precision int8"):
        Generate(tiny, digest=model.digest)
