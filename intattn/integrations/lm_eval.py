"""The model `intattn` for lm-eval. Importing this registers it, and running it is lm-eval's own command."""

from collections import Counter, defaultdict
from functools import cached_property
from typing import Any

import lm_eval.models  # noqa: F401  # lm-eval lists its own models only while it knows no other
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from ..checks import integer
from ..runtime.decoding.batch import MAX_BATCH_SIZE
from ..runtime.decoding.sampling import draw
from ..runtime.loading.loader import DEFAULT_MODEL, load
from ..runtime.model import Model

_SMALLEST_BATCH = 16  # lm-eval's default of 1 would only be slower
# Arguments of lm-eval's other models that choose how floats are computed and where, or allow code that we never run.
_IDLE_ARGUMENTS = {
    "attn_implementation", "device", "device_map", "dtype", "logits_cache", "low_cpu_mem_usage",
    "mixed_precision_dtype", "parallelize", "softmax_dtype", "torch_dtype", "trust_remote_code", "use_fast_tokenizer",
}  # fmt: skip
# Settings of other generators: those that change no single reply, and those that ask for nothing at this value.
_IDLE_SETTINGS = {"early_stopping", "length_penalty", "pad_token_id", "use_cache"}
_IDLE_VALUES = {"best_of": 1, "n": 1, "num_beam_groups": 1, "num_beams": 1, "num_return_sequences": 1, "typical_p": 1}
_IDLE_VALUES |= {"min_length": 0, "min_new_tokens": 0, "min_tokens": 0, "no_repeat_ngram_size": 0, "top_k": -1}


@register_model("intattn")
class IntattnLM(TemplateLM):
    """`pretrained` and any further arguments are those of `intattn.load`. No score depends on `batch_size`."""

    def __init__(
        self,
        pretrained: str | Model = DEFAULT_MODEL,
        *,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        seed: int = 1234,
        add_bos_token: bool = True,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        options = {name: value for name, value in options.items() if name not in _IDLE_ARGUMENTS}
        if options and isinstance(pretrained, Model):
            raise TypeError(f"{min(options)} cannot go with a model that is already loaded")
        self.model = pretrained if isinstance(pretrained, Model) else load(pretrained, **options)
        context = self.model.config.context
        self.max_length = integer(context if max_length is None else max_length, "max_length", 3, context)
        self._max_gen_toks, self._seed, self._adds_opening = max_gen_toks, seed, add_bos_token
        asked = int(str(batch_size)) if str(batch_size).isdecimal() else 0  # or "auto"
        self._batch_size = min(max(asked, _SMALLEST_BATCH), max_batch_size or MAX_BATCH_SIZE, MAX_BATCH_SIZE)
        self._text = self.model.tokenizer

    @property
    def eot_token_id(self) -> int:
        return self._named_token("eos_token")

    @cached_property
    def prefix_token_id(self) -> int:
        return self._named_token("bos_token")

    @property
    def tokenizer_name(self) -> str:
        return self.model.full_digest

    def get_model_info(self) -> dict[str, Any]:
        """lm-eval adds it to the results."""
        return {"model_digest": self.model.full_digest, "model_revision": self.model.revision}

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._text.assets.template if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self._text.render_chat(chat_history, continue_last=not add_generation_prompt)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """A text from the chat template has its opening already."""
        ids, opening = self.model.encode(string), list(self._text.opening_tokens)
        own = ids[len(opening) :]
        adds = self._adds_opening if add_special_tokens is None else add_special_tokens
        return ids if adds and own[: len(opening)] != opening else own

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        by_context = defaultdict(list)
        for index, (_, context, continuation) in enumerate(requests):
            if (room := self.max_length - len(continuation)) < 1:
                raise ValueError(f"a continuation has {len(continuation)} tokens, too many for {self.max_length}")
            by_context[tuple(context[-room:])].append(index)
        scores = {}
        for shared, indices in tqdm(by_context.items(), desc="Scoring contexts", disable=disable_tqdm):
            scored = self.model.score_continuations(shared, [requests[index][2] for index in indices])
            for index, score in zip(indices, scored, strict=True):
                scores[index] = score.total, score.is_greedy
                if (key := requests[index][0]) is not None:
                    self.cache_hook.add_partial("loglikelihood", key, scores[index])
        return [scores[index] for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        totals: list[float] = []
        for request in tqdm(requests, desc="Scoring texts", disable=disable_tqdm):
            ids = self.tok_encode(request.args[0], add_special_tokens=False)
            windows = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length - 1, context_len=1)
            pairs: list[Any] = [(None, *make_disjoint_window(window)) for window in windows]
            totals.append(sum(total for total, _ in self._loglikelihood_tokens(pairs, disable_tqdm=True)))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        batch, streams = self.model.batch(size=self._batch_size), []
        repeats = Counter[tuple[Any, ...]]()
        for request in requests:
            context, given = request.args
            settings = _task_settings(given, self._max_gen_toks)
            limit = integer(settings.pop("max_gen_toks"), "max_gen_toks", 0, self.max_length - 1)
            stops = [stop for stop in settings.pop("until") if stop]
            ends = {self.eot_token_id, *self.model.config.stop_tokens, *self._text.turn_end_tokens}
            settings = {"seed": self._seed, "max_tokens": limit, "stop": stops, "stop_tokens": ends, **settings}
            # lm-eval asks for a task's `repeats` by giving one request again. A sum would share seeds between runs.
            if repeat := repeats[key := (getattr(request, "task_name", None), context, repr(given))]:
                settings["seed"] = draw(settings["seed"], repeat)
            repeats[key] += 1
            prompt = self.tok_encode(context) or [self.prefix_token_id]
            streams.append(batch.add(prompt[limit - self.max_length :], **settings))
        texts = []
        for request in tqdm(requests, desc="Generating", disable=disable_tqdm):
            texts.append(streams.pop(0).wait().text)
            self.cache_hook.add_partial("generate_until", request.args, texts[-1])
        return texts

    def _named_token(self, name: str) -> int:
        spellings = self._text.assets.special_tokens
        named = (self._text.backend.token_to_id(spellings[key]) for key in (name, "eos_token") if key in spellings)
        for token in (*named, *self.model.config.stop_tokens):
            if token is not None:
                return token
        raise ValueError(f"lm-eval needs a token that ends a text, and {self.model.name} names none")


def _task_settings(given: dict[str, Any], max_gen_toks: int) -> dict[str, Any]:
    """Less those that ask for nothing. The model refuses by name any other that it lacks."""
    asked = {name: value for name, value in given.items() if value is not None and name not in _IDLE_SETTINGS}
    if asked.get("do_sample"):
        asked.setdefault("temperature", 1.0)
    settings = normalize_gen_kwargs(asked, max_gen_toks)
    return {name: value for name, value in settings.items() if name != "do_sample" and value != _IDLE_VALUES.get(name)}


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
