"""How the peers' libraries are started. Each reads its settings once, so each test has a process of its own."""

import platform
import subprocess
import sys
from importlib.util import find_spec

import pytest


def printed(code, *, needs, folder=None):
    if not find_spec(needs):
        pytest.skip(f"{needs} is not installed")
    program = f"from intattn.bench.peers.libraries import *; {code}"
    return subprocess.check_output([sys.executable, "-c", program], text=True, cwd=folder).split()


def test_openvino_never_imports_its_telemetry(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('it was imported')")
    assert printed("print(quiet_import('openvino').__name__)", needs="openvino", folder=tmp_path) == ["openvino"]


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="AVX2 is x86's")
@pytest.mark.parametrize(
    ("library", "code"),
    [
        ("openvino", "print(*quiet_import('openvino').Core().get_property('CPU', 'OPTIMIZATION_CAPABILITIES'))"),
        ("torch", "import torch; print(torch.backends.cpu.get_cpu_capability())"),
        ("torch", "import torch; print(torch.ops.mkldnn._is_mkldnn_bf16_supported())"),
    ],
)
def test_a_held_library_sees_nothing_past_avx2(library, code):
    assert not {"BF16", "AVX512", "True"} & set(printed(f"hold_to_avx2(); {code}", needs=library))
