import pytest

from intattn.runtime.checkpoint.reader import Checkpoint
from intattn.runtime.text.assets import TextAssets
from intattn.runtime.text.tokenizer import Tokenizer
from tests.checkpoints import BOS, EOS, byte_tokenizer, edit_json, save_llama

TEXT = "the naïve 🦙 paid 1234  coins .\n\n</s> 日本語"
MESSAGES = [{"role": role, "content": TEXT} for role in ("user", "assistant", "user")]
BYTES = Tokenizer(TextAssets(byte_tokenizer().to_str()))


def assert_matches_transformers(source):
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(source)
    ours = Tokenizer(TextAssets.from_bytes(Checkpoint.open(source).text_assets.to_bytes()))
    ids = ours.encode(TEXT)
    assert ids == theirs(TEXT).input_ids
    assert ours.decode(ids) == theirs.decode(ids)
    assert ours.encode_chat(MESSAGES, control_tokens=True) == theirs.apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_dict=False
    )


@pytest.mark.parametrize("template_file", [False, True])
def test_ids_match_transformers(tmp_path, template_file):
    assert_matches_transformers(save_llama(tmp_path, template_file=template_file))


@pytest.mark.hub
def test_real_ids_match_transformers():
    assert_matches_transformers("HuggingFaceTB/SmolLM2-135M-Instruct")


def test_named_templates_and_token_objects(tmp_path):
    templates = [{"name": "tool_use", "template": "b"}, {"name": "default", "template": "{{ eos_token }}a"}]
    edit_json(save_llama(tmp_path) / "tokenizer_config.json", chat_template=templates, eos_token={"content": "</s>"})
    assert Tokenizer(Checkpoint.open(tmp_path).text_assets).encode_chat(MESSAGES) == [EOS, ord("a")]


def test_stored_truncation_does_not_cut_a_prompt():
    backend = byte_tokenizer()
    backend.enable_truncation(2)
    assert Tokenizer(TextAssets(backend.to_str())).encode("abc") == [BOS, *b"abc"]


def test_a_model_without_a_tokenizer_says_so(tmp_path):
    assets = Checkpoint.open(save_llama(tmp_path, tokenizer=False)).text_assets
    tokenizer = Tokenizer(TextAssets.from_bytes(assets.to_bytes()))
    for call, argument in ((tokenizer.encode, "a"), (tokenizer.decode, [1]), (tokenizer.encode_chat, MESSAGES)):
        with pytest.raises(ValueError, match="token ids only"):
            call(argument)


@pytest.mark.parametrize(
    ("call", "argument", "cause"),
    [
        (BYTES.encode, b"a", "text must be a str"),
        (BYTES.encode, "\ud800", "surrogate"),
        (BYTES.decode, [-1], "-1 is out of range"),
        (BYTES.decode, [1.0], "integers"),
        (BYTES.encode_chat, MESSAGES, "no chat template"),
        (Tokenizer(TextAssets("{}")).encode, "a", "not a valid tokenizer"),
        (TextAssets.from_bytes, b"[]\n", "invalid tokenizer data"),
    ],
)
def test_bad_input_names_the_cause(call, argument, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call(argument)
