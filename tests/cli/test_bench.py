import json

import pytest

from intattn.bench import costs, model_peers, ordinary
from intattn.cli import main
from tests.bench.fakes import needs_library

pytestmark = needs_library
QUICK = ["--seconds", "0", "--lengths", "8", "--depths", "8", "--threads", "1", "--peers"]
TABLES = {
    "model": ["accuracy", "formats", "model", "stages", "limits", "generate", "comparisons"],
    "attention": ["attention", "comparisons", "ordinary", "row_cost", "empty_call"],
    "sites": ["sites", "totals"],
}


@pytest.fixture(autouse=True)
def _small_calls(monkeypatch):
    monkeypatch.setattr(ordinary, "CALLS", [ordinary.Call("encoder", 1, 1, 64, 128, 32)])
    monkeypatch.setattr(costs, "KEY_COUNTS", (4, 8))
    monkeypatch.setattr(costs, "TOKENS", 8)


@pytest.mark.parametrize("benchmark", TABLES)
def test_json_goes_to_stdout_and_progress_to_stderr(benchmark, tiny, capsys):
    shapes = [] if benchmark == "model" else ["--shapes", "qwen2.5-0.5b"]
    assert main(["bench", benchmark, "--json", "--model", str(tiny), *shapes, *QUICK]) == 0
    out, err = capsys.readouterr()
    report = json.loads(out)
    assert (report["benchmark"], report["machine"]["threads"]) == (benchmark, 1)
    assert [name for name, rows in report["tables"].items() if rows] == TABLES[benchmark]
    assert " s] " in err
    if benchmark == "attention":
        assert {row["shape"] for row in report["tables"]["attention"]} == {"qwen2.5-0.5b", "captured"}


def test_our_kl_is_the_one_that_eval_gives(tiny, tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text("the quick brown fox " * 9)
    flags = ["--json", "--model", str(tiny), "--window", "40", "--windows", "2"]
    assert main(["eval", str(text), *flags]) == 0
    expected = json.loads(capsys.readouterr().out)
    assert main(["bench", "--text", str(text), "--parts", "accuracy", "--weights", *flags, *QUICK]) == 0
    (row,) = json.loads(capsys.readouterr().out)["tables"]["accuracy"]
    assert (row["tokens"], row["kl"]) == (80, pytest.approx(expected["kl"], rel=1e-3))


def test_full_names_every_peer(tiny, monkeypatch, capsys):
    monkeypatch.setattr(model_peers, "find_spec", lambda module: None)
    assert main(["bench", "--full", "--json", "--model", str(tiny), "--parts", "speed", "--weights", *QUICK[:-1]]) == 0
    assert json.loads(capsys.readouterr().out)["skipped"].keys() == model_peers.KINDS.keys()


def test_tables_name_what_was_skipped_and_the_plot_is_written(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    plot, parts = tmp_path / "ratios.png", ["--parts", "random", "captured"]
    assert main(["bench", "attention", "--model", str(tmp_path), "--plot", str(plot), *parts, *QUICK]) == 0
    out = capsys.readouterr().out
    assert all(text in out for text in ("qwen3-0.6b", "ratio", "skipped captured tensors"))
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--peers torch", "--peers has 'torch'"),
        ("sites --parts speed", "--parts has 'speed'"),
        ("sites --full", "--full applies"),
        ("--lengths 0", "--lengths must be between"),
        ("--windows 0", "--windows must be between"),
        ("--window 1", "--window must be between"),
        ("--text missing.txt", "cannot read missing.txt"),
        ("--parts speed --windows 2", "--windows applies only"),
        ("attention --text a.txt", "--text applies only"),
        ("attention --one-setting", "--one-setting applies"),
        ("attention --weights fit4", "--weights applies"),
        ("--parts speed --draft x", "--draft applies only"),
        ("--reply 1", "--reply must be between"),
        ("--temperature -1", "--temperature must be between"),
        ("attention --depths 0", "--depths must be between"),
        ("--lengths 8 --depths 600", "the model has 512"),
        ("--seconds nan", "--seconds must be between"),
        ("--threads 0", "threads must be between"),
        ("--tier numba", "numba tier is the specification"),
        ("--plot ratios.txt", "--plot must end in"),
        ("--plot ratios.png --parts threads", "nothing to draw"),
        ("--plot missing/ratios.png", "cannot write"),
    ],
)
def test_bad_options_are_refused_and_leave_no_file(arguments, message, tiny, tmp_path, monkeypatch, capsys):
    if "missing/" in arguments:
        pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    assert main(["bench", *arguments.split(), "--model", str(tiny)]) == 1
    out, err = capsys.readouterr()
    assert message in err.splitlines()[-1]
    assert not out and not list(tmp_path.iterdir())
