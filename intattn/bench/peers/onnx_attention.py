"""Float attention in ONNX Runtime, through each of its three operators that can do the call."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...backend import Array
from ..harness.problem import Problem
from .arrangement import Arrangement, groupings, is_grouped
from .libraries import quiet_onnxruntime

_CONTRIB = "com.microsoft"


class _Node(NamedTuple):
    operator: str
    inputs: list[Array | None]
    attributes: dict[str, Any]
    domain: str = _CONTRIB
    outputs: tuple[str, ...] = ("Y",)


def _tokens_first(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)


def _heads_first(shape: tuple[int, ...], results: list[Array]) -> Array:
    batch, heads, tokens, dim = shape
    return results[0].reshape(batch, tokens, heads, dim).swapaxes(1, 2)


def _square_bias(problem: Problem) -> Array:
    """Its operators broadcast over the batch and the heads only."""
    bias = problem.bias()
    return np.broadcast_to(bias, (*bias.shape[:2], problem.q.shape[2], problem.k.shape[2]))


def _standard(problem: Problem) -> _Node:
    mask = _square_bias(problem) if problem.needs_bias() else None
    attributes = {"is_causal": int(problem.causal and mask is None), "softcap": problem.softcap}
    return _Node("Attention", [*problem[:3], mask], attributes, domain="")


def _multi_head(problem: Problem) -> _Node:
    padding = bias = None
    if problem.mask is not None and problem.mask.dtype == bool and problem.mask.shape[1:3] == (1, 1):
        padding = problem.mask[:, 0, 0].astype(np.int32)
    elif problem.needs_bias():
        bias = _square_bias(problem)
    attributes = {"num_heads": problem.q.shape[1], "unidirectional": int(problem.causal and bias is None)}
    return _Node(
        "MultiHeadAttention", [_tokens_first(problem.q), problem.k, problem.v, None, padding, bias], attributes
    )


def _group_query(problem: Problem) -> _Node:
    batch, kv_heads, keys, _ = problem.k.shape
    lengths = [np.full(batch, keys - 1, np.int32), np.array([keys], np.int32)]
    attributes = {"num_heads": problem.q.shape[1], "kv_num_heads": kv_heads, "softcap": problem.softcap}
    if problem.window >= 0:
        attributes["local_window_size"] = problem.window + 1  # it counts the query's own key
    inputs = [*map(_tokens_first, problem[:3]), None, None, *lengths]
    return _Node("GroupQueryAttention", inputs, attributes, outputs=("Y", "present_key", "present_value"))


def _session_call(node: _Node, threads: int) -> Callable[[], Any]:
    import onnxruntime
    from onnx import TensorProto, helper

    names = ["" if x is None else f"input{index}" for index, x in enumerate(node.inputs)]
    feed = {name: np.ascontiguousarray(x) for name, x in zip(names, node.inputs, strict=True) if x is not None}
    graph = helper.make_graph(
        [helper.make_node(node.operator, names, node.outputs, domain=node.domain, **node.attributes)],
        "attention",
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feed.items()],
        [helper.make_tensor_value_info("Y", TensorProto.FLOAT, None)],
    )
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid(_CONTRIB, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
    # Its threads are left to spin between calls, as PyTorch's and ours do. The race waits them out.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return partial(session.run, ["Y"], feed)


def arrangements(problem: Problem, threads: int) -> Iterator[Arrangement]:
    quiet_onnxruntime()
    for grouping, form in groupings(problem).items():
        nodes = [_standard(form)]
        if not form.softcap and not is_grouped(form):
            nodes.append(_multi_head(form))
        if form is problem and form.causal and form.mask is None:
            nodes.append(_group_query(form))
        for node in nodes:
            read = partial(_heads_first, form.q.shape) if node.domain == _CONTRIB else np.asarray
            yield Arrangement("onnxruntime", node.operator + grouping, partial(_session_call, node, threads), read)
