import json
import os
import subprocess
import sys

import numpy as np
import pytest

from intattn import ARITHMETIC_VERSION, available_tiers, golden, rows, tiers
from intattn.backend import SITES
from intattn.cli import main
from intattn.golden import digest, lanes
from intattn.golden.conversions import spoilt_models
from intattn.golden.formula import Formula
from intattn.golden.models import FormulaWeights
from intattn.golden.regenerate import real_model_sections
from intattn.runtime.architectures.families import FAMILIES
from tests.runtime.converted import converted, tensors_of

SIMD_TIERS = [name for name in available_tiers() if tiers.TIERS[name].fast_paths]
QUICK = ("rows.requant", "rows.softmax")
ADDED_PINS = {"model.long_pass": golden.read_pins("digest-added")["sections"]["model.long_pass"]}


@pytest.fixture
def pins(tmp_path, monkeypatch):
    """Cuts the digest to three sections, and gives the first two's pins to edit and a function that writes them."""
    values = golden.read_pins("digest")
    values["sections"] = {name: values["sections"][name] for name in QUICK}
    (tmp_path / "digest-added.json").write_text(json.dumps(values | {"sections": ADDED_PINS}))
    kept = {"global": QUICK, "added": ADDED_PINS}
    groups = {group: {name: digest.GROUPS[group][name] for name in names} for group, names in kept.items()}
    monkeypatch.setattr(digest, "GROUPS", groups)
    monkeypatch.setattr(digest, "PINS", tmp_path)

    def write():
        (tmp_path / "digest.json").write_text(json.dumps(values))

    write()
    return values, write


def counted(section, tier):
    """{site: [taken, skipped]} over one section."""
    before = tiers.backend(tier).counters()
    digest.sha256(digest.GROUPS["global"][section](tier, 1))
    return dict(zip(SITES, (tiers.backend(tier).counters() - before).tolist(), strict=True))


@pytest.mark.parametrize("tier", available_tiers())
def test_every_tier_gives_the_pins(tier):
    summary = golden.check(tier=tier, threads=3).summary()
    assert summary["differing"] == []
    for group in digest.GROUPS:
        assert summary[group] == golden.read_pins(digest.pins_name(group))[group]


def test_numpy_s_own_simd_changes_nothing():
    found = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])
    environment = os.environ | {"NPY_DISABLE_CPU_FEATURES": " ".join(found)}
    done = subprocess.run([sys.executable, "-m", "intattn", "digest"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert golden.read_pins("digest")["global"] in done.stdout


@pytest.mark.hub
def test_the_real_model_gives_its_pins(smol):
    pinned = golden.read_pins("real-model")
    assert real_model_sections(smol) == pinned["sections"], f"pinned at {pinned['revision']}, run at {smol.revision}"


@pytest.mark.parametrize("tier", SIMD_TIERS)
@pytest.mark.parametrize(
    ("section", "site"),
    [(f"rows.{site}", site) for site in SITES]
    + [("attention.int8", "softmax"), ("attention.wide", "score"), ("attention.ratios", "score")],
)
def test_inputs_lie_on_both_sides_of_the_guard(section, site, tier):
    assert min(counted(section, tier)[site]) > 0


@pytest.mark.parametrize("tier", SIMD_TIERS)
@pytest.mark.parametrize("cases", [lanes.biases, lanes.softcaps])
def test_each_bias_and_softcap_lies_on_the_side_that_it_names(cases, tier):
    sides = {}
    for case in cases():
        before = tiers.backend(tier).counters()
        case.run(tier, 1)
        taken, skipped = (tiers.backend(tier).counters() - before)[SITES.index("softmax")]
        sides[case.name] = taken > 0, skipped > 0
    assert sides == {case.name: (case.in_lanes, not case.in_lanes) for case in cases()}


@pytest.mark.parametrize("tier", SIMD_TIERS)
def test_the_qk_norm_model_scores_on_the_fast_path(tier):
    assert "layers.0.ratios" in tensors_of(FormulaWeights("qwen3"), tier)
    taken, skipped = counted("model.qwen3", tier)["score"]
    assert taken > 0 == skipped


def test_every_family_is_pinned_and_qwen2_has_both_precisions():
    assert {f"model.{family}" for family in FAMILIES} <= set().union(*digest.GROUPS.values())
    assert tensors_of(FormulaWeights("qwen2"), None)["wide_layers"].tolist() == [1, 0]


def test_the_formula_keeps_to_its_range_and_reaches_both_ends():
    assert set(Formula("a").integers(200, -2, 3).tolist()) == {-2, -1, 0, 1, 2, 3}


def test_a_hash_tells_types_and_shapes_apart():
    zeros = [np.zeros(4, np.int32), np.zeros(4, np.float32), np.zeros((2, 2), np.int32), bytes(16)]
    assert len({digest.sha256([result]) for result in zeros}) == len(zeros)


def test_the_command_prints_each_section_and_each_tier(pins, capsys):
    assert main(["digest", "--all-tiers"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[:2] == [[name, pins[0]["sections"][name], "ok"] for name in QUICK]
    assert lines.pop(3) == ["model.long_pass", ADDED_PINS["model.long_pass"], "ok"]
    totals = {"GLOBAL": digest.total_digest(pins[0]["sections"]), "ADDED": digest.total_digest(ADDED_PINS)}
    assert lines[2:] == [[label, tier, total, "ok"] for tier in available_tiers() for label, total in totals.items()]


def test_one_wrong_bit_from_a_kernel_names_its_section(pins, monkeypatch, capsys):
    def wrong(*arguments, **options):
        weights, total = right(*arguments, **options)
        weights[-1] ^= len(weights) == 33
        return weights, total

    right = rows.softmax_row
    monkeypatch.setattr(rows, "softmax_row", wrong)
    assert main(["digest"]) == 1
    out, err = capsys.readouterr()
    assert [line.split()[0] for line in out.splitlines() if line.endswith("DIFFERS")] == ["rows.softmax", "GLOBAL"]
    assert err.endswith("differ from their pins: rows.softmax\n")


@pytest.mark.parametrize("section", ["rows.requant", "a.section.that.never.ran"])
def test_json_names_a_section_that_differs_from_its_pin(pins, section, capsys):
    values, write = pins
    values["sections"][section] = "0" * 64
    write()
    assert main(["digest", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], report["tiers"][0]["differing"]) == (False, [section])


@pytest.mark.parametrize(
    ("change", "arguments", "cause"),
    [
        ({"arithmetic_version": ARITHMETIC_VERSION + 1}, [], "pins arithmetic version"),
        ({"sections": None}, [], "not a file of pinned digests"),
        ({}, ["--tier", "scalar", "--all-tiers"], "cannot be given together"),
        ({}, ["--tier", "mmx"], "'mmx' is unknown"),
    ],
)
def test_refusals_take_one_line(pins, change, arguments, cause, capsys):
    values, write = pins
    values |= change
    write()
    assert main(["digest", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_the_spoilt_models_reach_each_of_the_trials_findings():
    found = (converted(source, "even8")[0] for source in spoilt_models())
    needs = [(config.layer_needs, config.fine_embedding) for config in found]
    assert needs == [((7, 7), True), ((0, 7), False), ((0, 2), False), ((0, 2), False)]
