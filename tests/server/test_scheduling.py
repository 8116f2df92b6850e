"""Many clients at once, a budget, clients that leave, and the end of the process."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import openai
import pytest

import intattn
from intattn.bench.model import server as bench
from intattn.runtime.decoding.batch import Batch
from intattn.runtime.decoding.job import Job
from intattn.runtime.engine.pages import Pages
from intattn.runtime.engine.past import Page
from intattn.runtime.engine.runner import Runner
from tests.bench.fakes import scripted_report
from tests.checkpoints import save_llama, token_ids
from tests.platforms import needs_posix
from tests.runtime.engine.test_memory import PAGE_BYTES
from tests.runtime.generating import opened
from tests.runtime.text.styles import said
from tests.server.conftest import Running, running, until

PATH, LONG = "/v1/completions", {"prompt": [1], "max_tokens": 400, "stop_tokens": [], "temperature": 6.0}


@contextmanager
def held():
    """No step runs until the block ends."""
    gate, step = threading.Event(), Batch.step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Batch, "step", lambda batch: gate.wait(0.002) and step(batch))
        try:
            yield
        finally:
            gate.set()


def alive(*kinds):
    gc.collect()
    return sum(type(thing) in kinds or Job in type(thing).__mro__ for thing in gc.get_objects())


@pytest.mark.parametrize("pages", [None, 45])
def test_32_clients_get_the_replies_of_the_python_api(folder, pages, monkeypatch):
    hits, waits, recall, shortage = [], [], Pages.recall, Runner._shortage
    monkeypatch.setattr(Pages, "recall", lambda *given: (found := recall(*given), hits.append(found[0].length))[0])
    monkeypatch.setattr(Runner, "_shortage", lambda *given: waits.append(1) or shortage(*given))

    def request(n):
        options = {"seed": n, "temperature": 6.0 * (n % 4 > 0), "max_tokens": (20, 90, 300)[n % 3]}
        return [said("system", "Be brief. " * 8), said("user", str(n))], options

    def ask(n):
        messages, options = request(n)
        answer = server.client.chat.completions.create(model="m", messages=messages, stream=bool(n % 2), **options)
        if n % 2:
            parts = [chunk.choices[0] for chunk in answer]
            return "".join(part.delta.content or "" for part in parts), parts[-1].digest
        return answer.choices[0].message.content, answer.choices[0].digest

    model = intattn.load(folder, memory=pages and pages * PAGE_BYTES, threads=1)
    with running(model) as server, ThreadPoolExecutor(32) as pool:
        with held():
            answers = pool.map(ask, range(32))
            until(lambda: server.queued() == 32)
        answers = list(answers)
    assert max(hits) >= 80 and bool(waits) == bool(pages) and model._engine.groups.full.pages <= (pages or 10**6)
    expected = (opened(folder).chat(messages, **options) for messages, options in map(request, range(32)))
    assert answers == [(out.answer, out.digest) for out in expected]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place_and_touches_no_other(folder, stream):
    with running(intattn.load(folder, threads=1), max_queue=2) as server:
        before = alive()
        with held():
            leaving, staying = server.send(PATH, LONG | {"stream": stream}), server.send(PATH, LONG)
            until(lambda: server.queued() == 2)
            with pytest.raises(openai.RateLimitError, match="queue is full") as full:
                server.client.completions.create(model="m", prompt="a")
            leaving.close()
            until(lambda: server.queued() == 1)
        with closing(staying):
            (choice,) = json.load(staying.getresponse())["choices"]
        assert full.value.response.headers["Retry-After"] == "1"
        assert choice["digest"] == opened(folder).generate(**LONG).digest
        server.ask(PATH, LONG | {"max_tokens": 1})
        until(lambda: alive() <= before + 2)  # the last request's, which locals may still name


def test_a_request_that_fails_does_so_alone(folder):
    model = intattn.load(folder, memory=27 * PAGE_BYTES, threads=1)
    with running(model) as server, closing(server.send(PATH, LONG)) as mate:
        status, answer = server.ask(PATH, {"prompt": token_ids(500)})
        assert (status, answer["error"]["code"]) == (400, "insufficient_memory")
        with pytest.raises(openai.APIError, match="--memory leaves room for 432 tokens"):
            list(server.client.completions.create(model="m", prompt=token_ids(500), stream=True))
        with pytest.raises(openai.APIError, match="--memory leaves room"):
            list(server.client.responses.create(model="m", input="a" * 450, stream=True))
        assert json.load(mate.getresponse())["choices"][0]["digest"] == opened(folder).generate(**LONG).digest


def test_a_fault_of_our_own_leaves_nobody_waiting(served, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Batch, "step", lambda batch: 1 / 0)
        assert served.ask(PATH, LONG)[0] == 500
    assert served.ask(PATH, LONG)[0] == 200


@pytest.mark.slow
def test_nothing_is_kept_of_5000_requests(folder):
    report, model = scripted_report(lambda contestant: 1), intattn.load(folder, memory=64 * PAGE_BYTES, threads=1)
    before = alive(Page)
    with running(model) as server:
        bench.soak(report, bench.Server(server.port, os.getpid()), 5000)
        until(lambda: server.queued() == 0)
        server.ask(PATH, LONG | {"max_tokens": 1})
        assert alive(Page) <= before + 64 + 16
    last = report.tables["soak"].rows[-1]
    assert (last["requests"], last["other_status"]) == (5000, 0) and min(last["left"], last["refused"]) > 900


@needs_posix("SIGTERM")
def test_sigterm_lets_a_running_request_finish(tmp_path):
    folder = save_llama(tmp_path, max_position_embeddings=4096)
    command = [sys.executable, "-m", "intattn", "serve", "--model", folder, "--port", "0", "--json", "--memory", "8M"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            host, port = json.loads(process.stdout.readline())["url"].removesuffix("/v1").rsplit(":", 1)
            body = LONG | {"max_tokens": 3000}
            with closing(Running(None, int(port), None).send(PATH, body | {"stream": True})) as connection:
                response = connection.getresponse()
                process.send_signal(signal.SIGTERM)
                events = response.read().decode().split("\n\n")
            assert process.wait(60) == 0 and "Traceback" not in process.stderr.read()
        finally:
            process.kill()
    assert host == "http://127.0.0.1" and events[-2] == "data: [DONE]"
    assert (
        json.loads(events[-3].removeprefix("data: "))["choices"][0]["digest"] == opened(folder).generate(**body).digest
    )
