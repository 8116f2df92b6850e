"""`bench transformers`"""

import pytest

from intattn.bench.model import plug_in
from tests.bench.fakes import needs_library, scripted_report

pytestmark = needs_library


def test_each_contestant_decodes_with_its_own_attention_and_the_prompt_is_not_timed(tiny, monkeypatch):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    steps, forward = [], transformers.LlamaModel.forward

    def watched(model, input_ids, **options):
        steps.append((model.config._attn_implementation, input_ids.shape[1]))
        return forward(model, input_ids, **options)

    monkeypatch.setattr(transformers.LlamaModel, "forward", watched)
    monkeypatch.setattr(plug_in, "perf_counter", lambda: sum(tokens for _, tokens in steps))
    plug_in.run(scripted_report(lambda contestant: 1, threads=1), str(tiny), None, [20], 3)
    assert steps == [(name, tokens) for name in plug_in.IMPLEMENTATIONS for tokens in (20, 1, 1, 1)]
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    assert plug_in.decode_seconds(model, torch.ones(1, 20, dtype=torch.long), 3) == 3
