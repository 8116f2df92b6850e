"""OpenVINO's attention operator, in float32 and, where the CPU has it, in bfloat16."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ...backend import Array
from ...floats import bfloat16
from ..harness.problem import Problem
from .arrangement import IN_BFLOAT16, Arrangement, groupings, is_grouped
from .libraries import openvino_has_bfloat16, openvino_properties, quiet_import


def _inputs(problem: Problem) -> list[Array]:
    """It takes grouped heads as one more axis, along which keys and values are broadcast."""
    q, k, v = problem[:3]
    bias = [problem.bias()] if problem.needs_bias() else []
    if not is_grouped(problem):
        return [q, k, v, *bias]
    return [q.reshape(*k.shape[:2], -1, *q.shape[2:]), *(x[:, :, None] for x in (k, v, *bias))]


def _request_call(problem: Problem, precision: str, threads: int) -> Callable[[], Any]:
    openvino, operators = quiet_import("openvino"), quiet_import("openvino.opset13")
    kind, dtype = (openvino.Type.bf16, bfloat16()) if precision == "bf16" else (openvino.Type.f32, np.float32)
    arrays = _inputs(problem)
    parameters = [operators.parameter(list(x.shape), kind) for x in arrays]
    node = operators.scaled_dot_product_attention(*parameters, causal=problem.causal and not problem.needs_bias())
    # Pinning would outlast the call, and bind the other contestants' main thread too.
    properties = openvino_properties(precision, threads) | {"ENABLE_CPU_PINNING": False}
    request = (
        openvino.Core().compile_model(openvino.Model([node], parameters), "CPU", properties).create_infer_request()
    )
    for tensor, x in zip(request.input_tensors, arrays, strict=True):
        tensor.data.view(dtype)[...] = x
    result = request.get_output_tensor().data.view(dtype)
    return lambda: (request.infer(share_outputs=True), result)[1]


def arrangements(problem: Problem, threads: int) -> Iterator[Arrangement]:
    precisions = {"openvino": "f32"}
    if openvino_has_bfloat16():
        precisions["openvino" + IN_BFLOAT16] = "bf16"
    if problem.softcap:  # the operator has none
        return
    for grouping, form in groupings(problem).items():
        for name, precision in precisions.items():
            yield Arrangement(name, f"fused{grouping}", partial(_request_call, form, precision, threads))
