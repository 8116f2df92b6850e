"""Importing this registers attn_implementation="intattn". Only attention becomes exact: other layers stay float."""

import sys
from functools import cache
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from ..attend import attention
from ..backend import Array
from ..floats import bfloat16

__all__: list[str] = []


def _forward(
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
    position_bias: torch.Tensor | None = None,
    output_attentions: bool | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if dropout:
        raise ValueError(f"intattn has no dropout, but dropout is {dropout}: call model.eval()")
    _check_tensors(
        query=query, key=key, value=value, attention_mask=attention_mask, s_aux=s_aux, position_bias=position_bias
    )
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if output_attentions is None:
        output_attentions = getattr(getattr(module, "config", None), "output_attentions", False)
    if len(query) == 1:  # learned queries serve a whole batch
        query = query.expand(len(key), -1, -1, -1)
    mask = _joined_mask(attention_mask, position_bias, key.shape[2])
    result = attention(
        query.detach(),
        key.detach(),
        value.detach(),
        None if mask is None else mask.detach(),
        # A mask holds all of the causality and the window; one query with no mask sees the whole cache.
        is_causal=bool(is_causal) and attention_mask is None and query.shape[2] > 1,
        scale=None if scaling is None else float(scaling),
        softcap=softcap or 0.0,
        sinks=None if s_aux is None else s_aux.detach().reshape(-1),
        return_scores="softmax" if output_attentions else None,
    )
    y, weights = result if output_attentions else (result, None)
    return _to_torch(y).transpose(1, 2).contiguous(), None if weights is None else _to_torch(weights)


def _check_tensors(**tensors: torch.Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.device.type != "cpu":
            raise ValueError(f"intattn runs on the CPU, but {name} is on {tensor.device}")
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"intattn has no gradients, but {name} requires them: use torch.no_grad()")


def _joined_mask(mask: torch.Tensor | None, bias: torch.Tensor | None, keys: int) -> torch.Tensor | None:
    if mask is not None and mask.is_floating_point():
        # Here the lowest value means hidden, even in a row that holds nothing else.
        mask = mask.masked_fill(mask == torch.finfo(mask.dtype).min, -torch.inf)
    if mask is None:
        mask = bias
    elif bias is not None:
        mask = torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else mask + bias
    if mask is None:
        return None
    return mask.expand(*mask.shape[:-1], keys) if mask.shape[-1] == 1 else mask[..., :keys]


def _to_torch(x: Array) -> torch.Tensor:
    return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16) if x.dtype == bfloat16() else torch.from_numpy(x)


@cache
def _computes_own_attention(config_class: type) -> bool:
    modeling = sys.modules.get(config_class.__module__.replace(".configuration_", ".modeling_"))
    names = vars(modeling) if modeling else {}
    return "ALL_ATTENTION_FUNCTIONS" not in names and any(name.endswith("Attention") for name in names)


def _mask(*args: Any, **kwargs: Any) -> torch.Tensor | None:
    """Older architectures accept the name but never call `_forward`, and would add this boolean mask to scores."""
    config: Any = kwargs.get("config")
    if _computes_own_attention(config.__class__):
        raise ValueError(f"attn_implementation 'intattn' cannot serve {config.model_type}, which has its own attention")
    return sdpa_mask(*args, **kwargs)


AttentionInterface.register("intattn", _forward)
AttentionMaskInterface.register("intattn", _mask)
