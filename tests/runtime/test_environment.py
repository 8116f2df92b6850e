"""Nothing about the floating-point unit, or the libraries' use of it, may change a bit."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy._core._multiarray_umath import __cpu_dispatch__
from safetensors.numpy import load_file, save_file

from intattn import available_tiers
from tests.checkpoints import ROPES, save_llama
from tests.runtime.fingerprint import FLUSH_BITS, fingerprint

CAN_FLUSH = platform.machine() in FLUSH_BITS and platform.libc_ver()[0] == "glibc"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Between them: both activations, softcaps, ratios, yarn, and tensors that are wholly subnormal."""
    yarn = {"rope_type": "yarn", **ROPES["yarn"]}
    qwen = save_llama(tmp_path_factory.mktemp("qwen"), model_type="qwen3", head_dim=32, rope_scaling=yarn)
    gemma = save_llama(tmp_path_factory.mktemp("gemma"), model_type="gemma2", head_dim=32)
    tensors = load_file(qwen / "model.safetensors")
    for name in ("mlp.down_proj", "input_layernorm"):
        tensors[f"model.layers.1.{name}.weight"] *= np.float32(2.0**-130)
        assert 0 < np.abs(tensors[f"model.layers.1.{name}.weight"]).max() < np.finfo(np.float32).smallest_normal
    save_file(tensors, qwen / "model.safetensors")
    return [str(qwen), str(gemma)]


@pytest.mark.slow
@pytest.mark.parametrize("tier", dict.fromkeys([available_tiers()[0], "numba"]))
@pytest.mark.parametrize(
    "flush", ["keep", pytest.param("flush", marks=pytest.mark.skipif(not CAN_FLUSH, reason="needs glibc's fenv_t"))]
)
def test_same_bits_without_cpu_features(folders, tier, flush):
    """The numba tier builds the exp and sigmoid tables as it starts, so its logits cover those too."""
    plain = {"NPY_DISABLE_CPU_FEATURES": " ".join(__cpu_dispatch__), "NUMBA_CPU_NAME": "generic"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.runtime.fingerprint", flush, tier, *folders],
        env=os.environ | plain,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == fingerprint(folders, None)
