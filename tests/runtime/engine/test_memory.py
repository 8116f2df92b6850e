"""A request that needs more memory than there is ends alone."""

import subprocess
import sys

import pytest

import intattn
from intattn.runtime.engine import budget, memory
from intattn.runtime.engine.runner import Pass
from tests.checkpoints import save_llama, token_ids
from tests.runtime.generating import SAMPLED, opened

PAGE_BYTES = 16 * 3 * 2 * (2 * 32 + 8)  # of the tiny model
OPTIONS = SAMPLED | {"prefix_cache": False}


def with_room(folder, page_count, monkeypatch):
    model = intattn.load(folder)
    monkeypatch.setattr(budget, "memory_limit", lambda: model._engine.weight_bytes + page_count * PAGE_BYTES)
    return model


def test_the_others_run_and_the_error_is_kept(tiny, monkeypatch):
    prompts = [token_ids(length) for length in (30, 400, 200, 250, 9)]  # the third and fourth fit only in turn
    expected = opened(tiny).generate_batch(prompts, **OPTIONS)
    model = with_room(tiny, 20, monkeypatch)
    batch = model.batch()
    streams = [batch.add(prompt, **OPTIONS) for prompt in prompts]
    while batch:
        batch.step()
    failed = streams.pop(1)
    assert [stream.wait() for stream in streams] == expected[:1] + expected[2:]
    assert (failed.result.finish_reason, failed.result.tokens, streams[0].error) == ("error", [], None)
    for call in (failed.wait, lambda: list(failed), lambda: model.sequence().feed(prompts[1])):
        with pytest.raises(MemoryError, match="caches of"):
            call()
    assert model._engine.groups.full.pages <= 20


def test_a_reply_that_outgrows_memory_keeps_its_tokens(tiny, monkeypatch):
    settings = OPTIONS | {"max_tokens": 400}
    expected = opened(tiny).generate([1], **settings).tokens
    stream = with_room(tiny, 20, monkeypatch).generate([1], stream=True, **settings)
    with pytest.raises(MemoryError):
        stream.wait()
    assert stream.result.tokens == expected[:320]


def test_a_pass_without_scratch_fails_only_its_deepest_request(tiny, monkeypatch):
    def run_slice(self, count):
        if max(past.length for past in self.pasts) > 100:
            raise MemoryError("scratch")
        real(self, count)

    real, batch = Pass._run_slice, opened(tiny).batch()
    monkeypatch.setattr(Pass, "_run_slice", run_slice)
    short, long = (batch.add(token_ids(length), **OPTIONS) for length in (5, 120))
    assert short.wait() == opened(tiny).generate(token_ids(5), **OPTIONS)
    assert str(long.error) == "scratch"


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
def test_under_a_real_limit_on_address_space(tmp_path):
    folder = save_llama(tmp_path, max_position_embeddings=2**24, head_dim=128)
    program = f"""
import resource, intattn
batch = intattn.load({str(folder)!r}, threads=1).batch()
streams = [batch.add([1] * length, max_tokens=3, stop_tokens=()) for length in (5, 10**6, 500)]
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
while batch:
    batch.step()
print(*(stream.result.finish_reason for stream in streams))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["length", "error", "length"], done.stderr


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/a/b\n", {"a/b/memory.max": "max\n", "a/memory.max": "5000\n", "c/memory.max": "1\n"}),
        ("0::/\n", {"memory.max": "5000\n"}),
        ("5:cpu:/c\n4:memory:/not/mounted\n", {"memory/memory.limit_in_bytes": "5000\n"}),
    ],
)
def test_a_cgroup_or_its_parent_lowers_the_limit(tmp_path, groups, files):
    assert memory.memory_limit(tmp_path) > 5000
    for name, text in (
        {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": groups}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.memory_limit(tmp_path) == 5000
