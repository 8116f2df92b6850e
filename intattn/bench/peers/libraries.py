"""How the peers' libraries are started: with telemetry off, and on request held to plain AVX2."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

_PLAIN_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",  # PyTorch's own kernels
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",  # inside PyTorch and CTranslate2
    "ONEDNN_MAX_CPU_ISA": "AVX2",  # inside those two and OpenVINO
    "OV_CPU_MAX_ISA": "AVX2",
    "CT2_FORCE_CPU_ISA": "AVX2",
}
# These ask the CPU itself, or were compiled for it.
_NOT_HELD = ("onnxruntime", "zentorch", "llama.cpp")


def hold_to_avx2() -> None:
    """Each library reads its variable once, so this comes before any starts. Child processes inherit it."""
    os.environ.update(_PLAIN_AVX2)


def can_be_held(peer: str) -> bool:
    return not peer.startswith(_NOT_HELD)


def require(*modules: str) -> None:
    """Without importing them, which would start their threads in this process."""
    for module in modules:
        if find_spec(module) is None:
            raise ValueError(f"{module} is not installed")


def quiet_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read as the library starts
    import onnx  # noqa: F401  # without it no operator can be tried, which is said once
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def quiet_import(module: str) -> Any:
    """Importing one of OpenVINO's modules sends a usage event unless the package for that is hidden."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return import_module(module)


def openvino_properties(precision: str, threads: int) -> dict[str, Any]:
    # Without hyper-threading it would leave threads unused on virtual cores.
    return {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": True}


def openvino_has_bfloat16() -> bool:
    return "BF16" in quiet_import("openvino").Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
