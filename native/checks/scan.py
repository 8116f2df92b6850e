"""What a built library may hold, read from its disassembly and its symbols. Each check returns its findings."""

import re
from pathlib import Path
from typing import NamedTuple

from builds import GCC, Build, run

# Compilers move, shuffle and mask integers with these, which round nothing and read no floating-point setting.
_X86_BIT_MOVES = "mov|maskmov|shuf|unpck|blend|insert|extract|broadcast|gather|scatter|expand|compress|and|or|xor|test"
_AMX_BYTE_PRODUCTS = "tdpb[su][su]d$"
_FLOAT_ARITHMETIC = {
    "x86_64": re.compile(rf"v?f|v?cvt|(?!v?(p|{_X86_BIT_MOVES})|{_AMX_BYTE_PRODUCTS})\w+[sp][sdh]$"),
    "aarch64": re.compile(r"f(?!mov|csel|neg)|[su]cvtf|bf(cvt|dot|mlal|mmla)"),  # Clang makes constants with fneg
    # The disassembler shows every select as f32's.
    "wasm32": re.compile(r"(?!f(32|64)\.(const|load|store|reinterpret|select))\S*f(32|64)"),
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
_HASHING = {"x86_64": {"avx2", "sha"}, "aarch64": {"sha"}}  # what sha256_hardware.c may hold
_LINKERS_NAMES = {"__dso_handle", "_mh_dylib_header", "_init", "_fini"}  # on macOS, and with musl
_OBJECT_FORMAT_NAMES = re.compile(r"\.refptr\.|__emutls_[vt]\.")  # MinGW puts these before a name


class Instruction(NamedTuple):
    function: str
    code: str
    mnemonic: str


def _instructions(build: Build, path: Path) -> list[Instruction]:
    found, function, wide = [], "", () if build.tool("objdump").startswith("llvm") else ("--wide",)
    for line in run(build.tool("objdump"), "--disassemble", *wide, path).splitlines():
        if heading := re.fullmatch(r"\w+ <(.*)>:", line):
            function = heading[1]
        elif parts := re.match(r" *\w+:[\t ]([0-9a-f ]+)\t(?:\{\w+\} )?(\S+)", line):
            found.append(Instruction(function, parts[1], parts[2]))
    return found


def _symbols(build: Build, path: Path | str, *options: str) -> set[str]:
    lines = run(build.tool("nm"), *options, path).splitlines()
    names = {line.split()[-1].partition("@")[0] for line in lines if line and not line.endswith(":")}
    prefix = "_" if build.system == "Darwin" else "__imp_"
    return {_OBJECT_FORMAT_NAMES.sub("", name.removeprefix(prefix)) for name in names}


def own_code(build: Build) -> Path:
    """Only on Linux is the shared library free of the compiler's start-up code."""
    return build.library if build.system == "Linux" else build.static_library


def floating_point(build: Build, path: Path) -> list[str]:
    """Instructions, the compiler's software routines, and calls into libm."""
    instructions = _instructions(build, path)
    found = {f"{i.mnemonic} in {i.function}" for i in instructions if _FLOAT_ARITHMETIC[build.arch].match(i.mnemonic)}
    libm = _symbols(GCC, run("gcc", "-print-file-name=libm.so.6").strip(), "--dynamic", "--defined-only")
    calls = libm & _symbols(build, path, "--undefined-only") | set(filter(_SOFT_FLOAT.fullmatch, _symbols(build, path)))
    return sorted(found) + [f"a call of {name}" for name in sorted(calls)] if instructions else ["no code was read"]


def _extension(arch: str, instruction: Instruction) -> str | None:
    _, code, mnemonic = instruction
    if mnemonic.startswith("sha256"):
        return "sha"
    if arch == "wasm32":  # a module that has SIMD anywhere needs it to load at all
        return None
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
    objects = sorted(path for path in targets.glob("*.dir/src/**/*") if path.suffix in (".o", ".obj"))
    found = [] if objects else ["no objects were found"]
    baseline = {"armv8.2"} if build.system == "Darwin" else set()
    for path in objects:
        target = path.relative_to(targets).parts[0].removesuffix(".dir")
        held, expected = extensions(build, path) - baseline, _EXTENSIONS.get(target, set()) - baseline
        if path.name.startswith("sha256_hardware"):
            held -= _HASHING.get(build.arch, set())
        if held != expected:
            found.append(f"{target}/{path.name} holds {sorted(held)}, not {sorted(expected)}")
        if target.startswith("tier_"):
            offered = _symbols(build, path, "--extern-only", "--defined-only")
            found += [f"{target} offers {name}" for name in sorted(offered - {f"intattn__{target}"})]
    return found


def _exports(build: Build, path: Path) -> set[str]:
    if path.suffix == ".dll":
        table = run(build.tool("objdump"), "--private-headers", path).partition("[Ordinal/Name Pointer] Table")[2]
        return set(re.findall(r"^\t\[ *\d+\].* (\S+)$", table.partition("\n\n")[0], re.MULTILINE))
    return _symbols(build, path, "--dynamic" if path.suffix == ".so" else "--extern-only", "--defined-only")


def stray_exports(build: Build, *paths: Path) -> list[str]:
    """A static library also shows the names that its objects share, which start with `intattn__`."""
    found = []
    for path in paths:
        names = _exports(build, path) - _LINKERS_NAMES
        allowed = re.compile("intattn_" if path.suffix == ".a" else "intattn_(?!_)|PyInit__native")
        found += sorted(name for name in names if not allowed.match(name)) if names else [f"{path.name} offers nothing"]
    return found


def is_not_for_apple_silicon(build: Build) -> list[str]:
    header = run(build.tool("objdump"), "--section-headers", build.executable("intattn-generate"))
    return [] if "mach-o arm64" in header else [header]


def planted_faults_missed(build: Build) -> list[str]:
    """Builds small libraries that break each rule, and names those that the checks above let through."""

    def planted(source: str, *flags: str, linked: bool = build.system == "Linux") -> Path:
        path = build.folder / f"planted{build.library.suffix if linked else '.o'}"
        kind = ("-shared", *build.linking()) if linked else ("-c",)
        run(*build.cc, "-O3", *kind, *position, *flags, "-xc", "-", "-o", path, stdin=source)
        return path

    position = ("-fPIC",) if build.system == "Linux" else ()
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
    if build.system in ("Linux", "Windows"):  # the others' tiers need nothing past their baseline
        path = planted(dot, "-mavx2" if build.arch == "x86_64" else "-march=armv8.2-a+dotprod")
        missed += [] if extensions(build, path) else ["an instruction past the baseline"]
    path = planted(dot, linked=build.system != "WASI")
    return missed + ([] if stray_exports(build, path) == ["f"] else ["an exported symbol"])
