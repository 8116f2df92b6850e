"""Attention in PyTorch and in AMD's zentorch, in each arrangement that may be the fastest."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ...backend import Array
from ..harness.problem import Problem
from .arrangement import IN_BFLOAT16, Arrangement, groupings, is_grouped

_FEW_SCORES = 256 * 256  # of one head: up to here, plain products may beat the fused kernel


def _fused(kernel: Callable[..., Any], problem: Problem, dtype: Any) -> Callable[[], Any]:
    import torch

    tensors = [torch.from_numpy(x).to(dtype) for x in problem[:3]]
    if problem.needs_bias():  # it would turn a bool mask into this on every call
        return partial(kernel, *tensors, attn_mask=torch.from_numpy(problem.bias()).to(dtype))
    return partial(kernel, *tensors, is_causal=problem.causal)


def _products(problem: Problem) -> Callable[[], Any]:
    import torch

    q, k, v = map(torch.from_numpy, problem[:3])
    bias = torch.from_numpy(problem.bias()) if problem.needs_bias() or problem.causal else None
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
    return (result[0] if isinstance(result, tuple) else result).float().numpy()


def _fused_arrangements(peer: str, kernel: Callable[..., Any], problem: Problem, threads: int) -> Iterator[Arrangement]:
    import torch

    torch.set_num_threads(threads)
    dtypes = {peer: torch.float32}
    if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        dtypes[peer + IN_BFLOAT16] = torch.bfloat16
    if problem.softcap:  # neither kernel has one
        return
    for grouping, form in groupings(problem).items():
        for name, dtype in dtypes.items():
            yield Arrangement(name, f"fused{grouping}", partial(_fused, kernel, form, dtype), _read)


def arrangements(problem: Problem, threads: int) -> Iterator[Arrangement]:
    from torch.nn.functional import scaled_dot_product_attention

    kernel = partial(scaled_dot_product_attention, enable_gqa=is_grouped(problem))
    yield from _fused_arrangements("torch", kernel, problem, threads)
    for grouping, form in groupings(problem).items():
        if not is_grouped(form) and (form.softcap or form.q.shape[2] * form.k.shape[2] <= _FEW_SCORES):
            yield Arrangement("torch", f"products{grouping}", partial(_products, form), _read)


def zentorch_arrangements(problem: Problem, threads: int) -> Iterator[Arrangement]:
    import torch
    import zentorch  # noqa: F401  # registers its operators

    return _fused_arrangements("zentorch", torch.ops.zentorch.zentorch_sdpa.default, problem, threads)
