"""Text to ids and back, in each layout of a checkpoint's files."""

import json
import re

import numpy as np
import pytest

import intattn
from intattn.cli import main
from intattn.runtime.architectures.wrappers import WRAPPERS
from intattn.runtime.sources.checkpoint import Checkpoint
from intattn.runtime.text.assets import TextAssets
from intattn.runtime.text.tokenizer import Tokenizer
from tests.checkpoints import BOS, EOS, LATER_FAMILIES, TURN, VOCAB, byte_tokenizer, edit_json, save_llama
from tests.runtime.generating import scripted
from tests.runtime.text.layouts import AMENDED, COMPLETE, listed, save_layout, save_text, special
from tests.runtime.text.styles import said, tokenizer_of, with_template

TEXT = "the naïve 🦙 paid 1234  coins .\n\n 日本語"
FRAGMENTS = [*"abc \n", " a", " b", "  ", "the", "e\u0301", "猫", "12", "<s>", "</s>", "<|turn|>", "<|end|>", "<note>"]
MESSAGES = [said(role, TEXT) for role in ("user", "assistant", "user")]
BYTES = with_template(None)


def seeded_texts():
    rng = np.random.default_rng(0)
    return ["", TEXT, *("".join(rng.choice(FRAGMENTS, rng.integers(1, 9))) for _ in range(150))]


def assert_alike(ours, theirs, texts):
    for text in texts:
        ids = ours.encode(text)
        assert ids == theirs(text).input_ids, text
        assert ours.decode(ids) == theirs.decode(ids), text
    expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    assert ours.encode_chat(MESSAGES) == expected


@pytest.mark.parametrize("layout", COMPLETE | AMENDED)
def test_ids_match_transformers(tmp_path, auto_tokenizer, layout):
    assert_alike(tokenizer_of(save_layout(tmp_path, layout)), auto_tokenizer(tmp_path), seeded_texts())


def test_a_template_file_comes_first(tmp_path, auto_tokenizer):
    edit_json(save_llama(tmp_path, template_file=True) / "tokenizer_config.json", chat_template="ignored")
    assert_alike(tokenizer_of(tmp_path), auto_tokenizer(tmp_path), [TEXT])


@pytest.mark.hub
def test_the_default_model_matches_transformers_with_no_amendment(auto_tokenizer):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = Tokenizer(Checkpoint.open(name).text_assets)
    assert (tokenizer.assets.amendments, tokenizer.opening_tokens, tokenizer.turn_end_tokens) == ({}, (), (2,))
    # transformers 5 leaves out the file's split before digits, and so cuts white space before one elsewhere.
    assert_alike(tokenizer, auto_tokenizer(name), [text for text in seeded_texts() if not re.search(r"\s\s\d", text)])


@pytest.mark.parametrize("layout", COMPLETE | AMENDED)
def test_there_are_amendments_only_where_they_change_ids(tmp_path, layout):
    def ids(tokenizer):
        return [tokenizer.encode_chat(MESSAGES), *map(tokenizer.encode, seeded_texts())]

    tokenizer = tokenizer_of(save_layout(tmp_path, layout))
    assert bool(tokenizer.assets.amendments) == (ids(tokenizer) != ids(tokenizer.unamended)) == (layout in AMENDED)


def test_amendments_travel_in_the_model_file_but_not_in_its_digest(tmp_path):
    plain = intattn.load(save_llama(tmp_path / "model"))
    edit_json(
        tmp_path / "model/tokenizer_config.json", added_tokens_decoder=listed(byte_tokenizer(), special("<|end|>"))
    )
    assert main(["convert", str(tmp_path / "file"), "--model", str(tmp_path / "model")]) == 0
    amended = intattn.load(tmp_path / "file")
    assert (plain.encode("<|end|>"), amended.encode("<|end|>")) == ([BOS, *b"<|end|>"], [BOS, TURN + 1])
    assert plain.digest == amended.digest
    assert plain.generate("a", max_tokens=4).digest == amended.generate("a", max_tokens=4).digest


def test_a_token_that_the_model_has_no_embedding_for_stays_text(tmp_path):
    names = [f"<{number}>" for number in range(VOCAB - TURN)]
    tokenizer = tokenizer_of(save_text(tmp_path, byte_tokenizer(), additional_special_tokens=names))
    assert tokenizer.encode(names[-2] + names[-1]) == [BOS, VOCAB - 1, *names[-1].encode()]


def test_named_templates_and_token_objects(tmp_path):
    templates = [{"name": "tool_use", "template": "b"}, {"name": "default", "template": "{{ eos_token }}a"}]
    save_text(tmp_path, byte_tokenizer(), chat_template=templates, eos_token={"content": "</s>"})
    assert tokenizer_of(tmp_path).encode_chat(MESSAGES) == [EOS, ord("a")]
    assert tokenizer_of(tmp_path).encode_chat(MESSAGES, template_args={"tools": []}) == [ord("b")]


def test_stored_truncation_does_not_cut_a_prompt():
    backend = byte_tokenizer()
    backend.enable_truncation(2)
    assert Tokenizer(TextAssets(backend.to_str())).encode("abc") == [BOS, *b"abc"]


def test_opening_tokens():
    bare = json.dumps(json.loads(byte_tokenizer().to_str()) | {"post_processor": None})
    assert (BYTES.opening_tokens, Tokenizer(TextAssets(bare)).opening_tokens) == ((BOS,), ())


@pytest.mark.parametrize(
    "settings",
    [
        {"eos_token": "<|turn|>"},
        {"eot_token": "<|turn|>"},
        {"extra_special_tokens": {"eot_token": "<|turn|>"}},
        {"chat_template": "{% for message in messages %}{{ message.content }}\n<|turn|>{% endfor %}"},
    ],
)
def test_a_chat_stops_on_an_end_of_turn_that_only_the_tokenizer_names(tmp_path, settings):
    edit_json(save_llama(tmp_path) / "tokenizer_config.json", **settings)
    model, script = intattn.load(tmp_path), [*b"a", TURN, *b"bc"]
    with scripted(script):
        out = model.chat(MESSAGES[:1], max_tokens=4)
    assert (out.tokens, out.text, out.finish_reason) == (script[:2], "a", "stop")
    with scripted(script):
        assert model.verify(out.receipt) == out
    with scripted(script * 2):
        assert model.generate("a", max_tokens=4).tokens == script
        assert model.chat(MESSAGES[:1], max_tokens=4, stop_tokens=[]).tokens == script


def test_a_model_without_a_tokenizer_says_so(tmp_path):
    tokenizer = tokenizer_of(save_llama(tmp_path, tokenizer=False))
    for call, argument in ((tokenizer.encode, "a"), (tokenizer.decode, [1]), (tokenizer.encode_chat, MESSAGES)):
        with pytest.raises(ValueError, match="token ids only"):
            call(argument)


@pytest.mark.parametrize("value", [None, 1, "a", [1, {}], {"1": 1, "b": {"content": 2}}])
def test_odd_settings_are_passed_over(tmp_path, value):
    keys = ("added_tokens_decoder", "extra_special_tokens", "eot_token", "tokenizer_class", "legacy")
    tokenizer = tokenizer_of(save_text(tmp_path, byte_tokenizer(), **dict.fromkeys(keys, value)))
    assert tokenizer.encode("c</s>") == [BOS, *b"c", EOS]


@pytest.mark.parametrize(
    "amendments",
    [[], {"surprise": 1}, {"pipeline": {"model": {}}}, {"added_tokens": ["a"]}, {"special_tokens": {"a": 1}}],
)
def test_malformed_amendments_are_refused(amendments):
    with pytest.raises(ValueError, match="amendment"):
        TextAssets.from_bytes(BYTES.assets.to_bytes(), amendments)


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


@pytest.mark.parametrize("family", [*LATER_FAMILIES, *WRAPPERS])
def test_each_later_family_follows_a_class_where_transformers_does(tmp_path, auto_tokenizer, family):
    is_overruled = family in ("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text")  # by a class that fits only bytes
    layouts = [AMENDED["qwen"], *([] if is_overruled else [AMENDED["legacy"]])]
    if family == "gpt2":
        layouts.append(
            (byte_tokenizer(), {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True, "unk_token": None})
        )
    for index, (backend, settings) in enumerate(layouts):
        folder = save_text(tmp_path / str(index), backend, **settings | {"family": family})
        if family in WRAPPERS:
            edit_json(folder / "config.json", text_config={"vocab_size": VOCAB})
        assert_alike(tokenizer_of(folder), auto_tokenizer(folder), seeded_texts()[:40])


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_text"])
def test_qwen3_5_keeps_combining_marks_with_their_letters(tmp_path, auto_tokenizer, family):
    backend, settings = AMENDED["qwen"]
    folder = save_text(tmp_path, backend, **settings | {"family": family})
    edit_json(folder / "config.json", text_config={"vocab_size": VOCAB})
    ours, theirs = tokenizer_of(folder).backend, auto_tokenizer(folder).backend_tokenizer
    words = ours.pre_tokenizer.pre_tokenize_str("हिन्दी, a\u0316!")
    assert words == theirs.pre_tokenizer.pre_tokenize_str("हिन्दी, a\u0316!") and (len(words) == 4) == (
        family == "qwen3_5"
    )
