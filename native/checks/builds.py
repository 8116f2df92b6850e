"""The builds of the plain library that the legs run."""

import atexit
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from functools import cache
from pathlib import Path

NATIVE = Path(__file__).resolve().parents[1]
WORK = NATIVE.parent / "build" / "legs"
HOST = platform.machine()
EMULATED_TIERS = ("avx512vnni", "avxvnni", "avx512")
_EVERY_WIDTH = ("amx", "avx2", "sse2", "scalar") if HOST == "x86_64" else ("neon", "scalar")
WARNINGS = ("-Wall", "-Wextra", "-Werror")
_TOOLCHAINS = {"Windows": "mingw.cmake", "WASI": "wasi.cmake"}
_TARGETS = {"Windows": "x86_64-w64-mingw32", "WASI": "wasm32-wasi"}
_WINE_IDLE_SECONDS = 900
_ONE_AT_A_TIME = threading.RLock()


class CheckFailed(Exception):
    pass


class Skipped(Exception):
    """The CPU lacks something."""


class ToolMissing(Skipped):
    pass


def run(*command: str | Path, stdin: str = "", seconds: int | None = 600) -> str:
    """The command's output. One that fails, or hangs, fails the check."""
    with tempfile.TemporaryFile("w+", errors="replace") as errors:  # wine's services would hold a pipe open
        try:
            done = subprocess.run(
                command, input=stdin.encode(), stdout=subprocess.PIPE, stderr=errors, timeout=seconds, check=False
            )
        except subprocess.TimeoutExpired as error:
            raise CheckFailed(str(error)) from None
        output = done.stdout.decode(errors="replace")
        if done.returncode:
            errors.seek(0)
            raise CheckFailed(f"{' '.join(map(str, command))} exited with {done.returncode}\n{output}{errors.read()}")
    return output


def can_run(*command: str | Path, stdin: str = "") -> bool:
    try:
        run(*command, stdin=stdin)
    except (CheckFailed, OSError):
        return False
    return True


@dataclass(frozen=True)
class Build:
    name: str
    compiler: str
    arch: str = HOST
    flags: tuple[str, ...] = ()
    tiers: tuple[str, ...] = ()  # all, if empty
    emulate: bool = False
    sanitized: bool = False
    system: str = "Linux"  # as CMake names it

    @property
    def folder(self) -> Path:
        return WORK / self.name

    @property
    def static_library(self) -> Path:
        return self.folder / "libintattn.a"

    @property
    def library(self) -> Path:
        """The shared one, where the system has such."""
        suffix = {"Windows": ".dll", "WASI": ".a", "Darwin": ".dylib"}.get(self.system, ".so")
        return self.static_library.with_suffix(suffix)

    @property
    def is_for_fuzzing(self) -> bool:
        return any("fuzzer" in flag for flag in self.flags)

    @property
    def cc(self) -> tuple[str, ...]:
        if self.compiler == "zig":
            return sys.executable, "-m", "ziglang", "cc", "-target", f"{self.arch}-macos"
        if self.compiler == "clang" and self.system in _TARGETS:
            return "clang", f"--target={_TARGETS[self.system]}"
        return (self.compiler,)

    def executable(self, name: str) -> Path:
        return self.folder / (name + {"Windows": ".exe", "WASI": ".wasm"}.get(self.system, ""))

    def tool(self, name: str) -> str:
        if self.system == "Linux":
            return name if self.arch == HOST else f"{self.arch}-linux-gnu-{name}"
        return f"{_TARGETS['Windows']}-{name}" if self.system == "Windows" else f"llvm-{name}"

    def missing(self) -> str | None:
        """What this machine lacks to make the build."""
        if self.compiler == "zig" and not importlib.util.find_spec("ziglang"):
            return "ziglang"
        for program in ("cmake", self.cc[0], self.tool("objdump")):
            if not shutil.which(program):
                return program
        if self.emulate and not can_run(*self.cc, "-M", "-xc", "-", stdin="#include <simde/simde-common.h>"):
            return "SIMDe"
        if self.system == "WASI" and not can_run(*self.cc, "-xc", "-", "-o", "-", stdin="int main(void) {}"):
            return "lld, wasi-libc or Clang's runtime for wasm32"
        return None

    def make(self) -> None:
        settings: dict[str, object] = {"CMAKE_C_COMPILER": self.compiler, "INTATTN_WERROR": "ON"}
        settings |= {"INTATTN_EMULATE": int(self.emulate), "INTATTN_TIERS": ";".join(self.tiers)}
        if self.flags:
            settings["CMAKE_C_FLAGS_RELEASE"] = " ".join(self.flags)
        if self.system in _TOOLCHAINS:
            settings["CMAKE_TOOLCHAIN_FILE"] = NATIVE / "cmake" / _TOOLCHAINS[self.system]
        elif (self.system, self.arch) != ("Linux", HOST):
            settings |= {"CMAKE_SYSTEM_NAME": self.system, "CMAKE_SYSTEM_PROCESSOR": self.arch}
        if linking := " ".join(self.linking()):
            settings |= {f"CMAKE_{kind}_LINKER_FLAGS": linking for kind in ("EXE", "SHARED")}
        if self.compiler == "zig":
            settings |= {"CMAKE_C_COMPILER": ";".join(self.cc), "CMAKE_C_COMPILER_LAUNCHER": ""}
            for name in ("ar", "ranlib", "install-name-tool"):
                settings[f"CMAKE_{name.upper().replace('-', '_')}"] = shutil.which(self.tool(name))
        run("cmake", "-S", NATIVE, "-B", self.folder, *(f"-D{name}={value}" for name, value in settings.items()))
        run("cmake", "--build", self.folder, "--parallel", "2")

    def linking(self) -> list[str]:
        if (self.compiler, self.system) != ("clang", "Windows"):
            return []
        libgcc = run(self.tool("gcc"), "-print-libgcc-file-name")  # Clang does not look where Debian puts it
        return [f"-L{Path(libgcc).parent}"]

    def program(self, source: str, *options: str | Path, name: str = "") -> Path:
        """Compiles one file of native/ against the library, once."""
        with _ONE_AT_A_TIME:
            return self._compiled(source, options, name or Path(source).stem)

    @cache  # noqa: B019 (builds live as long as the process)
    def _compiled(self, source: str, options: tuple[str | Path, ...], name: str) -> Path:
        path, flags = self.executable(name), (*WARNINGS, *self.flags, f"-I{NATIVE / 'include'}")
        linking = {"Linux": [f"-Wl,-rpath,{self.folder}"], "WASI": ["-Wl,-z,stack-size=1048576,--stack-first"]}
        library = self.static_library if self.is_for_fuzzing else self.library
        run(*self.cc, *flags, NATIVE / source, *options, library, *linking.get(self.system, self.linking()), "-o", path)
        return path

    def launcher(self, cpu: str | None = None) -> tuple[str | Path, ...]:
        """What goes before one of its programs. `cpu` is a model of qemu's."""
        if self.system == "Windows":
            with _ONE_AT_A_TIME:
                return _wine()
        if self.system == "WASI":
            return _found("node"), NATIVE / "examples/run-wasi.mjs"
        if cpu:
            libraries = () if self.arch == HOST else ("-L", f"/usr/{self.arch}-linux-gnu")
            return _found(f"qemu-{self.arch}"), "-cpu", cpu, *libraries
        # Older sanitizer runtimes crash at start-up under the address randomisation of newer kernels.
        return ("setarch", "-R") if self.sanitized and can_run("setarch", "-R", "true") else ()


def _found(program: str) -> str:
    if not shutil.which(program):
        raise ToolMissing(f"no {program}")
    return program


@cache
def _wine() -> tuple[str, ...]:
    if HOST != "x86_64":
        raise Skipped("wine needs an x86-64 CPU")
    (prefix := WORK / "wine").mkdir(parents=True, exist_ok=True)
    settings = f"WINEPREFIX={prefix}", "WINEDEBUG=-all", "WINEDLLOVERRIDES=mscoree,mshtml,winemenubuilder.exe="
    wine, server = (("env", "-u", "DISPLAY", *settings, _found(program)) for program in ("wine", "wineserver"))
    # Left alone, the server exits whenever it is idle, and resets the connection of a program that starts just then.
    can_run(*server, "--kill")  # one that a killed run has left
    run(*server, "--wait")
    run("sh", "-c", f'"$@" --persistent={_WINE_IDLE_SECONDS} >{os.devnull}', "sh", *server)
    atexit.register(can_run, *server, "--kill")
    run("sh", "-c", f'"$@" wineboot >{os.devnull}', "sh", *wine)
    return wine


def _gcc_for(arch: str) -> Build:
    return Build("gcc", "gcc") if arch == HOST else Build(f"gcc-{arch}", f"{arch}-linux-gnu-gcc", arch)


def _sanitized(name: str, sanitizers: str, tiers: tuple[str, ...], level: str = "-O0") -> Build:
    flags = (level, "-gline-tables-only", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all")
    return Build(name, "clang", flags=flags, tiers=tiers, emulate="amx" in tiers, sanitized=True)


GCC, X86, ARM = _gcc_for(HOST), _gcc_for("x86_64"), _gcc_for("aarch64")
CLANG = Build("clang", "clang")
EMULATED = Build("simde", "gcc", flags=("-O0",), tiers=EMULATED_TIERS, emulate=True)  # optimising SIMDe takes minutes
ADDRESS = _sanitized("asan+ubsan", "address,undefined", _EVERY_WIDTH)
THREAD = _sanitized("tsan", "thread", _EVERY_WIDTH[-2:-1])  # threads are shared out above the tiers
FUZZ = _sanitized("fuzz", "address,undefined,fuzzer-no-link", ("avx2", "neon"))
MUSL = Build("musl", "musl-gcc", tiers=("avx2", "neon"))
MINGW = Build("mingw", f"{_TARGETS['Windows']}-gcc", "x86_64", system="Windows")
MINGW_CLANG = Build("mingw-clang", "clang", "x86_64", tiers=("avx2",), system="Windows")
WASM = Build("wasm", "clang", "wasm32", system="WASI")
MACOS = Build("macos-arm64", "zig", "aarch64", system="Darwin")
