"""Builds the verifier, as one page that needs no other file: `python build.py PAGE`."""

import base64
import hashlib
import subprocess
import sys
from pathlib import Path
from string import Template

HERE = Path(__file__).resolve().parent
SHARED_SOURCES = ("formats.js", "file_kinds.js")


def compiled_module(folder: Path) -> bytes:
    settings = f"-DCMAKE_TOOLCHAIN_FILE={HERE.parent / 'cmake/wasi.cmake'}", "-DINTATTN_TIERS=wasm"
    for arguments in (
        ("-S", HERE.parent, "-B", folder, *settings, "-DINTATTN_WERROR=ON"),
        ("--build", folder, "--parallel", "2", "--target", "verifier"),
    ):
        if subprocess.run(("cmake", *arguments), stdout=subprocess.DEVNULL, check=False).returncode:
            sys.exit("the verifier needs Clang, lld, wasi-libc and Clang's runtime for wasm32: see docs/verifier.md")
    return (folder / "verifier.wasm").read_bytes()


def page(module: bytes) -> str:
    def source(name: str) -> str:
        return (HERE / name).read_text("utf-8")

    def allowed(text: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

    def program(folder: str) -> str:
        """The folder's own file starts the work, so it comes after all that it uses."""
        start = f"{folder}/{folder}.js"
        parts = sorted({f"{folder}/{path.name}" for path in (HERE / folder).glob("*.js")} - {start})
        return '"use strict";\n' + "".join(map(source, (*SHARED_SOURCES, *parts, start)))

    style, script = source("page/page.css"), program("page")
    worker = f'{program("worker")}const MODULE_IN_BASE64 = "{base64.b64encode(module).decode()}";\n'
    # With this policy the browser itself keeps the page and its worker from fetching or sending anything.
    policy = f"default-src 'none'; script-src {allowed(script)} 'wasm-unsafe-eval'; style-src {allowed(style)}; "
    policy += "worker-src blob:; base-uri 'none'; form-action 'none'"
    return Template(source("page/page.html")).substitute(policy=policy, style=style, script=script, worker=worker)


if __name__ == "__main__":
    output = Path(sys.argv[1]).resolve()
    output.write_text(page(compiled_module(output.with_suffix(".build"))), "utf-8", newline="\n")
    print(f"wrote {output}")
