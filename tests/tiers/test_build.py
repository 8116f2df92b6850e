"""What CMake decides for odd tier lists and compilers. .ci/installs takes such decisions through to an install."""

import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

NATIVE = Path(__file__).parents[2] / "native"
CMAKE = shutil.which("cmake", path=Path(sys.executable).parent) or shutil.which("cmake")
INSTALL = "-DSKBUILD=2"  # as pip's build sets it
NO_INT128 = 'set -- -D__int128=missing_type "$@"'

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (CMAKE and shutil.which("cc")), reason="needs CMake and a C compiler"),
]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs the x86 tiers")


def rejects(flag):
    return f'case " $* " in *" {flag} "*) exit 1;; esac'


def cmake(*arguments):
    done = subprocess.run([CMAKE, *arguments], capture_output=True, text=True, check=False)
    return done.returncode == 0, " ".join((done.stdout + done.stderr).split())


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Configures with a compiler that first runs a line of shell. Returns whether that worked, and what it printed."""

    def run(tiers, *options, quirk=""):
        compiler = tmp_path / "quirky-cc"
        compiler.write_text(f'#!/bin/sh\n{quirk}\nexec cc "$@"\n')
        compiler.chmod(0o755)
        monkeypatch.setenv("CC", str(compiler))
        return cmake("-S", NATIVE, "-B", tmp_path / "build", f"-DINTATTN_TIERS={tiers}", *options)

    return run


def configured_tiers(tmp_path):
    return {folder.stem.removeprefix("tier_") for folder in tmp_path.glob("build/CMakeFiles/tier_*.dir")}


@pytest.mark.parametrize("tiers", ["avx2,sse2", "avx2 sse2", "scalar;avx3", "AVX2", "numba", "OFF", ";", "sc.lar"])
@pytest.mark.parametrize("options", [(), (INSTALL,)])
def test_an_unknown_tier_is_an_error_that_lists_the_valid_ones(tiers, options, configure):
    worked, printed = configure(tiers, *options)
    assert not worked and re.search(r'INTATTN_TIERS .* choose from "[\w;]*scalar"', printed)


@pytest.mark.parametrize(
    ("processor", "tiers", "valid"), [("aarch64", "avx2;sse2", "neon"), ("x86_64", "neon", "sse2")]
)
def test_tiers_of_another_architecture_alone_are_an_error(processor, tiers, valid, configure):
    worked, printed = configure(tiers, "-DCMAKE_SYSTEM_NAME=Linux", f"-DCMAKE_SYSTEM_PROCESSOR={processor}")
    assert not worked and "no tier of this architecture" in printed and f"{valid};scalar" in printed


@pytest.mark.parametrize(
    "quirk",
    ["exit 1", rejects("-Wextra"), rejects("-fvisibility=hidden"), NO_INT128, 'set -- -nostdinc "$@"'],
    ids=["always fails", "rejects a warning", "rejects visibility", "no __int128", "no headers"],
)
def test_an_install_goes_on_without_a_library_that_cannot_be_built(quirk, configure, tmp_path):
    worked, printed = configure("scalar", INSTALL, quirk=quirk)
    assert worked and "numba tier" in printed and not configured_tiers(tmp_path)


def test_an_install_names_a_compiler_of_another_family(configure, tmp_path):
    worked, printed = configure("scalar", INSTALL, quirk='set -- -D__TINYC__ "$@"')  # by which CMake tells the family
    assert worked and "neither GCC nor Clang" in printed and "numba tier" in printed and not configured_tiers(tmp_path)


def test_the_plain_library_has_nothing_to_fall_back_on(configure):
    worked, printed = configure("scalar", quirk=NO_INT128)
    assert not worked and "cannot build the C library" in printed


@on_x86
@pytest.mark.parametrize("quirk", [rejects("-mavx2"), 'set -- "$@" -mno-avx2'], ids=["no flag", "no intrinsics"])
def test_a_tier_that_cannot_be_built_is_left_out(quirk, configure, tmp_path):
    worked, printed = configure("avx2;neon;scalar", quirk=quirk)
    assert worked and "cannot build the avx2 tier" in printed and configured_tiers(tmp_path) == {"scalar"}


def test_werror_leaves_nothing_out(configure, tmp_path):
    assert configure("scalar", "-DINTATTN_WERROR=ON", quirk=NO_INT128)[0]
    worked, printed = cmake("--build", tmp_path / "build", "--target", "tier_scalar")
    assert not worked and "missing_type" in printed


def test_werror_does_not_fall_back_on_numba(configure):
    worked, printed = configure("scalar", INSTALL, "-DINTATTN_WERROR=ON", quirk="exit 1")
    assert not worked and "No working C compiler" in printed
