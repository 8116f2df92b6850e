"""A build's whole-model API against Python: the same replies and digests, and each other's saved states."""

import threading
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from builds import WORK, Build, CheckFailed, ToolMissing, run

import intattn
from intattn.golden.models import export_small_model
from intattn.runtime.loading.files import export_to_file

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text")
_FAST_FAMILIES = ("qwen2", "gemma3_text")  # a wide layer beside a fast one; and gains that C must balance
# Between them, every later kind of layer.
_EVEN_FAMILIES = ("olmo2", "phi3", "gpt2", "granitemoe", "qwen3_moe", "lfm2", "qwen3_5_moe_text", "gemma4_text")
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_REPLY_TOKENS, _SEED = 24, 2**63 + 7
_PYTHONS_TURN = threading.Lock()


class Case(NamedTuple):
    """What Python makes of one exported file."""

    path: Path
    prompt: list[int]
    replies: dict[float, tuple[str, str]]  # the text and the digest, by temperature
    later_state: bytes

    @property
    def state_path(self) -> Path:
        return self.path.with_suffix(".state")


def _case(path: Path, text: str = "") -> Case:
    model = intattn.load(path)
    prompt = model.encode(text) if text else list(range(3, 144, 4))
    results = {t: model.generate(prompt, max_tokens=_REPLY_TOKENS, temperature=t, seed=_SEED) for t in (0.0, 0.9)}
    sequence = model.sequence()
    sequence.feed(prompt)
    path.with_suffix(".state").write_bytes(sequence.save())
    sequence = model.sequence()
    sequence.feed(prompt[:-1] + prompt)
    return Case(path, prompt, {t: (out.text, out.digest) for t, out in results.items()}, sequence.save())


@cache
def cases(real: bool) -> list[Case]:
    (folder := WORK / "models").mkdir(parents=True, exist_ok=True)
    return list(_real_cases(folder) if real else _small_cases(folder))


def _small_cases(folder: Path) -> Iterator[Case]:
    for family, fitted in zip(FAMILIES, ("fit8", "fit6", "fit4") * 2, strict=True):
        for weights in ("int8", fitted):
            path = folder / f"{family} é {weights}.safetensors"
            yield _case(export_small_model(path, family, weights, max_position_embeddings=80))
    for family in _FAST_FAMILIES:
        path = folder / f"{family} fast.safetensors"
        yield _case(export_small_model(path, family, precision="fast", max_position_embeddings=80))
    for family in _EVEN_FAMILIES:
        yield _case(
            export_small_model(folder / f"{family}.safetensors", family, "even8", "fast", max_position_embeddings=80)
        )


def _real_cases(folder: Path) -> Iterator[Case]:
    for weights, precision in (("int8", "int8"), ("fit4", "int8"), ("int8", "fast")):
        path = folder / f"smol-{weights}-{precision}.safetensors"
        try:
            export_to_file(
                REAL_MODEL, path, revision=None, weights=weights, precision=precision, tier=None, threads=None
            )
        except (OSError, ValueError) as error:
            raise ToolMissing(f"no {REAL_MODEL}: {error}") from None
        yield _case(path, "Three words for water, in Greek: ύδωρ,")


def same_as_python(build: Build, real: bool, cpu: str | None = None) -> str:
    launcher, resume = build.launcher(cpu), build.program("checks/resume.c")
    with _PYTHONS_TURN:
        files = cases(real)
    for case in files:
        ids = [str(token) for token in case.prompt]
        for temperature, (text, digest) in case.replies.items():
            settings = map(str, (_REPLY_TOKENS, temperature, _SEED))
            printed = run(*launcher, build.executable("intattn-generate"), case.path, *settings, *ids)
            if printed != f"{text}\n{digest}\n":
                raise CheckFailed(f"{case.path.name} at {temperature}: C prints {printed!r}, not {text!r} and {digest}")
        saved = build.folder / case.state_path.name
        run(*launcher, resume, case.path, case.state_path, saved, *ids)
        if saved.read_bytes() != case.later_state:
            raise CheckFailed(f"{case.path.name}: C saves another state than Python")
    return f"ok, {len(files)} files"
