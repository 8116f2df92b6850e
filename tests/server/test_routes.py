"""The `openai` package against each route. Every reply is compared with the Python API's."""

import json

import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response

from tests.checkpoints import EOS, save_llama, token_ids
from tests.runtime.decoding.test_tools import STRICT, TAGGED, TOOLS
from tests.runtime.generating import opened, scripted
from tests.runtime.text.layouts import piece_tokenizer, save_text
from tests.runtime.text.styles import said
from tests.server.conftest import running

ASK = [said("system", "Be brief."), said("user", "Café?")]
HOT = {"temperature": 6.0, "max_tokens": 40}
THOUGHTFUL = f"<think>\nHmm.\n</think>\n\nSo:\n{TAGGED}"


class Mail(pydantic.BaseModel):
    urgent: bool
    copies: int = pydantic.Field(ge=0, le=9)


@pytest.fixture
def model(folder):
    """Another instance than the server's."""
    return opened(folder)


@pytest.fixture(autouse=True)
def _a_chunk_for_each_step(monkeypatch):
    monkeypatch.setattr("intattn.server.worker.CHUNK_INTERVAL", 0)


def saying(model, text):
    return scripted([*model.score_continuations([1], [text])[0].tokens, EOS])


def test_models_and_health(served, model):
    assert [entry.id for entry in served.client.models.list()] == [model.name, "m"]
    assert served.client.models.retrieve("m").digest == model.digest
    assert served.ask("/health") == (200, {"status": "ok", "queued": 0})
    with pytest.raises(openai.NotFoundError, match="--alias"):
        served.client.chat.completions.create(model="other", messages=ASK)


def test_chat_with_every_setting(served, model):
    options = HOT | {"top_p": 0.9, "presence_penalty": 0.5, "frequency_penalty": 0.2, "logit_bias": {"97": 2}}
    options |= {"stop": ["q"], "logprobs": True, "top_logprobs": 3}
    ours = {"top_k": 50, "repetition_penalty": 1.1}
    asked = {"model": "m", "messages": ASK, "n": 3, "seed": 5, "extra_body": ours | {"receipt": True}} | options
    whole = served.client.chat.completions.create(**asked)
    ChatCompletion.model_validate(whole.to_dict())
    chunks = list(served.client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True}))
    expected = [model.chat(ASK, seed=seed, **options | ours) for seed in (5, 6, 7)]
    for index, (choice, out) in enumerate(zip(whole.choices, expected, strict=True)):
        assert (choice.message.content, choice.finish_reason, choice.receipt) == (
            out.text,
            out.finish_reason,
            out.receipt,
        )
        entries = choice.logprobs.content
        assert [(bytes(e.bytes), e.logprob) for e in entries] == list(
            zip(map(model.token_bytes, out.tokens), out.logprobs, strict=True)
        )
        tops = [[(bytes(top.bytes), top.logprob) for top in entry.top_logprobs] for entry in entries]
        assert tops == [[candidate[1:] for candidate in row] for row in out.top_logprobs]
        own = [part for chunk in chunks for part in chunk.choices if part.index == index]
        assert "".join(part.delta.content or "" for part in own) == out.text and own[0].delta.role == "assistant"
        assert [entry for part in own if part.logprobs for entry in part.logprobs.content] == entries
        assert [(part.finish_reason, part.digest) for part in own if part.finish_reason] == [
            (out.finish_reason, out.digest)
        ]
    written = sum(out.completion_tokens for out in expected)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (expected[0].prompt_tokens, written)
    cached = [answer.usage.prompt_tokens_details.__dict__.pop("cached_tokens") for answer in (whole, chunks[-1])]
    assert cached == [0, (whole.usage.prompt_tokens - 1) // 16 * 16]
    assert chunks[-1].usage == whole.usage and {c.system_fingerprint for c in (whole, *chunks)} == {model.digest}
    assert len([ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in chunks]) > 12


def test_chat_has_the_defaults_of_openai_and_seed_zero(served, model):
    messages = [said("developer", "Be brief."), said("user", [{"type": "text", "text": "Café?"}])]
    whole = served.client.chat.completions.create(model=model.name, messages=messages, user="a", store=False, n=None)
    assert whole.choices[0].digest == model.chat(ASK, temperature=1.0, seed=0, max_tokens=512).digest
    assert "receipt" not in whole.choices[0].to_dict()


def test_structured_output(served, model):
    chat, responses = served.client.chat.completions, served.client.responses
    expected = Mail.model_validate_json(model.chat(ASK, schema=Mail, temperature=1.0, thinking_budget=128).answer)
    asked = {"model": "m", "messages": ASK, "response_format": Mail, "reasoning_effort": "minimal"}
    message = chat.parse(**asked).choices[0].message
    assert message.parsed == expected and message.reasoning_content
    with chat.stream(**asked) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == expected
    assert (
        responses.parse(model="m", input=ASK, text_format=Mail, reasoning={"effort": "minimal"}).output_parsed
        == expected
    )
    asked |= {"response_format": {"type": "json_object"}, "reasoning_effort": "none"}
    loose = chat.create(**asked, logit_bias={"125": 99})
    assert loose.choices[0].message.content == "{}"


def test_chat_tools_and_thinking(served, model):
    chat = served.client.chat.completions
    with saying(model, THOUGHTFUL):
        whole = chat.create(model="m", messages=ASK, tools=TOOLS[:1]).choices[0]
    with saying(model, THOUGHTFUL), chat.stream(model="m", messages=ASK, tools=TOOLS[:1]) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        message, (call,) = choice.message, choice.message.tool_calls
        assert (choice.finish_reason, message.reasoning_content, message.content) == ("tool_calls", "Hmm.", "So:")
        assert (len(call.id), call.function.name, call.function.arguments) == (9, "add", '{"a": 1}')
    later = [*ASK, whole.message, said("tool", "2", tool_call_id=call.id)]
    asked = {"tools": TOOLS[:1], "tool_choice": {"type": "function", "function": {"name": "add"}}, "temperature": 6.0}
    again = chat.create(model="m", messages=later, reasoning_effort="none", **asked).choices[0]
    out = model.chat(later, max_tokens=512, thinking_budget=0, **asked)
    assert (again.digest, again.message.content, again.message.tool_calls[0].id) == (
        out.digest,
        None,
        out.tool_calls[0]["id"],
    )


@pytest.mark.parametrize("prompt", ["Café", token_ids(30), ["a", "the b"], [token_ids(3), token_ids(200)]])
def test_completions(served, model, prompt):
    asked = {"model": "m", "prompt": prompt, "n": 2, "seed": 3, "temperature": 6.0}
    whole, chunks = (
        served.client.completions.create(**asked),
        list(served.client.completions.create(**asked, stream=True)),
    )
    Completion.model_validate(whole.to_dict())
    prompts = prompt if isinstance(prompt, list) and not isinstance(prompt[0], int) else [prompt]
    expected = [model.generate(p, seed=seed, temperature=6.0, max_tokens=16) for p in prompts for seed in (3, 4)]
    assert [(c.index, c.text, c.digest) for c in whole.choices] == [
        (n, o.text, o.digest) for n, o in enumerate(expected)
    ]
    for index, out in enumerate(expected):
        assert "".join(chunk.choices[0].text for chunk in chunks if chunk.choices[0].index == index) == out.text
    assert whole.usage.prompt_tokens == sum(out.prompt_tokens for out in expected[::2])


@pytest.mark.parametrize("max_tokens", [0, 5])
def test_echo_scores_the_prompt(served, model, max_tokens):
    asked = {"model": "m", "prompt": "the é", "echo": True, "logprobs": 2, "max_tokens": max_tokens, "temperature": 0}
    (choice,), chunks = (
        served.client.completions.create(**asked).choices,
        served.client.completions.create(**asked, stream=True),
    )
    out, table = model.generate("the é", max_tokens=max_tokens), choice.logprobs
    assert choice.text == "the é" + out.text
    assert table.token_logprobs == [None, *model.score(model.encode("the é") + out.tokens)]
    assert table.tokens[:5] == ["<s>", "the", " ", "bytes:\\xc3", "bytes:\\xa9"] and table.top_logprobs[0] is None
    assert table.text_offset[:6] == [0, 0, 3, 4, 4, 5][: 5 + max_tokens]
    for token, logprob, top in list(zip(table.tokens, table.token_logprobs, table.top_logprobs, strict=True))[1:]:
        assert top[token] == logprob and len(top) in (2, 3)
    parts = [chunk.choices[0].logprobs.to_dict() for chunk in chunks]
    assert {name: [item for part in parts for item in part[name]] for name in parts[0]} == table.to_dict()


def test_responses(served, model):
    asked = {"model": "m", "instructions": "Be brief.", "input": "Café?", "temperature": 6.0, "max_output_tokens": 40}
    asked |= {"include": ["message.output_text.logprobs"], "extra_body": {"seed": 2, "receipt": True}}
    out, whole = model.chat(ASK, seed=2, logprobs=True, **HOT), served.client.responses.create(**asked)
    Response.model_validate(whole.to_dict())
    assert (whole.output_text, whole.receipt, whole.system_fingerprint) == (out.text, out.receipt, model.digest)
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (whole.usage.input_tokens, whole.usage.output_tokens) == (out.prompt_tokens, 40)
    assert [entry.logprob for entry in whole.output[0].content[0].logprobs] == out.logprobs
    events = list(served.client.responses.create(**asked, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == out.text
    assert (events[-1].type, events[-1].response.digest) == ("response.incomplete", out.digest)


def test_responses_tools_and_thinking(served, model):
    responses, tools = served.client.responses, [{"type": "function"} | STRICT[0]]
    with saying(model, THOUGHTFUL):
        whole = responses.create(model="m", input=ASK, tools=[tools[0] | {"strict": False}])
    with (
        saying(model, THOUGHTFUL),
        responses.stream(model="m", input=ASK, tools=[tools[0] | {"strict": False}]) as stream,
    ):
        for event in stream:
            type(event).model_validate(event.to_dict(warnings=False))
        streamed = stream.get_final_response()
    for response in (whole, streamed):
        thought, message, call = response.output
        assert (thought.content[0].text, message.content[0].text, call.arguments) == ("Hmm.", "So:", '{"a": 1}')
        assert response.status == "completed" and response.usage.output_tokens_details.reasoning_tokens == 8
    items = [*ASK, *whole.output, {"type": "function_call_output", "call_id": call.call_id, "output": "2"}]
    named = {"tool_choice": {"type": "function", "name": "add"}, "reasoning": {"effort": "none"}}
    again = responses.create(model="m", input=items, tools=tools, **named)
    calls = [{"function": {"name": "add", "arguments": {"a": 1}}}]
    later = [*ASK, said("assistant", "So:", reasoning_content="Hmm.", tool_calls=calls), said("tool", "2")]
    out = model.chat(later, tools=STRICT, tool_choice="add", thinking_budget=0, temperature=1.0, max_tokens=512)
    assert (
        again.digest == out.digest
        and json.loads(again.output[0].arguments) == out.tool_calls[0]["function"]["arguments"]
    )


def test_verify(served, model):
    out = model.chat(ASK, schema=Mail, temperature=2.0)
    for body in (out.receipt, {"receipt": out.receipt}):
        verdict = served.client.post("/verify", body=body, cast_to=object)
        assert (verdict["valid"], verdict["digest"], verdict["model_digest"]) == (True, out.digest, model.digest)
        assert "Café?" in verdict["prompt"]
    other = out.receipt["model"] | {"digest": "0" * 64}
    tokens = [*out.tokens[:2], out.tokens[2] ^ 1, *out.tokens[3:]]
    for change, kind, index in (
        ({"tokens": tokens}, "invalid", 2),
        ({"model": other}, "invalid", None),
        ({"version": 9}, "unchecked", None),
    ):
        status, verdict = served.ask("/v1/verify", out.receipt | change)
        assert (status, verdict["valid"], verdict["verdict"], verdict["index"]) == (200, False, kind, index)


def test_a_calls_arguments_are_sent_as_they_come(served, model):
    text, flat = f"{THOUGHTFUL}\nAnd:\n{TAGGED}", [{"type": "function", "name": "add", "strict": False}]
    with saying(model, text):
        chunks = list(served.client.chat.completions.create(model="m", messages=ASK, tools=TOOLS[:1], stream=True))
    pieces = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert len(pieces) > 6 and len({call.id for call in pieces} - {None}) == 2
    assert ["".join(call.function.arguments for call in pieces if call.index == n) for n in (0, 1)] == ['{"a": 1}'] * 2
    with saying(model, text), served.client.responses.stream(model="m", input=ASK, tools=flat) as stream:
        deltas = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        response = stream.get_final_response()
    assert len(deltas) > 4 and "".join(deltas) == '{"a": 1}' * 2 and response.output_text == "So:\nAnd:"
    assert [item.type for item in response.output] == ["reasoning", *["message", "function_call"] * 2]


def test_log_probabilities_are_those_of_the_content(served, model):
    asked = {"model": "m", "extra_body": {"regex": "<think>Hm</think>\n\nSé"}}
    chat = served.client.chat.completions
    whole = chat.create(**asked, messages=ASK, logprobs=True).choices[0].logprobs.content
    chunks = [chunk.choices[0] for chunk in chat.create(**asked, messages=ASK, logprobs=True, stream=True)]
    response = served.client.responses.create(**asked, input=ASK, include=["message.output_text.logprobs"])
    streamed = [entry for chunk in chunks if chunk.logprobs for entry in chunk.logprobs.content]
    for entries in (whole, streamed, response.output[1].content[0].logprobs):
        assert b"".join(bytes(entry.bytes) for entry in entries[:-1]).decode() == "Sé"  # and then the stop token


def test_offsets_follow_the_text_after_a_special_token(tmp_path):
    pieces = opened(save_llama(save_text(tmp_path, piece_tokenizer("prepend")), tokenizer=False, vocab_size=288))
    word = pieces.encode("the")[-1]
    with running(pieces) as server:
        asked = {"model": "m", "logprobs": 0, "echo": True, "max_tokens": 2, "logit_bias": {word: 100}}
        for prompt in ("the</s>the", ""):
            (choice,) = server.client.completions.create(**asked, prompt=prompt).choices
            ends = [*choice.logprobs.text_offset[2:], None]
            shown = [choice.text[start:end] for start, end in zip(choice.logprobs.text_offset[1:], ends, strict=True)]
            assert [text.strip() for text in shown] == [token.strip() for token in choice.logprobs.tokens[1:]]


def test_fields_that_clients_send_are_served(served, model):
    chat, short = served.client.chat.completions, {"model": "m", "temperature": 0}
    odd = chat.create(**short, messages=ASK, verbosity="low", stop="", max_tokens=-1, extra_body={"top_k": -1})
    assert odd.choices[0].digest == model.chat(ASK, max_tokens=512).digest
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "now"}}]}
    asked = short | {"tools": TOOLS, "parallel_tool_calls": False, "extra_body": {"thinking_budget": 0}}
    one = chat.create(**asked, messages=ASK, tool_choice={"type": "allowed_tools", "allowed_tools": allowed}, stop="n")
    flat = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "now"}]}
    other = served.client.responses.create(**asked, input=ASK, tool_choice=flat, text={"verbosity": "low"})
    assert one.choices[0].message.tool_calls[0].function.name == other.output[0].name == "now"
    loose = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": [1], "uniqueItems": True}}}
    assert (
        chat.create(**short, messages=ASK, response_format=loose, reasoning_effort="none").choices[0].message.content
        == "[1]"
    )


def test_a_response_joins_its_system_messages_and_holds_its_tools_where_it_can(served, model):
    items = [said("developer", "Be kind."), *ASK[1:]]
    tool = {"type": "function", "name": "add", "parameters": {"properties": {"a": {"uniqueItems": True, "const": [1]}}}}
    asked = {"instructions": "Be brief.", "tools": [tool], "max_output_tokens": 1, "extra_body": {"receipt": True}}
    receipt = served.client.responses.create(model="m", input=items, **asked).receipt
    assert receipt["prompt"] == model.encode_chat([said("system", "Be brief.\n\nBe kind."), *ASK[1:]], tools=[tool])
    assert '"const": [1]' in receipt["settings"]["grammar"]


def test_a_prompt_past_the_context_says_so_to_clients_that_trim(served):
    for create, given in (
        (served.client.chat.completions.create, {"messages": [said("user", "a" * 600)]}),
        (served.client.chat.completions.create, {"messages": [said("user", "a" * 10**5)]}),
        (served.client.completions.create, {"prompt": [1] * 512}),
        (served.client.responses.create, {"input": "a" * 600}),
    ):
        with pytest.raises(openai.BadRequestError, match="prompt is too long") as caught:
            create(model="m", **given)
        assert caught.value.code == "context_length_exceeded"
