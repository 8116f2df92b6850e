"""Ways to run a command: in this process, or as a program under a shell."""

import json
import shlex
import subprocess
import sys

import pytest

from intattn import cli
from tests.runtime.generating import opened


def changed(argv, flag, value):
    """The command line with another value for one of its flags, since none may be given twice."""
    place = argv.index(flag) + 1
    return [*argv[:place], value, *argv[place + 1 :]]


@pytest.fixture
def run(capfd):
    """Gives the exit status, standard output and standard error."""

    def run(*argv):
        capfd.readouterr()
        try:
            status = cli.main(list(map(str, argv)))
        except SystemExit as stop:
            status = stop.code
        return status, *capfd.readouterr()

    return run


@pytest.fixture
def result(run):
    def result(*argv):
        status, out, err = run(*argv, "--json")
        assert status == 0, err
        return json.loads(out)

    return result


@pytest.fixture
def refusal(run):
    def refusal(*argv):
        status, out, err = run(*argv)
        assert status != 0 and out == ""
        (line,) = (line for line in err.splitlines() if not line.startswith(("Converting", "Evaluating")))
        assert line.startswith("intattn: ")
        return line

    return refusal


@pytest.fixture
def generate(tiny):
    """The start of a command line. Its model is converted already, so it prints no progress."""
    opened(tiny)
    return ["generate", "--model", str(tiny), "--max-tokens", "4", "--threads", "1"]


@pytest.fixture
def shell(tmp_path):
    if sys.platform == "win32":
        pytest.skip("needs POSIX's shell")

    def shell(argv, redirections):
        line = f"{shlex.join([sys.executable, '-m', 'intattn', *map(str, argv)])} {redirections}"
        done = subprocess.run(
            line, shell=True, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120
        )
        return done.returncode, done.stdout, done.stderr

    return shell
