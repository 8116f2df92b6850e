"""Fuzzes the C readers of models and of saved states, with libFuzzer under ASan and UBSan."""

import argparse
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from blake3 import blake3
from builds import FUZZ, CheckFailed, run

import intattn
from intattn.golden.models import export_small_model
from intattn.runtime.architectures.config import Weights

READERS = ("model", "state")
SHORT_RUN = ("-seed=1", "-runs=20000")
_TINY = dict(vocab_size=9, hidden_size=8, intermediate_size=8, num_attention_heads=2, num_key_value_heads=1, head_dim=6)
_TINY |= dict(n_inner=8, moe_intermediate_size=8, shared_expert_intermediate_size=8)
_TINY |= dict(linear_num_value_heads=1, linear_value_head_dim=16, global_head_dim=8, vocab_size_per_layer_input=9)
# Between them: biases, a wide layer, ratios, softcaps, windows, two RoPEs, each kind of norm and MLP, each width of
# weight and each precision.
_SEEDS: tuple[tuple[str, Weights, str], ...] = (
    ("llama", "fit6", "int8"), ("qwen2", "int8", "int8"), ("qwen3", "int8", "int8"), ("gemma2", "fit4", "int8"),
    ("gemma3_text", "fit8", "int8"), ("qwen2", "int8", "fast"), ("qwen3", "int8", "fast"), ("gemma2", "fit4", "fast"),
    ("olmo2", "even8", "fast"), ("granitemoe", "even8", "fast"), ("qwen3_moe", "fit4", "int8"),
    ("gpt2", "even8", "fast"), ("lfm2", "even8", "fast"), ("qwen3_5_moe_text", "fit4", "fast"),
    ("gemma4_text", "fit4", "int8"),
)  # fmt: skip
_ZEROS = b"0" * 64  # every SHA-256, inside fuzz.c
_RUNS_A_MODEL = "intattn_sampler_next"


def write_seeds() -> None:
    for reader in READERS:
        for folder in (_seeds(reader), _finds(reader)):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
    for family, weights, precision in _SEEDS:
        name = f"{family}-{precision}"
        settings = _TINY | {"max_position_embeddings": 32}
        if family.startswith("qwen3_5"):  # a quarter of its head turns
            settings["head_dim"] = 8
        path = export_small_model(_seeds("model") / name, family, weights, precision, **settings)
        sequence = intattn.load(path).sequence()
        for tokens in ([1], [2, 3, 4] * 6):
            sequence.feed(tokens)
            state = sequence.save()
            (_seeds("state") / f"{name}-{len(tokens)}").write_bytes(state[:16] + blake3(_ZEROS).digest() + state[48:])
        path.write_bytes(re.sub(rb'(?<=\\")[0-9a-f]{64}(?=\\")', _ZEROS, path.read_bytes()))


def _seeds(reader: str) -> Path:
    return FUZZ.folder / "seeds" / reader


def _finds(reader: str) -> Path:
    return FUZZ.folder / "finds" / reader


def fuzz(reader: str, *limits: str) -> str:
    """An input that fails is left in the build's folder."""
    target = ("-DFUZZ_STATES",) if reader == "state" else ()
    program = FUZZ.program("checks/fuzz.c", "-fsanitize=fuzzer", *target, name=reader)
    models = [f"--model={path}" for path in sorted(_seeds("model").iterdir())]
    options = "-timeout=20", "-max_len=40000", "-print_coverage=1", f"-artifact_prefix={FUZZ.folder}/{reader}-"
    command = *FUZZ.launcher(), program, *models, *options, *limits, _finds(reader), _seeds(reader)
    log = run("sh", "-c", '"$@" 2>&1', "sh", *command, seconds=None)
    if not re.search(rf"^COVERED_FUNC.* {_RUNS_A_MODEL} ", log, re.MULTILINE):
        raise CheckFailed(f"no {reader} got past the reader, so its seeds are stale")
    runs, edges = re.findall(r"#(\d+)\s+DONE\s+cov: (\d+)", log)[-1]
    return f"ok, {int(runs):,} inputs reach {int(edges):,} edges"


def fuzz_each(*limits: str) -> list[str]:
    write_seeds()
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda reader: fuzz(reader, *limits), READERS))


def short_run() -> str:
    return "; ".join(fuzz_each(*SHORT_RUN))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600, help="for each reader; they run side by side")
    limit = f"-max_total_time={parser.parse_args().seconds}"
    try:
        FUZZ.make()
        for reader, outcome in zip(READERS, fuzz_each(limit), strict=True):
            print(f"{reader}: {outcome}")
    except CheckFailed as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
