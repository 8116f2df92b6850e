"""What an operator relies on: keys and their caches, the log, the metrics, CORS, and limits on clients."""

import json
import logging
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, nullcontext

import pytest
from prometheus_client.parser import text_string_to_metric_families

import intattn
from intattn import cli
from intattn.runtime.decoding import guide
from intattn.runtime.decoding.constraint import Constraint
from intattn.server import bodies, process, worker
from intattn.server import running as http
from tests.checkpoints import save_llama, token_ids
from tests.platforms import needs_posix
from tests.runtime.engine.test_memory import PAGE_BYTES
from tests.runtime.generating import opened
from tests.runtime.text.styles import said
from tests.server.conftest import JSON, Running, running, until
from tests.server.test_guards import BODIES, CHAT
from tests.server.test_scheduling import LONG, PATH, held


def keyed(key):
    return JSON | {"Authorization": f"Bearer {key}"}


def test_each_key_has_a_cache_that_no_other_reads_or_empties(folder):
    def cached(key, seed=0):
        body = {"prompt": token_ids(100, seed), "max_tokens": 1}
        return server.ask(PATH, body, keyed(key))[1]["usage"]["prompt_tokens_details"]["cached_tokens"]

    with running(intattn.load(folder, memory=80 * PAGE_BYTES, threads=1), api_keys=("a", "b", "c")) as server:
        assert [cached("a"), cached("a"), cached("b"), cached("b")] == [0, 96, 0, 96]
        assert not any(cached("b", seed) for seed in range(1, 30))
        assert [cached("a"), cached("b")] == [96, 0]


def test_each_request_has_a_line_without_its_text_and_counts_in_the_metrics(folder, caplog):
    caplog.set_level(logging.INFO, "intattn.requests")
    body = {"messages": [said("user", "secret " * 9)], "max_tokens": 3, "stop_tokens": [], "user": "secret"}
    with running(intattn.load(folder, threads=1), api_keys=("other", "secret")) as server:
        usage = server.ask(CHAT, body, keyed("secret"))[1]["usage"]
        server.ask(CHAT, body | {"stream": True}, keyed("secret"))
        statuses = [server.ask(path, None, keyed("secret"))[0] for path in ("/secret", "/v1/models/secret", "/health")]
        assert (statuses, server.ask("/metrics")[0]) == ([404, 404, 200], 401)
        with closing(server.send("/metrics", None, keyed("other"))) as connection:
            text = connection.getresponse().read().decode()
    lines = [dict(field.split("=") for field in record.message.split()) for record in caplog.records]
    assert "secret" not in caplog.text + text
    assert [line["status"] for line in lines] == ["200", "200", "404", "404", "401"]
    assert lines[1].items() >= {"route": CHAT, "key": "2", "cached_tokens": "80", "completion_tokens": "3"}.items()
    samples = {(s.name, *s.labels.values()): s.value for f in text_string_to_metric_families(text) for s in f.samples}
    assert samples["intattn_requests_total", CHAT, "200"] == samples["intattn_first_token_seconds_count",] == 2
    assert samples["intattn_tokens_total", "prompt"] == 2 * usage["prompt_tokens"]


@pytest.mark.parametrize("origins", [(), ("https://a.example",)])
def test_only_the_named_origins_may_ask(folder, origins):
    def allowed(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        with closing(server.send("/health", None, headers)) as connection:
            plain = connection.getresponse()
            plain.read()
            connection.request("OPTIONS", CHAT, None, headers | {"Access-Control-Request-Headers": "authorization"})
            return {answer.getheader("Access-Control-Allow-Origin") for answer in (plain, connection.getresponse())}

    with running(opened(folder), origins=origins, api_keys=("key",)) as server:
        assert (allowed("https://a.example"), allowed("https://b.example")) == (set(origins or [None]), {None})


def test_keys_come_from_the_flags_or_else_the_environment_and_origins_as_browsers_spell_them(folder, monkeypatch):
    def policy(*flags):
        status = cli.main(["serve", "--port=0", "--threads=1", f"--model={folder}", *flags])
        return None if status else policies.pop()

    policies = []
    monkeypatch.setattr(http, "create_app", lambda _, given: policies.append(given))
    monkeypatch.setattr(http.Server, "run", lambda *_: None)
    monkeypatch.setattr(process, "as_the_process", nullcontext)
    monkeypatch.setenv("INTATTN_API_KEY", "one key")
    monkeypatch.setenv("INTATTN_API_KEYS", "two\nthree two")
    assert policy().api_keys == ("one key", "two", "three")
    flagged = policy("--api-key=a", "--api-key=b", "--cors-origin=https://A.example/", "--cors-origin=http://b:3")
    assert (flagged.api_keys, flagged.origins) == (("a", "b"), ("https://a.example", "http://b:3"))
    assert policy("--cors-origin=a.example") is None
    monkeypatch.setenv("INTATTN_API_KEYS", " ")  # which must not open the server to all
    assert policy() is None


def test_a_huge_body_is_refused_at_its_first_fault(served):
    for body, named in (
        ({"messages": [1] * 10**6}, "messages.0 is not valid"),
        (BODIES[CHAT] | dict.fromkeys(map(str, range(10**5)), 1), "0 is not supported"),
        ({"messages": [[]] * 2**20}, "more than the limit"),
        ({"messages": [said("user", "")] * 10**4}, "prompt is too long"),
    ):
        status, answer = served.ask(CHAT, body)
        assert status == 400 and named in answer["error"]["message"]
    assert served.ask(CHAT, BODIES[CHAT] | {"user": '\\",[{' * 2**19})[0] == 200  # text holds no values


def test_large_bodies_share_a_limit_that_small_ones_pass(served, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_BYTES_IN_FLIGHT", 300_000)
    large, uploads, upload = BODIES[CHAT] | {"user": "a" * 200_000}, [], bodies.Upload
    monkeypatch.setattr(bodies, "Upload", lambda flight: uploads.append(upload(flight)) or uploads[-1])
    with closing(served.send(CHAT, b" " * 290_000, JSON | {"Content-Length": "290001"})):
        until(lambda: uploads and uploads[0].size == 290_000)
        assert (served.ask(CHAT, large)[0], served.ask(CHAT, BODIES[CHAT] | {"user": "a" * 20_000})[0]) == (429, 200)
    until(lambda: served.ask(CHAT, large)[0] == 200)


def test_an_answer_has_a_limit_and_so_have_all_in_flight(served, monkeypatch):
    status, answer = served.ask(PATH, {"prompt": token_ids(500), "n": 250, "echo": True, "logprobs": 20})
    assert status == 413 and "entries" in answer["error"]["message"]
    monkeypatch.setattr(worker, "MAX_ENTRIES", 1000)
    assert [served.ask(PATH, LONG | {"logprobs": top})[0] for top in (1, 2)] == [200, 413]
    monkeypatch.setattr(worker, "MAX_ENTRIES_IN_FLIGHT", 1000)
    watched, watch = [], worker.Worker.watch
    monkeypatch.setattr(worker.Worker, "watch", lambda self, order: (watch(self, order), watched.append(order)))
    with held():
        both = [served.send(PATH, LONG | more) for more in ({"logprobs": 1}, {})]
        until(lambda: len(watched) == 2)
    assert [connection.getresponse().status for connection in both] == [429, 200]


def stalled(server, body):
    """A client that sends a request, and reads nothing."""
    client, data = socket.socket(), json.dumps(body).encode()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    client.connect(("127.0.0.1", server.port))
    head = f"POST {PATH} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
    client.sendall(f"{head}\r\n\r\n".encode() + data)
    return client


def test_a_client_that_never_reads_keeps_nobody_out_and_is_dropped(folder, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "intattn.requests")
    monkeypatch.setattr(http, "WRITE_SECONDS", 0.05)
    with running(opened(folder, threads=1)) as server, ExitStack() as stack:
        with held():
            stack.enter_context(stalled(server, LONG | {"n": 256, "stream": True, "logprobs": 20, "max_tokens": 45}))
            until(lambda: server.queued() == 256)
            other = stack.enter_context(closing(server.send(CHAT, BODIES[CHAT])))
            until(lambda: server.queued() == 257)
        assert other.getresponse().status == 200
        until(lambda: "status=499" in caplog.text)


def test_a_mask_that_takes_for_ever_delays_no_other_request_and_changes_no_bit(served, folder, monkeypatch):
    gate, choices, slow = threading.Event(), Constraint.next_choices, LONG | {"regex": "[a-z]{9}", "stop_tokens": None}
    with monkeypatch.context() as patch:
        patch.setattr(Constraint, "next_choices", lambda self: gate.wait() and choices(self))
        with closing(served.send(PATH, slow)) as waiting:
            try:
                until(lambda: served.queued() == 1)
                assert served.ask(PATH, LONG)[0] == 200 and served.queued() == 1
            finally:
                gate.set()
            assert json.load(waiting.getresponse())["choices"][0]["digest"] == opened(folder).generate(**slow).digest


@needs_posix("SIGTERM")
def test_sigterm_ends_it_whatever_clients_do(tmp_path):
    folder = save_llama(tmp_path, max_position_embeddings=1 << 17)
    command = [sys.executable, "-m", "intattn", "serve", "--model", folder, "--port=0", "--json", "--stop-seconds=0"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child,
        ExitStack() as stack,
    ):
        stack.callback(child.kill)
        port = json.loads(child.stdout.readline())["url"].removesuffix("/v1").rsplit(":", 1)[1]
        server, endless = Running(None, int(port), None), LONG | {"max_tokens": 100_000}
        stack.enter_context(stalled(server, endless | {"stream": True}))
        stack.enter_context(closing(server.send(PATH, b"{", JSON | {"Content-Length": "9"})))
        patient = stack.enter_context(closing(server.send(PATH, endless)))
        until(lambda: server.queued() == 2)
        child.send_signal(signal.SIGTERM)
        assert (patient.getresponse().status, child.wait(60)) == (503, 0)
        log = child.stderr.read()
    assert log.count("status=503") == 2 and "status=408" in log and "Traceback" not in log


def test_a_constraint_that_fills_the_memory_ends_its_own_request(served, monkeypatch):
    monkeypatch.setattr(guide, "_SLOW_SECONDS", 0)
    monkeypatch.setattr(guide, "is_nearly_full", lambda: True)
    status, answer = served.ask(PATH, {"prompt": "a", "regex": "a+"})
    assert (status, answer["error"]["code"], served.ask(PATH, LONG)[0]) == (400, "insufficient_memory", 200)
