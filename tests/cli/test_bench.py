import json
import os

import pytest

import intattn
from intattn.bench.attention import costs
from intattn.bench.peers import libraries
from intattn.bench.peers.decoder_kinds import KINDS
from intattn.cli import bench, main
from tests.bench.fakes import needs_library

pytestmark = needs_library
SMALL = ["--seconds", "0", "--lengths", "8", "--depths", "8"]
QUICK = [*SMALL, "--threads", "1", "--peers"]
PARTS = ["--parts", "ordinary", "cache", "captured", "options", "costs"]
RUNS = {
    "model": (QUICK, ["accuracy", "model", "variants", "stages", "limits", "generate", "comparisons"]),
    "attention": (
        [*PARTS, "--cases", "cross", "cache-16-dim64", "captured-*", "--shapes", "qwen2.5-0.5b", *QUICK],
        ["engines", "calls", "cache", "summary", "comparisons", "row_cost", "empty_call"],
    ),
    "sites": (["--shapes", "qwen2.5-0.5b", "--tier", "scalar", *SMALL], ["sites", "totals"]),
}
# What the docs of both releases show, less repeats.
RELEASED_LINES = """
    model --full --seconds 25 --plot a.svg
    model --tier scalar --peers ik_llama.cpp --depths 0 3584 --parts speed --seconds 10
    model --shapes qwen2.5-0.5b qwen3-0.6b
    --model m --one-setting --peers llama.cpp-q4_0 ctranslate2 openvino --parts speed --lengths 256 512
    model --parts speed accuracy --text t --window 8 --windows 1 --peers llama.cpp llama.cpp-q4_k_m openvino-q4_0
    model --depths 3584 --parts speed serving threads --weights fit8 fit6 fit4 --json
    model --parts speculation --reply 128 --temperature 0.7 --model m --revision r --draft d --threads 1
    attention --parts ordinary costs --seconds 10 --plot a.svg
    attention --tier scalar --parts random captured options --seconds 6
    sites --seconds 1
    scaling --seconds 3
    server --parts soak --depths 20000
    embed --model m --parts accuracy
""".strip().splitlines()


@pytest.fixture(autouse=True)
def _small_calls(monkeypatch):
    monkeypatch.setattr(costs, "KEY_COUNTS", (4, 8))
    monkeypatch.setattr(costs, "TOKENS", 8)


@pytest.mark.parametrize("line", ["", *RELEASED_LINES])
def test_a_released_command_line_reaches_its_benchmark(line, monkeypatch):
    words, reached = line.split(), []
    monkeypatch.setattr(bench, "run", lambda args: reached.append(args.benchmark))
    main(["bench", *words])
    assert reached == [words[0] if words and words[0].isalpha() else "model"]


@pytest.mark.parametrize("benchmark", RUNS)
def test_json_goes_to_stdout_and_progress_to_stderr(benchmark, tiny, capsys):
    (flags, tables), model = RUNS[benchmark], [] if benchmark == "sites" else ["--model", str(tiny)]
    assert main(["bench", benchmark, "--json", *model, *flags]) == 0
    out, err = capsys.readouterr()
    report = json.loads(out)
    assert (report["benchmark"], report["machine"]["threads"]) == (benchmark, 1)
    assert [name for name, rows in report["tables"].items() if rows] == tables
    assert " s] " in err
    if benchmark == "attention":
        assert [row["case"] for row in report["tables"]["cache"]] == ["cache-16-dim64", "captured-decode-8"]


@pytest.mark.skipif("avx2" not in intattn.available_tiers(), reason="this CPU has no AVX2")
def test_plain_avx2_skips_the_peers_that_it_cannot_hold(monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    assert (
        main(["bench", "attention", "--plain-avx2", "--json", "--cases", "cache-16-dim64", *QUICK, "onnxruntime"]) == 0
    )
    report = json.loads(capsys.readouterr().out)
    assert (report["machine"]["tier"], report["skipped"]) == ("avx2", {"onnxruntime": "it cannot be held to AVX2"})
    assert [row["setting"] for row in report["tables"]["engines"]] == ["avx2"] * 2


def test_our_kl_is_the_one_that_eval_gives(tiny, tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text("the quick brown fox " * 9)
    flags = ["--json", "--model", str(tiny), "--window", "40", "--windows", "2"]
    assert main(["eval", str(text), *flags]) == 0
    expected = json.loads(capsys.readouterr().out)
    assert main(["bench", "--text", str(text), "--parts", "accuracy", "--no-fast", "--weights", *flags, *QUICK]) == 0
    (row,) = json.loads(capsys.readouterr().out)["tables"]["accuracy"]
    assert (row["tokens"], row["kl"]) == (80, pytest.approx(expected["kl"], rel=1e-3))


def test_full_names_every_peer(tiny, monkeypatch, capsys):
    monkeypatch.setattr(libraries, "find_spec", lambda module: None)
    assert main(["bench", "--full", "--json", "--model", str(tiny), "--parts", "speed", "--weights", *QUICK[:-1]]) == 0
    assert json.loads(capsys.readouterr().out)["skipped"].keys() == KINDS.keys()


def test_tables_name_what_was_skipped(tmp_path, capsys):
    assert main(["bench", "attention", "--model", str(tmp_path), "--parts", "random", "captured", *QUICK]) == 0
    out = capsys.readouterr().out
    assert all(text in out for text in ("qwen3-0.6b-decode-8", "ratio", "skipped captured tensors"))


def test_the_plot_is_written(tiny, tmp_path):
    pytest.importorskip("matplotlib")
    plot = tmp_path / "ratios.png"
    assert main(["bench", "--model", str(tiny), "--plot", str(plot), "--parts", "speed", "--weights", *QUICK]) == 0
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--peers torch", "invalid choice: 'torch'"),
        ("--peers --peers", "cannot be given twice"),
        ("sites --parts speed", "unrecognized arguments: --parts"),
        ("attention --weights fit4", "unrecognized arguments: --weights"),
        ("--lengths 0", "--lengths: must be between 2"),
        ("--windows 0", "--windows: must be between 1"),
        ("attention --depths 0", "--depths: must be between 1"),
        ("--seconds nan", "--seconds: must be between"),
        ("--seconds soon", "--seconds: must be between"),
    ],
)
def test_the_parser_refuses(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments.split()])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--text missing.txt", "cannot read missing.txt"),
        ("--parts speed --windows 2", "--windows applies only"),
        ("--parts speed --draft x", "--draft applies only"),
        ("--temperature -1", "--temperature must be between"),
        ("--lengths 8 --depths 600", "the model has 512"),
        ("attention --cases vison", "--cases has 'vison'; these parts have short-dim32"),
        ("--threads 0", "threads must be between"),
        ("--tier numba", "numba tier is the specification"),
        ("--plain-avx2 --tier scalar", "but --tier is scalar"),
        ("--plot ratios.txt", "--plot must end in"),
        ("--plot ratios.png --parts threads", "nothing to draw"),
        ("--plot missing/ratios.png", "cannot write"),
    ],
)
def test_bad_options_are_refused_and_leave_no_file(arguments, message, tiny, tmp_path, monkeypatch, capsys):
    if ".png" in arguments:
        pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    assert main(["bench", *arguments.split(), "--model", str(tiny)]) == 1
    out, err = capsys.readouterr()
    assert message in err.splitlines()[-1]
    assert not out and not list(tmp_path.iterdir())
