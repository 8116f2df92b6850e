"""Races `intattn-generate` against Python's `generate`, from a reply's first text to its end."""

import argparse
import subprocess
import time
from functools import partial
from pathlib import Path

from builds import GCC, MINGW, WASM, Build
from whole_models import cases

import intattn
from intattn.bench.harness.timing import Contestant, race

TOKENS, SEED = 128, 3
PROMPT = "Once upon a time, in a village by the sea, there lived"


def _c_seconds(build: Build, path: Path, prompt: list[int], temperature: float, digest: str) -> float:
    arguments = map(str, (path, TOKENS, temperature, SEED, *prompt))
    command = *build.launcher(), build.executable("intattn-generate"), *arguments
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as program:
        assert program.stdout is not None
        printed, start = program.stdout.read(1), time.perf_counter()
        while not printed.endswith(f"{digest}\n".encode()):
            if not (more := program.stdout.read(1 << 16)):
                raise SystemExit(f"{build.name} does not give Python's digest")
            printed += more
        return time.perf_counter() - start


def _python_seconds(model: intattn.Model, prompt: list[int], temperature: float) -> float:
    stream = model.generate(prompt, stream=True, max_tokens=TOKENS, temperature=temperature, seed=SEED)
    next(iter(stream))
    start = time.perf_counter()
    stream.wait()
    return time.perf_counter() - start


def main() -> None:
    builds = {build.name: build for build in (GCC, MINGW, WASM)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--builds", nargs="+", choices=builds, default=[GCC.name])
    parser.add_argument("--seconds", type=float, default=30, help="for each case")
    args = parser.parse_args()
    for name in args.builds:
        builds[name].make()
    for path in (case.path for case in cases(real=True)):
        model = intattn.load(path)
        prompt = model.encode(PROMPT)
        for temperature in (0.0, 0.8):
            out = model.generate(prompt, max_tokens=TOKENS, temperature=temperature, seed=SEED)
            runs = {"Python": partial(_python_seconds, model, prompt, temperature)}
            runs |= {n: partial(_c_seconds, builds[n], path, prompt, temperature, out.digest) for n in args.builds}
            work = len(out.tokens) - 1
            timings = race([Contestant(n, run, work=work, times_itself=True) for n, run in runs.items()], args.seconds)
            python = timings["Python"].seconds
            speeds = (f"{name} {1 / t.seconds:.0f} ({python / t.seconds:.2f}x)" for name, t in timings.items())
            print(f"{path.stem} at {temperature}, tokens a second: {', '.join(speeds)}", flush=True)


if __name__ == "__main__":
    main()
