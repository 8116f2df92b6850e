"""A C library that has gained a setting serves programs of every age. AddressSanitizer watches the struct's end."""

import shutil
import subprocess
from pathlib import Path

import pytest

import intattn
from tests.release.grown import ROOT, grow, run_in

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")]

STORED = Path(__file__).parent / "fixtures/second"
MODEL = STORED / "llama.export"
SANITIZER = "-fsanitize=address"
GENERATOR = "import runpy; runpy.run_path(sys.argv[1], run_name='__main__')"
FIRST_LINK = """
import intattn
print(intattn.load(sys.argv[1]).generate([1, 2], stop_tokens=[], novel=2).receipt["chain"][0])
"""


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    folder = grow(tmp_path_factory.mktemp("grown"))
    run_in(folder, GENERATOR, folder / "native/tools/make_formats.py")
    # Unoptimised, to be quick, and so without GCC's false alarms. WERROR then only spares CMake its trial builds.
    flags = f"-DCMAKE_C_FLAGS=-w {SANITIZER}"
    options = "-DINTATTN_TIERS=scalar", "-DINTATTN_WERROR=ON", "-DCMAKE_BUILD_TYPE=None", flags
    run("cmake", "-S", folder / "native", "-B", folder / "build", *options)
    run("cmake", "--build", folder / "build", "--target", "intattn")
    return folder


def printed(grown, include, *flags):
    source, program, library = Path(__file__).with_name("settings_program.c"), grown / "program", grown / "build"
    linking = f"-L{library}", "-lintattn", f"-Wl,-rpath,{library}"
    run("cc", "-Wall", "-Wextra", "-Werror", SANITIZER, *flags, f"-I{include}", source, "-o", program, *linking)
    return run(program, MODEL).splitlines()


@pytest.mark.parametrize("header", ["released", "current", "grown"])
def test_a_program_that_does_not_know_the_setting_gets_the_same_digest(header, grown, tmp_path):
    for name in ("intattn.h", "intattn_model.h"):
        shutil.copy(STORED / f"{name}.txt", tmp_path / name)
    include = {"released": tmp_path, "current": ROOT / "native/include", "grown": grown / "native/include"}[header]
    assert printed(grown, include) == 3 * [intattn.load(MODEL).generate([1, 2], stop_tokens=[]).receipt["chain"][0]]


def test_one_that_sets_it_gets_pythons_digest_and_limit(grown):
    *without, with_it = printed(grown, grown / "native/include", "-DNOVEL=2")
    assert with_it == run_in(grown, FIRST_LINK, MODEL).strip() != without[0]
    assert "outside its limits" in printed(grown, grown / "native/include", "-DNOVEL=10")[-1]
