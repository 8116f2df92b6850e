"""The tokens that the trial runs. A change to them changes the bits of every `even8` model."""

from ..architectures.config import Config
from ..decoding.sampling import draw
from ..text.assets import TextAssets
from ..text.tokenizer import Tokenizer

SAMPLE_TOKENS = 128

# Short, and as unlike each other as text gets, since each kind may wake channels of its own.
_TEXTS = (
    "The river rises in the northern hills and runs for about 240 kilometres before it meets the sea. In 1874, a stone "
    "bridge replaced the ferry, and the town on the east bank grew quickly: by 1911 it had two mills, a school and "
    '6,300 inhabitants. "We never thought that the water would come so high," a baker wrote after the flood.\n\n'
    "Why did it? Engineers still disagree. Some blame the loss of the marshes, which had stored the spring rain (see "
    "Table 3), while others point out that the channel was narrowed by a third. Today the valley is known for its "
    "apples, its cycle paths and an annual festival of music.",
    "user\nWrite a function that averages a list, and explain it.\nassistant\nCertainly! Here is one:\n\n```python\n"
    "def mean(values: list[float]) -> float:\n    if not values:\n        raise ValueError('empty')\n"
    "    return sum(values) / len(values)\n```\n\n1. It **adds** the numbers, so 3 + 4.5 = 7.5.\n"
    '{"ok": true, "id": 17} Das Wasser ist kalt. ¿Dónde está el mercado? 今天天气很好。Спасибо за помощь! '
    "for (int i = 0; i < n; i++) { total += a[i]; } Is there anything else that you would like to know?",
)


def opening_tokens(text: TextAssets) -> tuple[int, ...]:
    return () if text.tokenizer_json is None else Tokenizer(text).unamended.opening_tokens


def trial_samples(config: Config, text: TextAssets) -> list[list[int]]:
    """The second starts at a stop token, after which a chat model opens a turn. With no tokenizer, ids are drawn."""
    if text.tokenizer_json is None:
        samples = [[draw(seed, position) for position in range(SAMPLE_TOKENS)] for seed in range(len(_TEXTS))]
    else:
        tokenizer = Tokenizer(text).unamended
        leads = (), config.stop_tokens[-1:]
        encoded = (tokenizer.encode(passage)[len(tokenizer.opening_tokens) :] for passage in _TEXTS)
        samples = [[*tokenizer.opening_tokens, *lead, *ids] or [0] for lead, ids in zip(leads, encoded, strict=True)]
    return [[token % config.vocab for token in sample[: min(SAMPLE_TOKENS, config.context)]] for sample in samples]
