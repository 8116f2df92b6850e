import argparse
import importlib

import pytest

from intattn import cli

VALUES = {"--template-args": "{}", "--logit-bias": "{}", "--digest": "0" * 64}


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_no_flag_lets_its_last_value_win(run, command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"intattn.cli.{cli.COMMANDS[command][0]}").add_arguments(parser)
    for action in parser._actions:
        if action.option_strings and isinstance(action, argparse._StoreAction):
            flag = action.option_strings[0]
            value = next(iter(action.choices or [VALUES.get(flag, "1")]))
            status, out, err = run(command, flag, value, f"{action.option_strings[-1]}={value}")
            assert (status, out) == (2, "") and flag in err and "cannot be given twice" in err


def test_a_repeatable_flag_still_is(generate, result):
    assert result(*generate, "a", "--stop", "x", "--stop", "y")["finish_reason"]
