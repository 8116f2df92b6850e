"""A reply's text, as it streams and when it ends."""

import numpy as np
import pytest
from tokenizers import decoders

import intattn
from intattn.runtime.text.released_reply import ReleasedReply
from intattn.runtime.text.reply import Reply, Stops
from tests.checkpoints import BOS, EOS, VOCAB, byte_tokenizer, save_llama
from tests.runtime.generating import scripted
from tests.runtime.text.counting import counted
from tests.runtime.text.layouts import PIECES, PLAIN_TEMPLATE, piece_tokenizer
from tests.runtime.text.styles import said

SPACE, A, B, C = (PIECES.index(piece) for piece in ("▁", "▁a", "▁b", "▁c"))


def metaspace_decoding():
    backend = piece_tokenizer("metaspace")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    return backend


BACKENDS = {"byte level": byte_tokenizer(), "pieces": piece_tokenizer(), "no prefix": piece_tokenizer(None)}
BACKENDS["no byte fallback"] = metaspace_decoding()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With a SentencePiece-style tokenizer."""
    folder = save_llama(tmp_path_factory.mktemp("pieces"))
    piece_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(PLAIN_TEMPLATE)
    return intattn.load(folder)


def replied(model, prompt, script, **options):
    """The result, once its stream and its receipt have been checked."""
    request = model.generate if isinstance(prompt, str) else model.chat
    with scripted(script):
        stream = request(prompt, max_tokens=len(script), stream=True, **options)
        assert "".join(stream) == stream.result.text
    with scripted(script):
        assert model.verify(stream.result.receipt) == stream.result
    return stream.result


@pytest.mark.parametrize(
    ("prompt", "options", "text", "version"),
    [
        ("a", {}, " b c", 2),
        ("", {}, "b c", 1),
        ([said("user", "a")], {}, "b c", 1),
        ([said("user", "a"), said("assistant", "a")], {"continue_last": True}, " b c", 2),
    ],
)
def test_a_leading_space_is_kept_where_the_reply_continues_a_text(model, prompt, options, text, version):
    out = replied(model, prompt, [B, C], **options)
    assert (out.text, out.receipt["version"]) == (text, version)


def test_a_stop_string_may_start_with_that_space(model):
    out = replied(model, "a", [B, C], stop=" b")
    assert (out.tokens, out.text, out.finish_reason) == ([B], "", "stop")


def test_a_cut_character_spoils_no_other(model):
    script = [*"\n猫🦉".encode()[:-2]]
    assert replied(model, "a", script).text == model.decode(script) == "\n猫\ufffd\ufffd"


def test_a_byte_token_stops_at_once(model):
    assert replied(model, "a", [0x0A] * 9, stop="\n").tokens == [0x0A]


def test_pieces_hold_back_part_of_a_character_or_of_a_stop_string():
    reply = Reply(counted(byte_tokenizer()), Stops(("ab!",)))
    reply.follow([*"🦙cab?ab".encode(), 0xF0])
    assert reply.pieces == ["🦙", "c", "ab?"]


@pytest.mark.parametrize("name", BACKENDS)
def test_valid_text_is_the_library_s(name):
    backend, rng = BACKENDS[name], np.random.default_rng(0)
    tokenizer, units = counted(backend), [[*b" "], [*b"a"], [*"猫".encode()], [SPACE], [A], [EOS], [VOCAB - 1]]
    for _ in range(300):
        prompt, tokens = (
            [t for unit in rng.integers(0, len(units), n) for t in units[unit]] for n in rng.integers(0, 5, 2)
        )
        before, whole = (backend.decode(ids, skip_special_tokens=False) for ids in (prompt, prompt + tokens))
        assert Reply(tokenizer, Stops(()), prompt).final(tokens) == (whole.removeprefix(before), False), (
            prompt,
            tokens,
        )


@pytest.mark.parametrize("name", BACKENDS)
def test_pieces_lead_to_the_final_text_and_stop_as_soon_as_it_has_a_stop_string(name):
    tokenizer, rng = counted(BACKENDS[name]), np.random.default_rng(0)
    for _ in range(300):
        tokens = rng.choice([*"a é🦙".encode(), SPACE, A, B, EOS, VOCAB - 1], 12).tolist()
        stops = tuple(rng.choice(["a ", " a b", "é", "s> ", "aa"], rng.integers(0, 3)))
        reply = Reply(tokenizer, Stops(stops), [BOS, A][: rng.integers(0, 3)])
        for count in range(len(tokens) + 1):
            reply.follow(tokens[:count])
            text, found = reply.final(tokens[:count])
            assert text.startswith("".join(reply.pieces)) and reply.stopped == found, tokens
            if not stops:
                assert text.rstrip("\ufffd") == "".join(reply.pieces).rstrip("\ufffd")
            if found:
                break


def test_byte_level_text_is_the_library_s_even_where_it_is_not_valid():
    backend, rng = byte_tokenizer(), np.random.default_rng(0)
    tokenizer = counted(backend)
    for tokens in rng.integers(0x70, VOCAB, (500, 8)).tolist():
        assert Reply(tokenizer, Stops(()), [0xE7]).final(tokens)[0] == backend.decode(tokens, skip_special_tokens=False)


@pytest.mark.parametrize("kind", [Reply, ReleasedReply])
@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("token", [0xFF, 0xE7, ord("a"), SPACE, VOCAB - 1])
def test_a_token_s_cost_is_flat(kind, name, token):
    tokenizer, tokens = counted(BACKENDS[name]), []
    reply = kind(tokenizer, Stops(("never",)) if kind is Reply else ("never",))
    for next_token in [token] * 2000 + [EOS] * 100:
        tokens.append(next_token)
        reply.follow(tokens)
    reply.final(tokens)
    assert sum(tokenizer.backend.sizes) < 12 * len(tokens)
