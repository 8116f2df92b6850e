"""Importing this registers attn_implementation="intattn", and "intattn_wide" and so on for each precision.

Only attention becomes exact: other layers stay float. A model's eager attention defines what the result should be.
"""

from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from ..attend import PRECISIONS, check_shapes
from ..floats import as_array
from .torch_tensors import needs_operator, to_numpy, to_torch
from .transformers_cache import follow_caches, leave_trail, take_trail
from .transformers_codes import KeptCodes, Scoring, attend_floats, attend_with_weights
from .transformers_layers import check_keywords, is_causal_without_mask
from .transformers_masks import joined_mask, make_mask, sight_of

__all__: list[str] = []


def _forward(
    precision: str,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if dropout:
        raise ValueError(f"intattn has no dropout, but dropout is {dropout}: call model.eval()")
    if sinks is not None and s_aux is not None:
        raise ValueError("intattn takes sinks or s_aux, not both")
    _check_tensors(query=query, key=key, value=value, attention_mask=attention_mask)
    _check_tensors(s_aux=s_aux, sinks=sinks, position_bias=position_bias)
    keys = key.shape[2]
    check_keywords(module, others, attention_mask, keys)
    if output_attentions is None:
        output_attentions = getattr(getattr(module, "config", None), "output_attentions", False)
    if output_attentions and precision == "fast":
        raise ValueError("intattn_fast keeps no attention weights: use intattn for output_attentions")
    if query.shape[0] == 1 and key.shape[0] != 1:  # learned queries serve a whole batch
        query = query.expand(key.shape[0], -1, -1, -1)
    if attention_mask is None and query.shape[2] > 1 and is_causal_without_mask(module, is_causal):
        attention_mask = torch.ones(query.shape[2], keys, dtype=torch.bool).tril()
    mask = joined_mask(attention_mask, position_bias, keys)
    if sinks is not None and sinks.ndim > 1:
        key, value, mask = _with_sink_key(query, key, value, mask, sinks)
    elif sinks is not None:
        s_aux = sinks
    scale = None if scaling is None else float(scaling)
    arguments = query, key, value, mask, s_aux, scale, softcap or 0.0, precision, bool(output_attentions)
    if needs_operator(query, key, value, mask, s_aux):
        y, weights = _operator(*arguments)
    elif output_attentions or (trail := take_trail(key, value)) is None:
        y, weights = _attend(*arguments)
    else:
        y, weights = _attend(*arguments, trail.codes)
        leave_trail(trail, key, value)
    return y, weights[..., :keys] if output_attentions else None


def _check_tensors(**tensors: torch.Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and not tensor.is_cpu:
            raise ValueError(f"intattn runs on the CPU, but {name} is on {tensor.device}")
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"intattn has no gradients, but {name} requires them: use torch.no_grad()")
        if tensor is not None and tensor.layout != torch.strided:
            raise TypeError(f"{name} must be dense, not {tensor.layout}")


def _with_sink_key(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, sinks: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The engine has one sink a head. One for each query is the bias on a further key and value of zeros."""
    rows, keys = query.shape[:3], key.shape[2]
    if sinks.ndim != 4 or any(have not in (1, want) for have, want in zip(sinks.shape, (*rows, 1), strict=True)):
        raise ValueError(f"sinks must have shape ({rows[1]},) or broadcast to {(*rows, 1)}, not {tuple(sinks.shape)}")
    bias = joined_mask(mask, sinks.new_zeros(*rows, keys), keys)
    key, value = (torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (key, value))
    return key, value, torch.cat([bias, sinks.expand(*rows, 1)], dim=-1)


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    sinks: torch.Tensor | None,
    scale: float | None,
    softcap: float,
    precision: str,
    with_weights: bool,
    codes: KeptCodes | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    q, k, v = to_numpy(query, "query"), to_numpy(key, "key"), to_numpy(value, "value")
    check_shapes(q.shape, k.shape, v.shape)
    sight = sight_of(None if mask is None else to_numpy(mask, "attention_mask"), (*q.shape[:3], k.shape[2]))
    scoring = Scoring(precision, scale, softcap, None if sinks is None else as_array(sinks.detach(), "sinks").ravel())
    if codes and q.size and k.size:
        return to_torch(codes.attend(q, k, v, sight, scoring)), None
    if with_weights:
        y, weights = attend_with_weights(q, k, v, sight, scoring)
    else:
        y, weights = attend_floats(q, k, v, sight, scoring), None
    return to_torch(y).transpose(1, 2).contiguous(), None if weights is None else to_torch(weights)


@torch.library.custom_op("intattn::attend", mutates_args=())
def _operator(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    sinks: torch.Tensor | None,
    scale: float | None,
    softcap: float,
    precision: str,
    with_weights: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """So that torch.compile calls the engine and does not trace it. Operators cannot return None."""
    y, weights = _attend(query, key, value, mask, sinks, scale, softcap, precision, with_weights)
    return y, query.new_empty(0) if weights is None else weights


@_operator.register_fake
def _attend_shapes(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *options: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    batch, heads, queries, _ = query.shape
    *_, with_weights = options
    weights = query.new_empty((batch, heads, queries, key.shape[2]) if with_weights else 0)
    return query.new_empty(batch, queries, heads, value.shape[3]), weights


def _register(name: str, precision: str) -> None:
    AttentionInterface.register(name, partial(_forward, precision))
    AttentionMaskInterface.register(name, make_mask)


follow_caches()
_register("intattn", "auto")
for _precision in PRECISIONS:
    _register(f"intattn_{_precision}", _precision)  # transformers gives meanings of its own to "/", ":" and "|"
