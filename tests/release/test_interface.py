"""A program written against the release keeps working: nothing that it could name has gone or changed."""

import json
from pathlib import Path

import intattn
from tests.release.interface import c_declarations, command_flags, python_names

RELEASED = json.loads((Path(__file__).parent / "fixtures" / "interface.json").read_text())


def still_accepts(released, current):
    """Whether every call that fitted the released parameters binds to the same ones now."""
    by_position = [parameter for parameter in released if parameter[1].startswith("POSITIONAL")]
    added = [parameter for parameter in current if parameter not in released]
    return (
        current[: len(by_position)] == by_position
        and all(parameter in current for parameter in released)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


def test_the_signature_check_can_fail():
    first, second = ["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "1"]
    assert still_accepts([first], [first, second])
    assert not still_accepts([first, second], [first])
    assert not still_accepts([first, second], [first, ["c", "POSITIONAL_OR_KEYWORD", "1"], second])
    assert not still_accepts([first], [first, ["c", "KEYWORD_ONLY", None]])


def test_python_names_and_arguments(tiny):
    current = python_names(intattn.load(tiny))
    assert RELEASED["python"].keys() - current.keys() == set()
    changed = [name for name, old in RELEASED["python"].items() if old and not still_accepts(old, current[name])]
    assert changed == []


def test_commands_and_flags():
    current = command_flags()
    for command, flags in RELEASED["commands"].items():
        for flag, released in flags.items():
            now = current[command][flag]
            assert (now["nargs"], now["default"]) == (released["nargs"], released["default"]), (command, flag)
            assert not now["choices"] or set(released["choices"]) <= set(now["choices"]), (command, flag)


def test_every_abbreviation_of_a_flag_still_resolves():
    current, lost = command_flags(), []
    for command, flags in RELEASED["commands"].items():
        for short in {flag[:end] for flag in flags for end in range(3, len(flag)) if flag.startswith("--")}:
            then, now = (
                [name for name in (*names, "--help") if name.startswith(short)] for names in (flags, current[command])
            )
            if len(then) == 1 and now != then and short not in now:
                lost.append((command, short))
    assert lost == []


def test_c_declarations():
    assert len(RELEASED["c"]) > 60
    assert set(RELEASED["c"]) - set(c_declarations()) == set()
