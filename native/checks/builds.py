"""The builds of the plain library that the legs run."""

import platform
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

NATIVE = Path(__file__).resolve().parents[1]
HOST = platform.machine()
EMULATED_TIERS = ("avx512vnni", "avxvnni", "avx512")
_EVERY_WIDTH = ("amx", "avx2", "sse2", "scalar") if HOST == "x86_64" else ("neon", "scalar")
WARNINGS = ("-Wall", "-Wextra", "-Werror")


class CheckFailed(Exception):
    pass


def run(*command: str | Path, stdin: str = "") -> str:
    """The command's output. One that fails, or hangs for ten minutes, fails the check."""
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=600, check=False)
    except subprocess.TimeoutExpired as error:
        raise CheckFailed(str(error)) from None
    if done.returncode:
        raise CheckFailed(f"{' '.join(map(str, command))} exited with {done.returncode}\n{done.stdout}{done.stderr}")
    return done.stdout


@dataclass(frozen=True)
class Build:
    name: str
    compiler: str
    arch: str = HOST
    flags: tuple[str, ...] = ()
    tiers: tuple[str, ...] = ()  # all, if empty
    emulate: bool = False
    sanitized: bool = False

    @property
    def folder(self) -> Path:
        return NATIVE.parent / "build" / "legs" / self.name

    @property
    def library(self) -> Path:
        return self.folder / "libintattn.so"

    def tool(self, name: str) -> str:
        return name if self.arch == HOST else f"{self.arch}-linux-gnu-{name}"

    def missing(self) -> str | None:
        """What this machine lacks to make the build."""
        for program in ("cmake", self.compiler, self.tool("objdump")):
            if not shutil.which(program):
                return program
        try:
            run(self.compiler, "-M", "-xc", "-", stdin="#include <simde/simde-common.h>" * self.emulate)
        except CheckFailed:
            return "SIMDe"
        return None

    def make(self) -> None:
        settings = {"CMAKE_C_COMPILER": self.compiler, "INTATTN_WERROR": "ON", "INTATTN_EMULATE": int(self.emulate)}
        settings["INTATTN_TIERS"] = ";".join(self.tiers)
        if self.flags:
            settings["CMAKE_C_FLAGS_RELEASE"] = " ".join(self.flags)
        if self.arch != HOST:
            settings |= {"CMAKE_SYSTEM_NAME": "Linux", "CMAKE_SYSTEM_PROCESSOR": self.arch}
        run("cmake", "-S", NATIVE, "-B", self.folder, *(f"-D{name}={value}" for name, value in settings.items()))
        run("cmake", "--build", self.folder, "--parallel", "2")
        self.program("checks/serve.c")

    @cache  # noqa: B019 (builds live as long as the process)
    def program(self, source: str, *options: str) -> Path:
        """Compiles one file of native/ against the library."""
        path = self.folder / Path(source).stem
        linking = (*options, f"-L{self.folder}", f"-Wl,-rpath,{self.folder}", "-lintattn", "-ldl")
        run(self.compiler, *WARNINGS, *self.flags, f"-I{NATIVE / 'include'}", NATIVE / source, "-o", path, *linking)
        return path


def _gcc_for(arch: str) -> Build:
    return Build("gcc", "gcc") if arch == HOST else Build(f"gcc-{arch}", f"{arch}-linux-gnu-gcc", arch)


def _sanitized(name: str, sanitizers: str, tiers: tuple[str, ...]) -> Build:
    flags = ("-O0", "-gline-tables-only", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all")
    return Build(name, "clang", flags=flags, tiers=tiers, emulate="amx" in tiers, sanitized=True)


GCC, X86, ARM = _gcc_for(HOST), _gcc_for("x86_64"), _gcc_for("aarch64")
CLANG = Build("clang", "clang")
EMULATED = Build("simde", "gcc", flags=("-O0",), tiers=EMULATED_TIERS, emulate=True)  # optimising SIMDe takes minutes
ADDRESS = _sanitized("asan+ubsan", "address,undefined", _EVERY_WIDTH)
THREAD = _sanitized("tsan", "thread", _EVERY_WIDTH[-2:-1])  # threads are shared out above the tiers
