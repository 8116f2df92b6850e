"""Servers on loopback, in a thread of this process, so that a test can look inside."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager
from typing import NamedTuple

import openai
import pytest

import intattn
from intattn.server.guards import Policy
from intattn.server.running import create_server, listener
from tests.checkpoints import save_llama
from tests.runtime.text.styles import save_style

JSON = {"Content-Type": "application/json"}


class Running(NamedTuple):
    model: intattn.Model | intattn.Encoder
    port: int
    client: openai.OpenAI

    def send(self, path, body=None, headers=JSON):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = body if isinstance(body, bytes | None) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, path, body=None, headers=JSON):
        with closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            data = response.read()
        return response.status, data if data.startswith((b"data:", b"event:")) else json.loads(data)

    def queued(self):
        return self.ask("/health")[1]["queued"]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@contextmanager
def running(model, *encoders, **policy):
    server = create_server([model, *encoders], Policy(**{"aliases": ("m",)} | policy))
    with listener("127.0.0.1", 0) as listening:
        port, thread = listening.getsockname()[1], threading.Thread(target=server.run, args=([listening],))
        thread.start()
        transport = openai.DefaultHttpxClient(trust_env=False)
        try:
            url = f"http://127.0.0.1:{port}/v1"
            with openai.OpenAI(base_url=url, api_key="key", max_retries=0, http_client=transport) as client:
                yield Running(model, port, client)
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny model whose template takes tools and thinks."""
    return save_llama(save_style(tmp_path_factory.mktemp("served"), "qwen"), tokenizer=False, vocab_size=288)


@pytest.fixture(scope="module")
def served(folder):
    with running(intattn.load(folder, threads=1)) as server:
        yield server
