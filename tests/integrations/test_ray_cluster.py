"""Jobs on a local Ray cluster, which is kept to loopback."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import pytest

import intattn
from tests.encoders import write_encoder
from tests.runtime.generating import SAMPLED, opened

pytest.importorskip("ray")
pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="lists the sockets of Linux")]

SETTINGS = {name: value for name, value in SAMPLED.items() if name != "seed"}
# In blocks of four, so the second is all bad.
TEXTS = ["Roses are", "the end\0", None, " é\n", *[None] * 4, *(f"Tale {n}. " * (1 + n % 5) for n in range(24))]
LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: use loopback, and look for no other address
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_OFFLINE": "1",
    "NO_PROXY": "*",
}


def drive(folder):
    with tempfile.TemporaryDirectory() as home:  # a short path, since Ray's sockets go in it
        # Without this file, Ray asks three clouds' metadata services where it is, even with usage statistics off.
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        environment = inherited | LOCAL | {"HOME": home, "RAY_TMPDIR": home}
        with open(folder / "log.txt", "w") as log:
            command = [sys.executable, Path(__file__).with_name("ray_jobs.py"), folder]
            driver = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            driver.wait(600)  # only so that a hang ends
        finally:
            with suppress(ProcessLookupError):
                os.killpg(driver.pid, signal.SIGKILL)
    assert driver.returncode == 0, (folder / "log.txt").read_text()[-5000:]


def plain(model, encoder, row):
    """What the job must give for a good row."""
    reply = model.generate(row["prompt"], seed=row["id"], **SETTINGS)
    answer = model.chat(row["messages"], seed=7, **SETTINGS)
    expected = {"text": reply.text, "tokens": reply.tokens, "digest": reply.digest, "generate_error": None}
    expected |= {"receipt": json.dumps(reply.receipt), "verdict": "valid", "verify_error": None}
    expected |= {"chat_text": answer.text, "chat_receipt": json.dumps(answer.receipt), "chat_chat_error": None}
    expected |= {"embedding": encoder.embed([row["prompt"]])[0].tolist(), "embed_error": None}
    return expected | {"logprobs": model.score(model.encode(row["prompt"])).tolist(), "score_error": None}


def notes_of(folder):
    return [json.loads(line) for path in folder.glob("*.jsonl") for line in path.read_text().splitlines()]


def test_the_same_bytes_from_any_workers_and_no_other_model(tiny, tmp_path, tmp_path_factory):
    bert = write_encoder(tmp_path_factory.mktemp("bert"))
    model, encoder = opened(tiny), intattn.load_encoder(bert)
    pinned = {"model": str(tiny), "digest": model.digest}
    plan = [
        ("Generate", pinned | SETTINGS | {"seed_column": "id"}),
        ("Verify", pinned),
        ("Chat", pinned | SETTINGS | {"seed": 7, "prefix": "chat_"}),
        ("Score", pinned | {"column": "prompt"}),
        ("Embed", {"model": str(bert), "digest": encoder.digest, "column": "prompt"}),
    ]
    chats = [text and [{"role": "user", "content": text}] for text in TEXTS]
    given = pa.table({"id": range(len(TEXTS)), "prompt": TEXTS, "messages": chats})
    parquet.write_table(given, tmp_path / "in.parquet")
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    drive(tmp_path)

    one, two, killed = (parquet.read_table(tmp_path / name).sort_by("id") for name in ("one", "two", "killed"))
    assert one.equals(two) and one.equals(killed)
    assert one.select(given.column_names).equals(given)
    for row in one.to_pylist():
        if row["prompt"] is None:
            assert all(value for name, value in row.items() if name.endswith("_error")) and row["text"] is None
        else:
            assert row.items() >= plain(model, encoder, row).items()

    shared, interrupted = notes_of(tmp_path / "two-notes"), notes_of(tmp_path / "killed-notes")
    assert len({note["pid"] for note in shared if "ended" in note}) == 2
    for notes, threads in ((shared, 2), (interrupted, 1)):
        assert {note["threads"] for note in notes if "began" in note} == {threads}

    victim = int(os.readlink(tmp_path / "killed-notes" / "killed"))
    _, finished, last = (note for note in interrupted if note["pid"] == victim)
    assert "ended" in finished and "began" in last
    assert any(note.get("ended") == last["began"] for note in interrupted if note["pid"] != victim)

    for note in (note for note in shared + interrupted if "began" in note):
        assert {note["pid"]} < {pid for pid, _ in note["listeners"]}
        assert all(ip_address(address.removeprefix("::ffff:")).is_loopback for _, address in note["listeners"])

    assert f"another model on this worker: its digest is {model.digest}" in (tmp_path / "refusal.txt").read_text()
