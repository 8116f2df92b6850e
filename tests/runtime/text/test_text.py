import numpy as np
import pytest
import tokenizers
from tokenizers import decoders

from intattn.runtime.checkpoint.reader import Checkpoint
from intattn.runtime.text.assets import TextAssets
from intattn.runtime.text.chat_template import render_chat
from intattn.runtime.text.tokenizer import TextStream, Tokenizer
from tests.checkpoints import BOS, EOS, VOCAB, byte_tokenizer, edit_json, save_llama

TEXT = "the naïve 🦙 paid 1234  coins .\n\n</s> 日本語"
MESSAGES = [{"role": role, "content": TEXT} for role in ("user", "assistant", "user")]
BYTES = Tokenizer(TextAssets(byte_tokenizer().to_str()))


def byte_fallback_tokenizer():
    """SentencePiece style: strips the first space, and decodes a run of byte tokens as a whole."""
    names = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "▁a", "b"]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({name: n for n, name in enumerate(names)}, [], byte_fallback=True)
    )
    backend.add_special_tokens(["</s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return Tokenizer(TextAssets(backend.to_str()))


def assert_matches_transformers(source):
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(source)
    ours = Tokenizer(TextAssets.from_bytes(Checkpoint.open(source).text_assets.to_bytes()))
    ids = ours.encode(TEXT)
    assert ids == theirs(TEXT).input_ids
    assert ours.decode(ids) == theirs.decode(ids)
    assert ours.encode_chat(MESSAGES) == theirs.apply_chat_template(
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


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        ("", "hello", "list of dicts"),
        ("", [], "empty"),
        ("", ["hello"], r"messages\[0\]"),
        ("", [{"role": "user"}], "content"),
        ("", [{"role": "user", "content": None}], "must be a str"),
        ("{{ raise_exception('roles must alternate') }}", MESSAGES, "roles must alternate"),
        ("{% if %}", MESSAGES, "chat template failed"),
        ("{{ messages.pop() }}", MESSAGES, "unsafe"),
        ("{{ messages | random }}", MESSAGES, "random"),
    ],
)
def test_bad_chats_name_the_cause(template, messages, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        render_chat(template, messages, {})


def test_template_helpers_and_fixed_date():
    template = "{% generation %}{{ strftime_now('%d %b %Y') }}{% endgeneration %} {{ {'b': '<é', 'a': 1} | tojson }}"
    assert render_chat(template, MESSAGES, {}) == '26 Jul 2024 {"b": "<é", "a": 1}'


def test_a_stream_holds_back_part_of_a_character():
    stream = TextStream(BYTES)
    assert [stream.push(byte) for byte in b"\xf0\x9f\xa6\x99a\xf0"] == ["", "", "", "🦙", "a", ""]
    assert [stream.finish(), stream.finish()] == ["\ufffd", ""]


@pytest.mark.parametrize("tokenizer", [BYTES, byte_fallback_tokenizer()], ids=["byte level", "byte fallback"])
@pytest.mark.parametrize("skip_special", [False, True])
def test_pieces_join_to_the_whole(tokenizer, skip_special):
    rng = np.random.default_rng(0)
    for _ in range(1000):
        ids = rng.choice([*"a é🦙".encode(), 256, 257, 258, EOS, VOCAB - 1], rng.integers(1, 12)).tolist()
        stream = TextStream(tokenizer, skip_special=skip_special)
        assert "".join(map(stream.push, ids)) + stream.finish() == tokenizer.decode(ids, skip_special=skip_special), ids
