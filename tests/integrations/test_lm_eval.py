"""lm-eval on local tasks, through our model and through the server."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.runtime.generating import opened
from tests.server.conftest import running

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("lm_eval"), reason="needs lm_eval")]

TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": "label"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "passage"},
    "writing": {"output_type": "generate_until", "doc_to_target": "question"}
    | {"generation_kwargs": {"until": ["q", "\n\n"], "max_gen_toks": 12, "temperature": 6.0, "do_sample": True}},
}
METRICS = {"choice": "acc", "rolling": "bits_per_byte", "writing": "exact_match"}


@pytest.fixture
def evaluate(tmp_path):
    rows = [
        {"question": f"Is {n} the {'very ' * 5 * n}best?", "options": ["yes", "no", f"é {n}"], "label": n % 3}
        | {"passage": f"The tale of {n}. " * 4 * (n + 1)}
        for n in range(6)
    ]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name, task in TASKS.items():
        common = {"task": name, "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
        common |= {"test_split": "test", "doc_to_text": "question", "metric_list": [{"metric": METRICS[name]}]}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(common | task))
    offline = {
        "HF_HOME": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "NO_PROXY": "*",
    }

    def evaluate(model, arguments, size, *flags):
        """The scores, and every answer of the model."""
        out = tmp_path / f"{model}{size}{len(flags)}"
        command = [sys.executable, "-m", "intattn.integrations.lm_eval", "--model", model, "--model_args", arguments]
        command += ["--tasks", *(tmp_path / f"{name}.yaml" for name in TASKS), "--batch_size", str(size), *flags]
        done = subprocess.run(
            [*command, "--log_samples", "--output_path", out], env=os.environ | offline, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-3000:]
        samples = (path.read_text().splitlines() for path in sorted(out.rglob("samples_*")))
        answers = [[json.loads(line)["resps"] for line in lines] for lines in samples]
        return json.loads(next(out.rglob("results_*")).read_text())["results"], answers

    return evaluate


def test_the_same_scores_on_either_way_and_at_any_batch_size(tiny, evaluate):
    """Some texts outgrow `max_length`. The client keeps one token of its own for a reply."""
    pytest.importorskip("transformers"), pytest.importorskip("tenacity")
    ours = f"pretrained={tiny},max_length=100,add_bos_token=False,threads=1"
    scores, answers = evaluate("intattn", ours, 1)
    assert scores.keys() == TASKS.keys() and len({str(answer) for task in answers for answer in task}) > 14
    assert evaluate("intattn", ours, 32) == (scores, answers)
    with running(opened(tiny)) as server:
        url = f"http://127.0.0.1:{server.port}/v1/completions"
        theirs = f"model=m,base_url={url},tokenizer={tiny},tokenizer_backend=huggingface,max_length=101"
        for size in (1, 5):
            assert evaluate("local-completions", theirs, size) == (scores, answers)


def test_a_chat_template_gives_the_ids_of_a_chat(tiny):
    from intattn.integrations.lm_eval import IntattnLM

    model, messages = IntattnLM(opened(tiny)), [{"role": "user", "content": "Hi"}]
    assert model.tok_encode(model.apply_chat_template(messages)) == opened(tiny).encode_chat(messages)
    assert model.tok_encode("Hi") == opened(tiny).encode("Hi")


def test_the_results_name_a_fast_models_digest(tiny):
    from intattn.integrations.lm_eval import IntattnLM

    model = IntattnLM.create_from_arg_string(f"pretrained={tiny},precision=fast")
    assert model.get_model_info()["model_digest"] == opened(tiny, precision="fast").digest != opened(tiny).digest


def generated(model, repeats=1, **settings):
    from lm_eval.api.instance import Instance

    request = Instance("generate_until", {}, ("Once", {"max_gen_toks": 12} | settings), 0, ("task", 0, repeats))
    return model.generate_until([request] * repeats, disable_tqdm=True)


def test_each_repeat_has_its_own_seed(tiny):
    from intattn.integrations.lm_eval import IntattnLM

    model, hot = IntattnLM(opened(tiny)), {"do_sample": True, "temperature": 6.0}
    texts = generated(model, 4, **hot)
    assert len(set(texts)) == 4 and texts == generated(model, 4, **hot) and texts[:2] == generated(model, 2, **hot)
    assert texts[0] == opened(tiny).generate("Once", temperature=6.0, seed=1234, max_tokens=12).text
    assert not set(texts) & set(generated(model, 4, seed=1235, **hot))
    texts = generated(model, 4, do_sample=True, repetition_penalty=5.0)
    assert len(set(texts)) == 4 and texts == generated(model, 4, temperature=1.0, repetition_penalty=5.0)


def test_what_asks_for_nothing_is_accepted_and_the_rest_is_refused_by_name(tiny):
    from intattn.integrations.lm_eval import IntattnLM

    model = IntattnLM.create_from_arg_string(f"pretrained={tiny},trust_remote_code=True,dtype=auto", {"device": "cuda"})
    idle = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True, "top_k": -1, "top_p": None}
    assert generated(model, **idle) == generated(model)
    with pytest.raises(TypeError, match="num_beams"):
        generated(model, num_beams=4)
    for pretrained in (tiny, opened(tiny)):
        with pytest.raises(TypeError, match="think_end_token"):
            IntattnLM(pretrained, think_end_token="</think>")
