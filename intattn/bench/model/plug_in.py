"""`bench transformers`: decoding in transformers with its own attention, and with the plug-in's."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from time import perf_counter
from typing import Any

from ..harness.report import Report
from ..harness.timing import Contestant, wait_until_idle

IMPLEMENTATIONS = ("sdpa", "intattn", "intattn_fast")  # the first is the baseline


class _Stopwatch:
    """A streamer for `generate`, which hands it the prompt, and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, ids: object) -> None:
        self.times.append(perf_counter())

    def end(self) -> None:
        pass


def decode_seconds(model: Any, prompt: Any, tokens: int) -> float:
    """Of the steps that follow the prompt's. Through `generate`, so that the cache is the one that users get."""
    watch, options = _Stopwatch(), {"max_new_tokens": tokens + 1, "min_new_tokens": tokens + 1, "do_sample": False}
    model.generate(prompt, attention_mask=prompt.new_ones(prompt.shape), pad_token_id=0, streamer=watch, **options)
    return watch.times[tokens + 1] - watch.times[1]


def run(report: Report, name: str, revision: str | None, depths: Sequence[int], tokens: int) -> None:
    """One float32 model serves all contestants, so that they read the same memory."""
    import torch
    from transformers import AutoModelForCausalLM

    import_module("intattn.integrations.transformers")
    torch.set_num_threads(report.threads)
    report.progress(f"Loading {name}")
    model = AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype=torch.float32)
    config = model.config.get_text_config()
    if (room := max(depths) + tokens + 1) > (context := getattr(config, "max_position_embeddings", room)):
        raise ValueError(f"--depths and --reply need a context of {room} tokens, but the model has {context}")
    for depth in depths:
        prompt = torch.randint(config.vocab_size, (1, depth), generator=torch.Generator().manual_seed(0))
        decode = partial(decode_seconds, model, prompt, tokens)
        switches = {each: partial(model.set_attn_implementation, each) for each in IMPLEMENTATIONS}
        contestants = [
            Contestant(each, decode, work=tokens, before=switch, after=wait_until_idle, times_itself=True)
            for each, switch in switches.items()
        ]
        report.compare(f"a token decoded after {depth}", contestants)
