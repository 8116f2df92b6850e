"""Installs a build, moves it, and uses it from a project that knows nothing of this tree."""

import shlex
import shutil
import tempfile
from pathlib import Path

from builds import NATIVE, Build, CheckFailed, ToolMissing, run

import intattn
from intattn.golden.models import export_small_model


def finds_the_installed_library(build: Build) -> str:
    if missing := [tool for tool in ("pkg-config", "c++") if not shutil.which(tool)]:
        raise ToolMissing(f"no {missing[0]}")
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        run("cmake", "--install", build.folder, "--prefix", work / "first")
        prefix = (work / "first").rename(work / "moved")
        project = shutil.copytree(NATIVE / "examples/outside", work / "project")
        run("cmake", "-S", project, "-B", work, f"-DCMAKE_PREFIX_PATH={prefix}")
        run("cmake", "--build", work)
        (described,) = prefix.rglob("intattn.pc")
        libraries, asking = described.parents[1], ("env", f"PKG_CONFIG_PATH={described.parent}", "pkg-config")
        for program, options in (("by-flags", []), ("by-static-flags", ["--static"])):
            flags = shlex.split(run(*asking, *options, "--cflags", "--libs", "intattn"))
            linking = "-static" if options else f"-Wl,-rpath,{libraries}"
            run("c++", project / "main.cpp", *flags, linking, "-o", work / program)

        model = export_small_model(work / "model.safetensors", "llama")
        printed = {run(work / program, model) for program in ("with-shared", "by-flags")}
        (libraries / build.library.name).unlink()
        printed |= {run(work / program, model) for program in ("with-static", "by-static-flags")}
        if printed != {intattn.load(model).digest + "\n"}:
            raise CheckFailed(f"the programs print {printed}")
    return "ok, by find_package and pkg-config, shared and static"
