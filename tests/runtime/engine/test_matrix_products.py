"""The `amx` tier cuts a product into slabs of tokens and chunks of depth, and needs the system's leave."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import intattn
from intattn.backend import CODEBOOKS, pack_rows
from intattn.runtime.engine.engine import Engine
from intattn.runtime.engine.past import Past, as_tokens
from intattn.runtime.engine.runner import Addition, Pass, Runner
from intattn.runtime.sources.checkpoint import Checkpoint
from tests.checkpoints import ODD_WIDTHS, save_llama, token_ids
from tests.runtime.converted import matrices, tensors_of

pytestmark = pytest.mark.skipif("amx" not in intattn.available_tiers(), reason="needs a CPU with AMX")

# Each sequence's first token is fine, so these put fine tokens in no, some and all slabs of a pass.
LENGTHS = [(8,), (9,), (16,), (17,), (33,), (15, 1, 1), (1,) * 20, (40, 3, 70), (16,) * 9, (241,), (257,), (330,)]

PROGRAM = """
import ctypes, sys, numpy, intattn
class Stack(ctypes.Structure):
    _fields_ = [("start", ctypes.c_void_p), ("flags", ctypes.c_int), ("size", ctypes.c_size_t)]
room = ctypes.create_string_buffer(8192)
def takes_small_stack():
    return ctypes.CDLL(None).sigaltstack(ctypes.byref(Stack(ctypes.addressof(room), 0, len(room))), None) == 0
intattn.attention(*numpy.ones((3, 1, 2, 40, 64), "float32"), tier="amx")
assert sys.argv[2] == "granted" or takes_small_stack()
logits = [intattn.load(sys.argv[1], tier=tier).logits(list(range(40))) for tier in ("amx", "scalar")]
assert numpy.array_equal(*logits)
assert takes_small_stack() == (sys.argv[2] == "refused")
"""


@pytest.mark.parametrize(("weights", "mlp"), [("int8", 768), ("int8", 1570), ("fit6", 800), ("fit4", 1570)])
def test_every_cut_gives_the_scalar_tier_s_bits(tmp_path, weights, mlp):
    source = Checkpoint.open(save_llama(tmp_path, num_hidden_layers=2, **ODD_WIDTHS | {"intermediate_size": mlp}))
    config, tensors, rng = replace(source.config, weights=weights), tensors_of(source), np.random.default_rng(0)
    for name, (shape, bits) in matrices(config).items():
        if bits < 8:
            del tensors[f"{name}.codes"]
            tensors[f"{name}.indices"] = pack_rows(rng.choice(np.array(CODEBOOKS[bits].codes, np.int8), shape), bits)
    runners = [Runner(Engine(config, tensors.items(), *how)) for how in (("scalar", 2), ("amx", 1), ("amx", 3))]
    for lengths in LENGTHS:
        logits = []
        for runner in runners:
            current = Pass(runner, [Addition(Past(), as_tokens(token_ids(n, seed))) for seed, n in enumerate(lengths)])
            current.run()
            logits.append(current.logits(list(range(current.rows))))
        np.testing.assert_array_equal(logits[1:], logits[:1] * 2, err_msg=str(lengths))


@pytest.mark.parametrize("leave", ["granted", "refused"])
def test_only_a_model_asks_for_the_registers_and_it_runs_without_them(tiny, leave):
    """Linux grants them only where no signal stack is small, and then refuses any such stack."""
    done = subprocess.run([sys.executable, "-c", PROGRAM, tiny, leave], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
