"""Float attention in PyTorch and ONNX Runtime, in each arrangement that may be the fastest."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from ..backend import Array
from .timing import Contestant, wait_until_idle

BFLOAT16 = "torch bfloat16"


def _arrangements(q: Array, k: Array, v: Array) -> dict[str, tuple[Array, Array, Array]]:
    """Operands are [1, heads, tokens, dim]. Rearranging them is not timed."""
    if q.shape[2] == 1:
        return {"grouped heads": (q, k, v), "heads as rows": (q.reshape(1, k.shape[1], -1, q.shape[3]), k, v)}
    group = q.shape[1] // k.shape[1]
    return {"grouped heads": (q, k, v), "repeated K, V": (q, k.repeat(group, axis=1), v.repeat(group, axis=1))}


def _torch(q: Array, k: Array, v: Array, threads: int) -> Iterator[Contestant]:
    import torch

    torch.set_num_threads(threads)
    dtypes = {"torch": torch.float32}
    if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        dtypes[BFLOAT16] = torch.bfloat16
    for name, dtype in dtypes.items():
        for setting, operands in _arrangements(q, k, v).items():
            tensors = [torch.from_numpy(x).to(dtype) for x in operands]
            options = {"is_causal": q.shape[2] > 1, "enable_gqa": setting == "grouped heads"}
            call = partial(torch.nn.functional.scaled_dot_product_attention, *tensors, **options)
            yield Contestant(name, call, setting, after=wait_until_idle)


def _onnxruntime(q: Array, k: Array, v: Array, threads: int) -> Iterator[Contestant]:
    import onnxruntime
    from onnx import TensorProto, helper

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # it may spin within a call, but not after
    for setting, operands in _arrangements(q, k, v).items():
        feed = dict(zip("QKV", operands, strict=True))
        shapes = {name: x.shape for name, x in feed.items()} | {"Y": operands[0].shape}
        *inputs, output = (helper.make_tensor_value_info(name, TensorProto.FLOAT, s) for name, s in shapes.items())
        node = helper.make_node("Attention", list(feed), ["Y"], is_causal=int(q.shape[2] > 1))
        graph = helper.make_graph([node], "attention", inputs, [output])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        yield Contestant("onnxruntime", partial(session.run, None, feed), setting, after=wait_until_idle)


PEERS: dict[str, Callable[[Array, Array, Array, int], Iterator[Contestant]]] = {
    "torch": _torch,
    "onnxruntime": _onnxruntime,
}


def relative_error(contestant: Contestant, ours: Array) -> float:
    result = contestant.run()
    theirs = np.asarray(result.float() if hasattr(result, "float") else result).reshape(ours.shape)
    return float(np.linalg.norm(theirs - ours) / np.linalg.norm(ours))
