"""A float32 forward pass in numpy: the yardstick that accuracy is measured against. No engine result depends on it."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ...checks import integer
from ..architectures.config import Rope
from ..architectures.layers import LayerSpec, Mlp, layer_specs
from ..architectures.parts import tensor_shapes
from ..engine.rope import ROPE_BITS, RopeTable, attention_factor
from ..sources.weights import WeightSource

Ids = Sequence[int] | np.ndarray
AttentionObserver = Callable[[int, np.ndarray, np.ndarray, np.ndarray], None]

_QUERY_BLOCK = 128  # scores are held for this many queries at a time


class FloatModel:
    """Weights are read from the source as each is needed, so only one matrix is held at a time."""

    def __init__(self, source: WeightSource) -> None:
        self.config = source.config
        self._source = source
        self._shapes = tensor_shapes(self.config)

    def hidden(self, ids: Ids, *, on_attention: AttentionObserver | None = None) -> np.ndarray:
        """[tokens, hidden], after the final norm.

        `on_attention(layer, q, k, v)` receives each layer's operands after RoPE, as [heads, tokens, head_dim];
        k and v have `kv_heads` heads.
        """
        config, tokens = self.config, self._checked(ids)
        x = self._source.tensor("embedding")[tokens].astype(np.float32)
        x *= (math.sqrt(config.hidden) if config.scale_embedding else 1) * config.embedding_multiplier
        if config.learned_positions:
            x += self._weight("positions", None)[: len(tokens)]
        rotations = [_rotation(rope, config.head_dim, len(tokens)) for rope in config.ropes]
        for spec in layer_specs(config):
            layer = spec.number
            q, k, v = self._operands(self._norm(x, "attention_norm", layer), spec)
            q, k = (_rotate(operand, *rotations[spec.mixer.rope]) for operand in (q, k))
            if on_attention:
                on_attention(layer, q, k, v)
            attended = self._linear(self._attend(q, k, v, spec.mixer.window), "out", layer)
            x += self._norm(attended, "attention_output_norm", layer) * config.residual_multiplier
            normed = self._norm(x, "mlp_norm", layer)
            fed = self._experts(normed, spec.mlp, layer) if spec.mlp.experts else self._mlp(normed, "", layer)
            x += self._norm(fed, "mlp_output_norm", layer) * config.residual_multiplier
        return self._norm(x, "final_norm", None)

    def logits(self, ids: Ids, *, on_attention: AttentionObserver | None = None) -> np.ndarray:
        """[tokens, vocab], in nats."""
        return self._project(self.hidden(ids, on_attention=on_attention), self._head())

    def logit_chunks(self, ids: Ids, *, rows: int = 128) -> Iterator[np.ndarray]:
        """The rows of `logits`, in order, at most `rows` at a time."""
        integer(rows, "rows", 1, 2**31)
        hidden, head = self.hidden(ids), self._head()
        return (self._project(hidden[start : start + rows], head) for start in range(0, len(hidden), rows))

    def _checked(self, ids: Ids) -> np.ndarray:
        tokens = np.asarray(ids)
        if tokens.size == 0:
            raise ValueError("ids must not be empty")
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
            raise TypeError("ids must be a flat sequence of integers")
        if len(tokens) > (context := self.config.longest_context):
            raise ValueError(f"ids has {len(tokens)} tokens, more than the model's context of {context}")
        for token in (tokens.min(), tokens.max()):
            integer(int(token), "each token id", 0, self.config.vocab - 1)
        return tokens

    def _weight(self, role: str, layer: int | None) -> np.ndarray:
        return self._source.tensor(role, layer).astype(np.float32, copy=False)

    def _head(self) -> np.ndarray:
        return self._weight("embedding" if self.config.tied_head else "head", None)

    def _project(self, hidden: np.ndarray, head: np.ndarray) -> np.ndarray:
        return _softcap(hidden / self.config.logit_divisor @ head.T, self.config.logit_softcap)

    def _linear(self, x: np.ndarray, role: str, layer: int) -> np.ndarray:
        return self._biased(x @ self._weight(role, layer).T, role, layer)

    def _biased(self, y: np.ndarray, role: str, layer: int | None) -> np.ndarray:
        if (f"{role}_bias", layer) in self._shapes:
            y += self._weight(f"{role}_bias", layer)
        return y

    def _norm(self, x: np.ndarray, role: str, layer: int | None) -> np.ndarray:
        """Over the last axis; nothing, if the family has no such norm."""
        if (role, layer) not in self._shapes:
            return x
        if self.config.layer_norm:
            x = x - x.mean(axis=-1, keepdims=True)
        gain = self._weight(role, layer) + int(self.config.gain_offset)
        return self._biased(
            x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self.config.norm_eps) * gain, role, layer
        )

    def _operands(self, x: np.ndarray, spec: LayerSpec) -> Iterator[np.ndarray]:
        for role in "qkv":
            y = self._linear(x, role, spec.number)
            width = y.shape[1] if spec.mixer.qk_norm == "whole" else spec.mixer.head_dim
            y = self._norm(y.reshape(len(x), -1, width), f"{role}_norm", spec.number)
            yield np.ascontiguousarray(y.reshape(len(x), -1, spec.mixer.head_dim).swapaxes(0, 1))

    def _attend(self, q: np.ndarray, k: np.ndarray, v: np.ndarray, window: int) -> np.ndarray:
        heads, tokens, dim = q.shape
        grouped = q.reshape(len(k), -1, tokens, dim) / math.sqrt(self.config.score_divisor)
        reach = tokens if window < 0 else window
        out = np.empty_like(grouped)
        for start in range(0, tokens, _QUERY_BLOCK):
            first, stop = max(0, start - reach), min(tokens, start + _QUERY_BLOCK)
            scores = grouped[:, :, start:stop] @ k[:, None, first:stop].swapaxes(2, 3)
            scores = _softcap(scores, self.config.score_softcap)
            distance = np.arange(start, stop)[:, None] - np.arange(first, stop)
            np.copyto(scores, -np.inf, where=(distance < 0) | (distance > reach))
            scores -= scores.max(axis=-1, keepdims=True)
            weights = np.exp(scores, out=scores)
            out[:, :, start:stop] = weights @ v[:, None, first:stop] / weights.sum(axis=-1, keepdims=True)
        return out.reshape(heads, tokens, dim).swapaxes(0, 1).reshape(tokens, -1)

    def _mlp(self, x: np.ndarray, owner: str, layer: int) -> np.ndarray:
        gate = self._linear(x, f"{owner}gate", layer)
        # Both activations are gate * (1 + tanh(u)) / 2, a form that cannot overflow.
        if self.config.activation == "silu":
            u = gate / 2
        else:
            u = math.sqrt(2 / math.pi) * gate * (1 + 0.044715 * gate * gate)
        gate *= (1 + np.tanh(u, out=u)) / 2
        if not self.config.plain_mlp:
            gate *= self._linear(x, f"{owner}up", layer)
        return self._linear(gate, f"{owner}down", layer)

    def _experts(self, x: np.ndarray, mlp: Mlp, layer: int) -> np.ndarray:
        logits = self._linear(x, "router", layer)
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        is_chosen = np.argsort(np.argsort(-logits, kind="stable")) < mlp.active
        shares = weights / (weights if self.config.softmax_of_all else weights * is_chosen).sum(axis=1, keepdims=True)
        total = np.zeros_like(x)
        for expert in np.flatnonzero(is_chosen.any(axis=0)):
            rows = is_chosen[:, expert]
            total[rows] += shares[rows, expert, None] * self._mlp(x[rows], f"experts.{expert}.", layer)
        return total


def _softcap(x: np.ndarray, cap: float) -> np.ndarray:
    return np.tanh(x / cap) * cap if cap else x


def _rotation(rope: Rope, head_dim: int, tokens: int) -> list[np.ndarray]:
    """cos and sin. The integer table is finer than float32, and unlike float32 angles it stays so far out."""
    table = RopeTable(rope, head_dim).rows(np.arange(tokens)) * float(attention_factor(rope) / 2**ROPE_BITS)
    return [half[:, : rope.pairs or None] for half in np.split(table.astype(np.float32), 2, axis=1)]


def _rotate(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    low, high, still = np.split(x, [cos.shape[1], 2 * cos.shape[1]], axis=-1)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin, still], axis=-1)
