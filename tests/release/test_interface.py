"""A program that follows a release's docs keeps working: nothing that they name has gone or changed."""

import json
import re
from pathlib import Path

import pytest

import intattn
from tests.release import interface

SNAPSHOT = Path(__file__).parent / "fixtures" / "second"  # it holds all that the first release offered, too
INCLUDE = Path(__file__).parents[2] / "native" / "include"
RELEASED = json.loads((SNAPSHOT / "interface.json").read_text())
# Defaults that gave wrong results, and what they may be now. CHANGELOG.md has each.
CORRECTED = {("intattn.KVCache", "precision"): "'auto'", ("intattn.PagePool", "precision"): "'auto'"}


def still_accepts(released, current):
    """Whether every call that fitted the released parameters binds to the same ones now."""
    by_position = [parameter for parameter in released if parameter[1].startswith("POSITIONAL")]
    added = [parameter for parameter in current if parameter not in released]
    return (
        current[: len(by_position)] == by_position
        and all(parameter in current for parameter in released)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


def broken_names(released, current):
    def fits(label, old):
        corrected = [[name, kind, CORRECTED.get((label, name), default)] for name, kind, default in old]
        return still_accepts(old, current[label]) or still_accepts(corrected, current[label])

    return [label for label, old in released.items() if label not in current or (old and not fits(label, old))]


def test_the_signature_check_can_fail():
    first, second = ["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "1"]
    assert broken_names({"f": [first]}, {"f": [first, second]}) == []
    for released, current in (
        ([first, second], [first]),
        ([first, second], [first, ["c", "POSITIONAL_OR_KEYWORD", "1"], second]),
        ([first, second], [first, ["b", "POSITIONAL_OR_KEYWORD", "2"]]),
        ([first], [first, ["c", "KEYWORD_ONLY", None]]),
    ):
        assert broken_names({"f": released, "gone": None}, {"f": current}) == ["f", "gone"]


def test_python_names_and_arguments(tiny):
    assert broken_names(RELEASED["python"], interface.python_names(intattn.load(tiny))) == []


@pytest.mark.parametrize(("name", "needs"), interface.INTEGRATIONS.items())
def test_integrations(name, needs):
    pytest.importorskip(needs)
    assert broken_names(RELEASED[name], interface.integration_names(name)) == []


def test_settings_and_their_defaults():
    assert RELEASED["settings"].items() <= interface.setting_defaults().items()


def test_commands_and_flags():
    current = interface.command_flags()
    for command, flags in RELEASED["commands"].items():
        if command == "bench":  # each benchmark has flags of its own; tests/cli/test_bench.py has the released lines
            continue
        for flag, released in flags.items():
            now = current[command][flag]
            assert (now["nargs"], now["default"]) == (released["nargs"], released["default"]), (command, flag)
            assert not now["choices"] or set(released["choices"]) <= set(now["choices"]), (command, flag)


def test_routes(tiny):
    assert set(RELEASED["routes"]) <= set(interface.routes(intattn.load(tiny)))


@pytest.mark.parametrize("header", ["intattn.h", "intattn_model.h"])
def test_c_declarations(header):
    released = interface.c_declarations(SNAPSHOT / f"{header}.txt")
    assert len(released) > 30
    # intattn_settings is passed with its size, so it may grow at its end.
    grown = re.compile(r"(?<=schema , regex , grammar ; ).*(?=\} intattn_settings ;)")
    assert set(released) - {grown.sub("", one) for one in interface.c_declarations(INCLUDE / header)} == set()
