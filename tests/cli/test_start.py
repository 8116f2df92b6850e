import gc
import subprocess
import sys


def test_a_command_leaves_its_caller_s_collector_alone(run):
    before = gc.get_threshold()
    run("--version")
    assert gc.get_threshold() == before


def test_the_program_does_not_search_for_cycles_as_it_exits():
    program = "import atexit, gc, intattn.cli as cli; atexit.register(lambda: print(gc.get_freeze_count())); cli.main()"
    done = subprocess.run([sys.executable, "-c", program, "--version"], capture_output=True, check=True)
    assert int(done.stdout.split()[-1]) > 1000
