"""Float attention in PyTorch, in each arrangement that may be the fastest."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ..backend import Array
from .arrangement import Arrangement, groupings, is_grouped
from .problem import Problem

BFLOAT16 = "torch bfloat16"
_FEW_SCORES = 256 * 256  # of one head: up to here, plain products may beat the fused kernel


def _fused(problem: Problem, dtype: Any) -> Callable[[], Any]:
    import torch

    options: dict[str, Any] = {"enable_gqa": is_grouped(problem)}
    if problem.mask is None and problem.window < 0:
        options["is_causal"] = problem.causal
    else:  # it would turn a bool mask into this on every call
        options["attn_mask"] = torch.from_numpy(problem.bias()).to(dtype)
    tensors = [torch.from_numpy(x).to(dtype) for x in problem[:3]]
    return partial(torch.nn.functional.scaled_dot_product_attention, *tensors, **options)


def _products(problem: Problem) -> Callable[[], Any]:
    import torch

    q, k, v = map(torch.from_numpy, problem[:3])
    bias = None if (array := problem.bias()) is None else torch.from_numpy(array)
    scale = q.shape[3] ** -0.5 / (problem.softcap or 1)

    def call() -> Any:
        scores = (q * scale) @ k.mT
        if problem.softcap:
            scores.tanh_().mul_(problem.softcap)
        if bias is not None:
            scores += bias
        return scores.softmax(-1) @ v

    return call


def _read(result: Any) -> Array:
    return result.float().numpy()


def arrangements(problem: Problem, threads: int) -> Iterator[Arrangement]:
    import torch

    torch.set_num_threads(threads)
    dtypes = {"torch": torch.float32}
    if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        dtypes[BFLOAT16] = torch.bfloat16
    for grouping, form in groupings(problem).items():
        if not form.softcap:  # the fused kernel has none
            for name, dtype in dtypes.items():
                yield Arrangement(name, f"fused{grouping}", partial(_fused, form, dtype), _read)
        if not is_grouped(form) and (form.softcap or form.q.shape[2] * form.k.shape[2] <= _FEW_SCORES):
            yield Arrangement("torch", f"products{grouping}", partial(_products, form), _read)
