"""A copy of the sources as a later release might have them: a setting, a config field and a weight format more."""

import shutil
import subprocess
import sys
from pathlib import Path

import intattn
from intattn.runtime.tables.versions import MODEL_FILE_VERSIONS, RECEIPT_VERSIONS

ROOT = Path(__file__).parents[2]
LATER = max(*MODEL_FILE_VERSIONS, *RECEIPT_VERSIONS) + 1  # the version of both that it brings
# By file: a line that is there, and all that the later release adds after it.
ROWS = {
    "intattn/runtime/tables/setting_table.py": (
        '    grammar: str | None = _row("text", None, since=2)\n',
        f'    novel: int = _row("integer", 0, 0, 9, since={LATER})\n',
    ),
    "intattn/runtime/tables/weight_formats.py": (
        "WEIGHT_FORMATS = {\n",
        f'    "novel8": WeightFormat(8, 8, "rounded", file_version={LATER}, receipt_version={LATER}),\n',
    ),
    "intattn/runtime/tables/versions.py": ("\nCONFIG_FIELDS = {\n", '    "novel": Field("integer", 2, 0),\n'),
    "intattn/runtime/architectures/config.py": ("    stop_tokens: tuple[int, ...] = ()\n", "    novel: int = 0\n"),
    "native/include/intattn_model.h": ("    intattn_text schema, regex, grammar;\n", "    int64_t novel;\n"),
}


def grow(folder):
    for part in intattn.__path__:  # an editable install keeps the C library apart
        shutil.copytree(part, folder / "intattn", ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
    shutil.copytree(ROOT / "native", folder / "native")
    for name, (line, added) in ROWS.items():
        text = (folder / name).read_text("utf-8")
        assert text.count(line) == 1, name
        (folder / name).write_text(text.replace(line, line + added), "utf-8")
    with (folder / "intattn/runtime/tables/versions.py").open("a") as file:
        file.write(f"MODEL_FILE_VERSIONS += ({LATER},)\nRECEIPT_VERSIONS += ({LATER},)\n")
    return folder


def run_in(folder, program, *arguments):
    """What a program prints with that copy of the package, among the fixtures."""
    # Without `site`, no editable install can lead the imports back to the source.
    start = f"import sys; sys.path[:] = {[str(folder), *sys.path]!r}\n"
    command = [sys.executable, "-S", "-c", start + program, *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parent / "fixtures", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
