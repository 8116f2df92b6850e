"""/v1/embeddings, /v1/rerank and /v1/classify, beside a language model or alone."""

import json
import threading
from contextlib import closing, contextmanager, nullcontext

import numpy as np
import pytest
import uvicorn

import intattn
from intattn import cli
from intattn.server import bodies, embeddings, process
from intattn.server.catalog import Catalog
from tests.encoders import write_encoder
from tests.runtime.generating import opened
from tests.server.conftest import JSON, running, until

EMBED, RERANK, CLASSIFY, COMPLETIONS = "/v1/embeddings", "/v1/rerank", "/v1/classify", "/v1/completions"
BODIES = {EMBED: {"input": "a"}, RERANK: {"query": "a", "documents": ["b"]}, CLASSIFY: {"input": "a"}}
REPLY = {"prompt": "a", "max_tokens": 2}
TEXTS = ["the cat", "", "word " * 50, "the cat", *map(str, range(100))]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return intattn.load_encoder(write_encoder(tmp_path_factory.mktemp("embeds"), prompts={"query": "ask: "}), threads=1)


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    return intattn.load_encoder(write_encoder(tmp_path_factory.mktemp("ranks"), ranks=True), threads=1)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return intattn.load_encoder(write_encoder(tmp_path_factory.mktemp("classifies"), labels="abc"), threads=1)


@pytest.fixture(scope="module")
def served(folder, encoder, ranker, classifier):
    with running(opened(folder), encoder, ranker, classifier, max_queue=3) as server:
        yield server


@pytest.fixture
def held(monkeypatch):
    """Holds the encoders' thread in its first call to `embed`, and gives the first text of each call."""

    @contextmanager
    def held():
        calls, released, embed = [], threading.Event(), intattn.Encoder.embed

        def wait(self, texts, **options):
            calls.append(texts[0])
            released.wait(60)
            return embed(self, texts, **options)

        monkeypatch.setattr(intattn.Encoder, "embed", wait)
        monkeypatch.setattr(embeddings, "TURN_TOKENS", 1)
        try:
            yield calls
        finally:
            released.set()

    return held


def token_count(read):
    return sum(len(tokenized.tokens) for tokenized in read)


@pytest.mark.parametrize("spelling", [{}, {"encoding_format": "float"}])  # the client asks for base64 by itself
def test_vectors_are_those_of_the_api(served, encoder, spelling, monkeypatch):
    monkeypatch.setattr(embeddings, "TURN_TOKENS", 50)
    create = served.client.embeddings.create
    answer = create(model=encoder.name, input=TEXTS, dimensions=encoder.dimensions, **spelling)
    assert np.float32([entry.embedding for entry in answer.data]).tobytes() == encoder.embed(TEXTS).tobytes()
    assert [(entry.index, entry.truncated) for entry in answer.data] == [(n, n == 2) for n in range(len(TEXTS))]
    assert (answer.usage.total_tokens, answer.system_fingerprint) == (
        token_count(encoder.tokenize(TEXTS)),
        encoder.digest,
    )
    for prompt in ({"prompt": "ask: "}, {"prompt_name": "query"}):
        (entry,) = create(model=encoder.digest, input="a", extra_body=prompt, **spelling).data
        assert entry.embedding == encoder.embed(["ask: a"])[0].tolist()


def test_fewer_dimensions_are_those_of_the_api(served, encoder):
    (entry,) = served.client.embeddings.create(model=encoder.name, input="a", dimensions=3).data
    assert entry.embedding == encoder.embed("a", dimensions=3).tolist()


@pytest.mark.parametrize("reading", [{}, {"query": "a cat"}, {"query": ""}, {"prompt": "ask: "}], ids=str)
def test_probabilities_are_those_of_the_api(served, classifier, reading):
    answer, rows = served.ask(CLASSIFY, {"input": TEXTS} | reading)[1], classifier.classify(TEXTS, **reading)
    assert (answer["labels"], answer["system_fingerprint"]) == (["a", "b", "c"], classifier.digest)
    assert answer["data"] == [
        {"index": n, "label": "abc"[row.argmax()], "probs": row.tolist(), "num_classes": 3, "truncated": n == 2}
        for n, row in enumerate(rows)
    ]


def test_documents_come_by_score_and_then_by_index(served, ranker):
    scores = ranker.rank("a cat", TEXTS).tolist()
    order = sorted(range(len(TEXTS)), key=lambda index: -scores[index])
    expected = [{"index": index, "relevance_score": scores[index], "truncated": index == 2} for index in order]
    answer = served.ask(RERANK, {"query": "a cat", "documents": TEXTS})[1]
    assert answer["results"] == expected and scores[0] == scores[3]
    assert answer["usage"]["total_tokens"] == token_count(ranker.tokenize(TEXTS, query="a cat"))
    body = {"query": "a cat", "documents": [{"text": text} for text in TEXTS], "top_n": 2, "return_documents": True}
    best = [result | {"document": {"text": TEXTS[result["index"]]}} for result in expected[:2]]
    assert served.ask(RERANK, body)[1]["results"] == served.ask("/v2/rerank", body)[1]["results"] == best
    assert served.ask(RERANK, body | {"documents": []})[1]["results"] == []


@pytest.mark.parametrize(
    ("path", "change", "status", "named"),
    [
        (EMBED, {"input": [1, 2]}, 400, "must be text: token ids"),
        (EMBED, {"input": [[1, 2]]}, 400, "must be text: token ids"),
        (EMBED, {"input": []}, 400, "at least one"),
        (EMBED, {"input": ["a"] * 99 + ["\ud800"]}, 400, "input[99] is not valid Unicode"),
        (EMBED, {"input": ["a"] * 2049}, 413, "limit of 2048"),
        (EMBED, {"prompt": "a" * 16385}, 413, "prompt has 16385 characters"),
        (EMBED, {"input": ["a", "a" * 262145]}, 413, "input[1] has 262145 characters"),
        (EMBED, {"dimensions": 65}, 400, "at most the model's own, 64"),
        (EMBED, {"encoding_format": "int8"}, 400, "encoding_format"),
        (EMBED, {"prompt_name": "other"}, 400, "other"),
        (EMBED, {"model": "m"}, 400, "is a language model"),
        (EMBED, {"model": "other"}, 404, "not served"),
        (RERANK, {"documents": ["a", {"title": "b"}]}, 400, "documents[1].text"),
        (RERANK, {"documents": ["a"] * 2049}, 413, "limit of 2048"),
        (RERANK, {"query": "a" * 16385}, 413, "query has 16385 characters"),
        (CLASSIFY, {"query": "a" * 16385}, 413, "query has 16385 characters"),
        (CLASSIFY, {"model": "m"}, 400, "is a language model"),
        (RERANK, {"top_n": 0}, 400, "top_n"),
        (RERANK, {"rank_fields": []}, 400, "rank_fields is not supported"),
    ],
)
def test_a_refusal_names_its_cause(served, path, change, status, named):
    found, answer = served.ask(path, BODIES[path] | change)
    assert found == status and named in answer["error"]["message"] and served.queued() == 0


def test_no_odd_value_gets_a_500(served):
    odd = [None, True, -1, 10**400, float("nan"), "", "\ud800", [[]], [None], [{"text": 1}], {"a": {}}]
    kinds = embeddings.EmbeddingsBody, embeddings.RerankBody, embeddings.ClassifyBody
    for path, fields in zip(BODIES, kinds, strict=True):
        statuses = {served.ask(path, BODIES[path] | {name: value})[0] for name in fields.model_fields for value in odd}
        assert statuses == {200, 400, 404}


def test_every_model_is_listed(served, encoder, ranker, classifier):
    listed = {model.id: model for model in served.client.models.list()}
    tasks = {served.model.name: "generate", "m": "generate", encoder.name: "embed", ranker.name: "rerank"}
    assert {name: model.task for name, model in listed.items()} == tasks | {classifier.name: "classify"}
    assert listed[classifier.name].labels == classifier.labels
    assert listed[encoder.name].dimensions == encoder.dimensions
    assert "is a cross-encoder" in served.ask(COMPLETIONS, REPLY | {"model": ranker.name})[1]["error"]["message"]
    with pytest.raises(ValueError, match="two different models"):
        Catalog([encoder, ranker], [ranker.name])


def test_an_encoder_alone_behind_the_guards(encoder, monkeypatch):
    keyed = JSON | {"Authorization": "Bearer key"}
    with running(encoder, api_keys=("key",)) as server:
        assert server.client.embeddings.create(model="m", input="a" * 99_999).model == encoder.name
        for path, flag in ((RERANK, "--encoder"), (COMPLETIONS, "--model"), ("/v1/verify", "--model")):
            status, answer = server.ask(path, {}, keyed)
            assert status == 404 and flag in answer["error"]["message"]
        monkeypatch.setattr(bodies, "MAX_BODY_BYTES", 9)
        for path, body in BODIES.items():
            headers = JSON, keyed | {"Host": "other.example"}, keyed | {"Content-Type": "text/plain"}, keyed
            assert [server.ask(path, body, given)[0] for given in headers] == [401, 400, 415, 413]


def test_a_large_request_holds_up_no_other(served, held):
    with held() as calls:
        large = served.send(EMBED, {"input": ["a", "b", "c"]})
        until(lambda: calls)
        assert served.ask(COMPLETIONS, REPLY)[0] == 200
        small = served.send(EMBED, {"input": "small"})
        until(lambda: served.queued() == 2)
        third = served.send(RERANK, BODIES[RERANK])
        until(lambda: served.queued() == 3)
        assert [served.ask(path, body)[0] for path, body in BODIES.items()] == [429] * 3
    for connection in (large, small, third):
        with closing(connection):
            assert connection.getresponse().status == 200
    assert calls == ["a", "small", "b", "c"]


def test_the_work_ends_when_its_client_leaves(served, held):
    with held() as calls, closing(served.send(EMBED, {"input": ["a"] * 2000})) as connection:
        until(lambda: calls)
        connection.close()
        served.queued()  # a round trip, in which the server sees that
    until(lambda: served.queued() == 0)
    assert len(calls) < 2000


def test_a_fault_of_our_own_is_a_500(served, monkeypatch):
    monkeypatch.setattr(intattn.Encoder, "embed", lambda *_, **__: 1 / 0)
    assert (served.ask(EMBED, BODIES[EMBED])[0], served.ask(RERANK, BODIES[RERANK])[0]) == (500, 200)


def test_a_fast_model_is_listed_as_fast_and_verifies_only_fast_receipts(folder, encoder):
    model = opened(folder, precision="fast")
    with running(model, encoder) as server:
        assert [entry["precision"] for entry in server.ask("/v1/models")[1]["data"]] == ["fast", "fast", "int8"]
        answer = server.ask(COMPLETIONS, REPLY | {"receipt": True})[1]
        assert answer["system_fingerprint"] == model.digest
        assert server.ask("/v1/verify", answer)[1].items() >= {"verdict": "valid", "precision": "fast"}.items()
        verdict = server.ask("/v1/verify", opened(folder).generate("a", max_tokens=2).receipt)[1]
        assert verdict["verdict"] == "invalid" and "names the precision int8" in verdict["error"]


def test_the_command_loads_what_it_is_told(folder, encoder, ranker, monkeypatch, capfd):
    def started(*flags):
        status = cli.main(["serve", "--port", "0", "--json", "--threads", "1", "--model", *map(str, flags)])
        out, err = capfd.readouterr()
        return err if status else json.loads(out)

    monkeypatch.setattr(uvicorn.Server, "run", lambda *_: None)
    monkeypatch.setattr(process, "as_the_process", nullcontext)
    facts = started(folder, "--encoder", encoder.name, "--encoder", ranker.name)
    assert [other["digest"] for other in facts["encoders"]] == [encoder.digest, ranker.digest]
    assert started(encoder.name)["digest"] == encoder.digest
    facts = started(folder, "--encoder", ranker.name, "--precision", "fast")
    assert facts["digest"] == opened(folder, precision="fast").digest
    assert facts["encoders"][0]["digest"] == intattn.load_encoder(ranker.name, precision="fast").digest
    assert "--memory is for a language model" in started(encoder.name, "--memory", "1M")
