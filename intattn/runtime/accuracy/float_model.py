"""A float32 forward pass in numpy: the yardstick that accuracy is measured against. No engine result depends on it."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...checks import integer
from ..architectures.config import Rope
from ..architectures.layers import Attention, Convolution, DeltaNet, LayerSpec, Mlp, layer_specs
from ..architectures.parts import OWN_TABLE, tensor_shapes
from ..engine.rope import ROPE_BITS, RopeTable, attention_factor
from ..sources.weights import WeightSource
from .float_mixers import convolve, delta_rule, sigmoid, unit_length

Ids = Sequence[int] | np.ndarray
AttentionObserver = Callable[[int, np.ndarray, np.ndarray, np.ndarray], None]

_QUERY_BLOCK = 128  # scores are held for this many queries at a time


class _Shared(NamedTuple):
    """By the attention layers of one pass."""

    rotations: list[list[np.ndarray]]
    keys_and_values: dict[int, tuple[np.ndarray, np.ndarray]]  # by window: those of the last layer that made any
    observer: AttentionObserver | None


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
        rotations = [_rotation(*rope, len(tokens)) for rope in zip(config.ropes, config.rope_dims, strict=True)]
        embedded, shared = x.copy(), _Shared(rotations, {}, on_attention)
        for spec in layer_specs(config):
            layer = spec.number
            mixed = self._mix(self._norm(x, "attention_norm", layer), spec, shared)
            x += self._norm(mixed, "attention_output_norm", layer) * config.residual_multiplier
            normed = self._norm(x, "mlp_norm", layer)
            fed = self._experts(normed, spec.mlp, layer) if spec.mlp.experts else self._mlp(normed, "", layer)
            x += self._norm(fed, "mlp_output_norm", layer) * config.residual_multiplier
            if config.own_embedding:
                x += self._own_embedding(x, embedded, tokens, layer)
            if config.layer_gains:
                x *= self._weight("layer_gain", layer)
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
        return self._biased(self._over_rms(x) * gain, role, layer)

    def _over_rms(self, x: np.ndarray) -> np.ndarray:
        return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self.config.norm_eps)

    def _mix(self, x: np.ndarray, spec: LayerSpec, shared: _Shared) -> np.ndarray:
        if isinstance(spec.mixer, Convolution):
            return self._convolution(x, spec.number)
        if isinstance(spec.mixer, DeltaNet):
            return self._delta_net(x, spec.mixer, spec.number)
        return self._attention(x, spec.mixer, spec.number, shared)

    def _convolution(self, x: np.ndarray, layer: int) -> np.ndarray:
        before, after, signal = np.split(self._linear(x, "conv_in", layer), 3, axis=1)
        filtered = self._biased(convolve(before * signal, self._weight("filter", layer)), "filter", layer)
        return self._linear(after * filtered, "conv_out", layer)

    def _delta_net(self, x: np.ndarray, mixer: DeltaNet, layer: int) -> np.ndarray:
        filtered = self._activated(convolve(self._linear(x, "delta_in", layer), self._weight("filter", layer)))
        keyed, v = np.split(filtered, [-mixer.width], axis=1)
        keyed = unit_length(keyed.reshape(len(x), -1, mixer.key_dim)).repeat(mixer.heads // mixer.key_heads, axis=1)
        q, k = np.split(keyed, 2, axis=1)
        steps = np.logaddexp(self._linear(x, "steps", layer) + self._weight("step_offsets", layer), 0)
        decays = np.exp(-np.exp(self._weight("rate_logs", layer)) * steps)
        strengths = sigmoid(self._linear(x, "strengths", layer))
        read = delta_rule(q / math.sqrt(mixer.key_dim), k, v.reshape(len(x), mixer.heads, -1), decays, strengths)
        normed = (self._over_rms(read) * self._weight("delta_norm", layer)).reshape(len(x), -1)
        return self._linear(normed * self._activated(self._linear(x, "delta_gate", layer)), "delta_out", layer)

    def _attention(self, x: np.ndarray, mixer: Attention, layer: int, shared: _Shared) -> np.ndarray:
        def heads(y: np.ndarray, norm: str) -> np.ndarray:
            y = self._norm(
                y.reshape(len(x), -1, y[0].size if mixer.qk_norm == "whole" else mixer.head_dim), norm, layer
            )
            return np.ascontiguousarray(y.reshape(len(x), -1, mixer.head_dim).swapaxes(0, 1))

        q, gate = np.split(self._linear(x, "q", layer).reshape(len(x), mixer.heads, -1), [mixer.head_dim], axis=2)
        q = _rotate(heads(q, "q_norm"), *shared.rotations[mixer.rope])
        if mixer.owner == layer:
            k = _rotate(heads(self._linear(x, "k", layer), "k_norm"), *shared.rotations[mixer.rope])
            v = heads(self._linear(x, "k" if mixer.keys_as_values else "v", layer), "")
            shared.keys_and_values[mixer.window] = k, self._over_rms(v) if mixer.value_norm else v
        k, v = shared.keys_and_values[mixer.window]
        if shared.observer:
            shared.observer(layer, q, k, v)
        attended = self._attend(q, k, v, mixer.window)
        return self._linear(attended * sigmoid(gate.reshape(len(x), -1)) if mixer.is_gated else attended, "out", layer)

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

    def _activated(self, gate: np.ndarray) -> np.ndarray:
        if self.config.activation == "silu":
            return gate * sigmoid(gate)
        return gate * sigmoid(2 * math.sqrt(2 / math.pi) * gate * (1 + 0.044715 * gate * gate))

    def _own_embedding(self, x: np.ndarray, embedded: np.ndarray, tokens: np.ndarray, layer: int) -> np.ndarray:
        projected = self._linear(embedded, "own_projection", layer) / math.sqrt(self.config.hidden)
        own = self._source.tensor(OWN_TABLE, layer)[tokens].astype(np.float32) * math.sqrt(self.config.own_embedding)
        own = (own + self._norm(projected, "own_norm", None)) / math.sqrt(2)
        gated = self._activated(self._linear(x, "own_gate", layer)) * own
        return self._norm(self._linear(gated, "own_out", layer), "own_output_norm", layer)

    def _mlp(self, x: np.ndarray, owner: str, layer: int) -> np.ndarray:
        gate = self._activated(self._linear(x, f"{owner}gate", layer))
        if not self.config.plain_mlp:
            gate *= self._linear(x, f"{owner}up", layer)
        return self._linear(gate, f"{owner}down", layer)

    def _experts(self, x: np.ndarray, mlp: Mlp, layer: int) -> np.ndarray:
        logits = self._linear(x, "router", layer)
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        is_chosen = np.argsort(np.argsort(-logits, kind="stable")) < mlp.active - mlp.has_shared
        shares = weights / (weights if self.config.softmax_of_all else weights * is_chosen).sum(axis=1, keepdims=True)
        total = np.zeros_like(x)
        if mlp.has_shared:
            total += sigmoid(self._linear(x, "shared.router", layer)) * self._mlp(x, "shared.", layer)
        for expert in np.flatnonzero(is_chosen.any(axis=0)):
            rows = is_chosen[:, expert]
            total[rows] += shares[rows, expert, None] * self._mlp(x[rows], f"experts.{expert}.", layer)
        return total


def _softcap(x: np.ndarray, cap: float) -> np.ndarray:
    return np.tanh(x / cap) * cap if cap else x


def _rotation(rope: Rope, head_dim: int, tokens: int) -> list[np.ndarray]:
    """cos and sin. The integer table is finer than float32, and unlike float32 angles it stays so far out."""
    table = RopeTable(rope, head_dim).rows(np.arange(tokens)) * float(attention_factor(rope) / 2**ROPE_BITS)
    return [half[:, : rope.leading_pairs or None] for half in np.split(table.astype(np.float32), 2, axis=1)]


def _rotate(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    low, high, still = np.split(x, [cos.shape[1], 2 * cos.shape[1]], axis=-1)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin, still], axis=-1)
