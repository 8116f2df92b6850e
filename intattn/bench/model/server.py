"""`bench server`: what HTTP adds to a batch, how long a short chat waits, what a constraint costs, and memory."""

import http.client
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import count
from statistics import median_high
from tempfile import TemporaryFile
from typing import NamedTuple
from urllib.parse import urlsplit

from ...runtime.engine.memory import resident_bytes
from ...runtime.model import Model
from ..harness.report import Record, Report
from ..harness.timing import Contestant, wait_until_idle
from .prompts import PROMPTS

CLIENTS = 16
LONG_PROMPT, CHOICES = 8000, 64
_TEMPLATE_TOKENS, _FEWEST_CHATS, _PAUSE_SECONDS = 128, 3, 0.1
_FAIRNESS = "The passes that end, and the time, from sending a short chat to its first token"
_STAGES = 10  # of a soak
_SCHEMA = {
    "type": "object",
    "properties": {
        "title": {"type": "string"},
        "summary": {"type": "string", "minLength": 200},
        "rating": {"type": "integer", "minimum": 1, "maximum": 5},
    },
    "required": ["title", "summary", "rating"],
}
_MALFORMED = (b"", b"{", b"[]", b"\xff\xfe", b'{"messages": 1}', b'{"messages": [{}]}', b'{"audio": {}}', b"[" * 9999)
_SOAK = "The server's resident memory, over requests of which a fifth disconnect and a fifth are malformed"


class Server(NamedTuple):
    port: int
    pid: int

    def post(self, body: Record | bytes, *, hang_up: bool = False) -> tuple[int, bytes]:
        """To the chat route. Hanging up gives the status 0."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            data = body if isinstance(body, bytes) else json.dumps(body)
            connection.request("POST", "/v1/chat/completions", data, {"Content-Type": "application/json"})
            if hang_up:
                if isinstance(body, dict) and body["stream"]:
                    connection.getresponse().readline()
                return 0, b""
            response = connection.getresponse()
            return response.status, response.read()

    def passes(self) -> int:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET", "/metrics")
            lines = connection.getresponse().read().decode().splitlines()
        return next(int(float(line.split()[1])) for line in lines if line.startswith("intattn_passes_total"))

    def resident_mebibytes(self) -> float:
        return resident_bytes(self.pid) / 2**20


@contextmanager
def serving(flags: Sequence[str]) -> Iterator[Server]:
    # Without -P, a clone as the working folder would hide the install, and its C library.
    command = [sys.executable, "-P", "-m", "intattn", "serve", "--port", "0", "--json", *flags]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("INTATTN_API_KEY")}
    with (
        TemporaryFile() as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=environment) as process,
    ):
        try:
            if not (line := process.stdout.readline() if process.stdout else b""):
                log.seek(0)
                raise ValueError(f"the server did not start: {log.read()[-300:].decode(errors='replace').strip()}")
            yield Server(urlsplit(json.loads(line)["url"]).port or 0, process.pid)
        finally:
            process.send_signal(signal.SIGTERM)


def _question(number: int) -> list[Record]:
    """Each differs early, so the prefix cache serves all contestants alike."""
    return [{"role": "user", "content": f"{number}. {PROMPTS['chat']}"}]


def throughput(report: Report, model: Model, server: Server, tokens: int) -> None:
    numbers = count(10**5)
    settings: Record = {"max_tokens": tokens, "temperature": 0.7, "stop_tokens": []}

    def in_a_batch() -> None:
        batch = model.batch(size=CLIENTS)
        for stream in [batch.add_chat(_question(next(numbers)), seed=n, **settings) for n in range(CLIENTS)]:
            stream.wait()

    def over_http(pool: ThreadPoolExecutor, stream: bool) -> None:
        bodies = [
            settings | {"messages": _question(next(numbers)), "seed": n, "stream": stream} for n in range(CLIENTS)
        ]
        for status, answer in pool.map(server.post, bodies):
            if status != 200 or b'"finish_reason": "length"' not in answer:
                raise ValueError(f"the server did not give a reply of {tokens} tokens: {answer[-300:]!r}")

    with ThreadPoolExecutor(CLIENTS) as pool:
        runs: dict[str, Callable[[], None]] = {
            f"Batch of {CLIENTS}": in_a_batch,
            f"{CLIENTS} clients": partial(over_http, pool, False),
            f"{CLIENTS} clients, streamed": partial(over_http, pool, True),
        }
        contestants = [
            Contestant(name, run, work=CLIENTS * tokens, after=wait_until_idle) for name, run in runs.items()
        ]
        report.compare(f"replies of {tokens} tokens", contestants)


def fairness(report: Report, model: Model, server: Server, tokens: int = LONG_PROMPT) -> None:
    """Short chats follow each other for as long as the other request runs, so they meet it at every depth."""
    numbers, rng = count(10**6), random.Random(0)

    def short_chat() -> tuple[int, float]:
        time.sleep(rng.random() * _PAUSE_SECONDS)  # so that it arrives anywhere in a pass
        before, start = server.passes(), time.perf_counter()
        server.post({"messages": [{"role": "user", "content": f"Say {next(numbers)}."}], "max_tokens": 1})
        seconds = time.perf_counter() - start
        return server.passes() - before, seconds

    tokens = min(tokens, model.config.context - _TEMPLATE_TOKENS)
    text = model.decode(model.encode(" ".join(map(str, range(tokens))))[-tokens:])
    others: dict[str, Record] = {
        "nothing": {},
        f"a prompt of {tokens} tokens": {"messages": [{"role": "user", "content": text}], "max_tokens": 1},
        f"{CHOICES} choices": {"messages": _question(0), "n": CHOICES, "max_tokens": 64, "stop_tokens": []},
    }
    for label, body in others.items():
        report.progress(f"A short chat beside {label}")
        with ThreadPoolExecutor(1) as pool:
            other, waits = pool.submit(server.post, body), [short_chat() for _ in range(_FEWEST_CHATS)]
            while not other.done():
                waits.append(short_chat())
        if body and other.result()[0] != 200:
            raise ValueError(f"the server refused {label}: {other.result()[1][-300:]!r}")
        passes, seconds = zip(*waits, strict=True)
        row = {"beside": label, "chats": len(waits), "median_passes": median_high(passes), "most_passes": max(passes)}
        row |= {"median_seconds": median_high(seconds), "most_seconds": max(seconds)}
        report.table("fairness", _FAIRNESS).rows.append(row)


def constraint_cost(report: Report, model: Model, tokens: int) -> None:
    """Without drafts, which would hide the cost. Each reply compiles its schema afresh, and writes its masks."""
    numbers, question = count(), _question(0)
    for label, temperature in (("greedy", 0.0), ("sampled", 0.7)):
        options: Record = {"max_tokens": tokens, "temperature": temperature, "speculate": False}
        length = model.chat(question, schema=_SCHEMA, **options).completion_tokens

        def constrained(options: Record = options) -> None:
            model.chat(question, schema=_SCHEMA | {"title": str(next(numbers))}, **options)

        free = partial(model.chat, question, **options | {"max_tokens": length, "stop_tokens": []})
        contestants = [
            Contestant("free", free, work=length),
            Contestant("under a schema", constrained, work=length),
            Contestant("with its drafts", partial(constrained, options | {"speculate": True}), work=length),
        ]
        report.compare(f"a {label} token", contestants)


def soak(report: Report, server: Server, requests: int) -> None:
    def ask(number: int) -> int:
        rng = random.Random(number)
        kind = rng.choice(("malformed", "disconnect", "plain", "plain", "schema"))
        body: Record = {"messages": [{"role": "user", "content": str(number)}], "stream": rng.random() < 0.5}
        body |= {"max_tokens": 200 if kind == "disconnect" else 2, "seed": number}
        if kind == "schema":
            body["response_format"] = {
                "type": "json_schema",
                "json_schema": {"schema": _SCHEMA | {"title": str(number)}},
            }
        return server.post(rng.choice(_MALFORMED) if kind == "malformed" else body, hang_up=kind == "disconnect")[0]

    statuses: Counter[int] = Counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        for stage in range(_STAGES):
            report.progress(f"Soaking: {statuses.total()} of {requests} requests")
            statuses.update(pool.map(ask, range(statuses.total(), requests * (stage + 1) // _STAGES)))
            row = {
                "requests": statuses.total(),
                "answered": statuses[200],
                "refused": statuses[400],
                "left": statuses[0],
            }
            row["other_status"] = statuses.total() - statuses[200] - statuses[400] - statuses[0]
            report.table("soak", _SOAK).rows.append(row | {"MiB": server.resident_mebibytes()})
