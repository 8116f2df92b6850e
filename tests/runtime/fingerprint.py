"""Run as a program by test_environment.py: prints digests of tables, converted weights and logits."""

import ctypes
import ctypes.util
import hashlib
import json
import platform
import struct
import sys

# Where glibc's fenv_t keeps the control word, and its flush-to-zero (and denormals-are-zero) bits.
FLUSH_BITS = {"x86_64": (28, 0x8040), "aarch64": (0, 1 << 24)}


def flush_to_zero():
    libm, state = ctypes.CDLL(ctypes.util.find_library("m")), ctypes.create_string_buffer(64)
    offset, bits = FLUSH_BITS[platform.machine()]
    libm.fegetenv(state)
    struct.pack_into("I", state, offset, struct.unpack_from("I", state, offset)[0] | bits)
    libm.fesetenv(state)
    assert sys.float_info.min / 2 == 0


def fingerprint(folders, tier):
    # Imported here, so that tables built on import are built after the flush is on.
    import numpy as np

    from intattn.runtime.engine.rope import RopeTable
    from intattn.runtime.sources.checkpoint import Checkpoint
    from tests.runtime.converted import digest_of, engine_logits, tensors_of

    digests = {}
    for folder in folders:
        source = Checkpoint.open(folder)
        config, tensors = source.config, tensors_of(source, tier)
        rope = RopeTable(config.ropes[0], config.head_dim).rows(np.arange(0, 2**20, 4099))
        logits = engine_logits(config, tensors, range(40), tier=tier)
        digests[folder] = {
            "weights": digest_of(config, tensors, source.text_assets),
            "rope": hashlib.sha256(rope.tobytes()).hexdigest(),
            "logits": hashlib.sha256(logits.tobytes()).hexdigest(),
        }
    return digests


if __name__ == "__main__":
    flush, tier, *folders = sys.argv[1:]
    if flush == "flush":
        flush_to_zero()
    print(json.dumps(fingerprint(folders, tier)))
