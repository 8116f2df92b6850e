"""What a built library may hold, read from its disassembly and its symbols. Each check returns its findings."""

import re
from pathlib import Path
from typing import NamedTuple

from builds import Build, run

# Compilers move, shuffle and mask integers with these, which round nothing and read no floating-point setting.
_X86_BIT_MOVES = "mov|maskmov|shuf|unpck|blend|insert|extract|broadcast|gather|scatter|expand|compress|and|or|xor|test"
_FLOAT_ARITHMETIC = {
    "x86_64": re.compile(rf"v?f|v?cvt|(?!v?(p|{_X86_BIT_MOVES}))\w+[sp][sdh]$"),
    "aarch64": re.compile(r"f(?!mov)|[su]cvtf|bf(cvt|dot|mlal|mmla)"),
}
_SOFT_FLOAT = re.compile(r"__(float|fix)\w+|__\w+[hsdtx]f[23]")
_X86_PREFIXES = re.compile(r"^((26|2e|36|3e|64|65|66|67|f0|f2|f3) )*(4. )?")

# Beyond its architecture's baseline, an object must hold these extensions and no others.
_EXTENSIONS = {
    "tier_avx2": {"avx2"},
    "tier_avxvnni": {"avx2", "avxvnni"},
    "tier_avx512": {"avx2", "avx512"},
    "tier_avx512vnni": {"avx2", "avx512", "avx512vnni"},
    "tier_amx": {"avx2", "avx512", "avx512vnni", "amx"},
    "tier_neon_dotprod": {"armv8.2"},
}


class Instruction(NamedTuple):
    function: str
    code: str
    mnemonic: str


def _instructions(build: Build, path: Path) -> list[Instruction]:
    found, function = [], ""
    for line in run(build.tool("objdump"), "--disassemble", "--wide", path).splitlines():
        if heading := re.fullmatch(r"\w+ <(.*)>:", line):
            function = heading[1]
        elif parts := re.match(r" *\w+:\t([0-9a-f ]+)\t(?:\{\w+\} )?(\S+)", line):
            found.append(Instruction(function, parts[1], parts[2]))
    return found


def _symbols(build: Build, path: Path | str, *options: str) -> set[str]:
    return {line.split()[-1].partition("@")[0] for line in run(build.tool("nm"), *options, path).splitlines()}


def floating_point(build: Build, path: Path) -> list[str]:
    """Instructions, the compiler's software routines, and calls into libm."""
    instructions = _instructions(build, path)
    found = {f"{i.mnemonic} in {i.function}" for i in instructions if _FLOAT_ARITHMETIC[build.arch].match(i.mnemonic)}
    libm = _symbols(build, run(build.compiler, "-print-file-name=libm.so.6").strip(), "--dynamic", "--defined-only")
    calls = libm & _symbols(build, path, "--undefined-only") | set(filter(_SOFT_FLOAT.fullmatch, _symbols(build, path)))
    return sorted(found) + [f"a call of {name}" for name in sorted(calls)] if instructions else ["no code was read"]


def _extension(arch: str, instruction: Instruction) -> str | None:
    _, code, mnemonic = instruction
    if arch == "aarch64":
        return "armv8.2" if re.match(r"[su]dot|cas|swp|(ld|st)(add|clr|eor|set)|sqrdml", mnemonic) else None
    if re.match(r"tile|tdp|ldtilecfg", mnemonic):
        return "amx"
    opcode, dots = _X86_PREFIXES.sub("", code), mnemonic.startswith("vpdp")
    if opcode.startswith("62") or mnemonic.startswith("k"):
        return "avx512vnni" if dots else "avx512"
    if opcode.startswith(("c4", "c5", "0f 38", "0f 3a")) or mnemonic in ("popcnt", "lzcnt", "lddqu", "movddup"):
        return "avxvnni" if dots else "avx2"  # which stands for everything between SSE2 and itself
    return None


def extensions(build: Build, path: Path) -> set[str]:
    return set(filter(None, (_extension(build.arch, instruction) for instruction in _instructions(build, path))))


def stray_instructions(build: Build) -> list[str]:
    """A tier's object must also offer nothing but its table, or the linker could lend its code to another."""
    targets = build.folder / "CMakeFiles"
    objects = sorted(targets.glob("*.dir/**/*.o"))
    found = [] if objects else ["no objects were found"]
    for path in objects:
        target = path.relative_to(targets).parts[0].removesuffix(".dir")
        held, expected = extensions(build, path), _EXTENSIONS.get(target, set())
        if held != expected:
            found.append(f"{target}/{path.name} holds {sorted(held)}, not {sorted(expected)}")
        if target.startswith("tier_"):
            offered = _symbols(build, path, "--extern-only", "--defined-only")
            found += [f"{target} offers {name}" for name in sorted(offered - {f"intattn__{target}"})]
    return found


def stray_exports(build: Build, path: Path) -> list[str]:
    names = _symbols(build, path, "--dynamic", "--defined-only")
    return sorted(name for name in names if not name.startswith(("intattn_", "PyInit__native")))


def planted_faults_missed(build: Build) -> list[str]:
    """Builds small libraries that break each rule, and names those that the checks above let through."""

    def planted(source: str, *flags: str) -> Path:
        path = build.folder / "planted.so"
        run(build.compiler, "-O3", "-shared", "-fPIC", *flags, "-xc", "-", "-o", path, stdin=source)
        return path

    sources = (
        "float f(float a, float b) { return a * b; }",
        "int f(double a, double b) { return a < b; }",
        "double f(long a) { return a; }",
        "long double f(long double a, long double b) { return a / b; }",
        "void f(float *restrict a, float *b) { for (int i = 0; i < 64; i++) a[i] += b[i]; }",
        "double exp(double); double f(double a) { return exp(a); }",
    )
    missed = [source for source in sources if not floating_point(build, planted(source))]
    dot = "int f(signed char *a) { int s = 0; for (int i = 0; i < 256; i++) s += a[i] * a[i + 256]; return s; }"
    path = planted(dot, "-mavx2" if build.arch == "x86_64" else "-march=armv8.2-a+dotprod")
    missed += [] if extensions(build, path) else ["an instruction past the baseline"]
    return missed + ([] if stray_exports(build, path) == ["f"] else ["an exported symbol"])
