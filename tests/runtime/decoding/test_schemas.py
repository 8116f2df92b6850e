"""Schemas as pydantic writes them, and what llguidance would let through if it were left to itself."""

import datetime
import decimal
import enum
import ipaddress
import json
import math
import pathlib
import random
import re
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from pydantic import Field

from intattn.runtime.decoding import guide
from intattn.runtime.text.schemas.formats import PATTERNS
from tests.checkpoints import EOS
from tests.runtime.decoding.test_constraint import allows
from tests.runtime.decoding.test_forms import model_of  # noqa: F401
from tests.runtime.decoding.test_tools import ASK
from tests.runtime.generating import opened


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Tree(pydantic.BaseModel):
    left: "Tree | None" = None


ENFORCED = [str, int, float, bool, Any, None, Colour, Cat, Tree, Literal[1, "a"], int | None, str | float]
ENFORCED += [list[int], tuple[int, str], tuple[bool, ...], dict[str, int], dict[Colour, bool], dict[str, Any]]
ENFORCED += [datetime.date, datetime.time, datetime.datetime, datetime.timedelta, uuid.UUID, pydantic.UUID4]
ENFORCED += [pathlib.Path, bytes, pydantic.SecretStr, ipaddress.IPv4Address, ipaddress.IPv6Address]
ENFORCED += [Annotated[float, Field(gt=0, lt=1)], Annotated[int, Field(ge=-5, multiple_of=5)]]
ENFORCED += [
    Annotated[str, Field(pattern=r"^\d{2}-[a-z]+$", max_length=6)],
    Annotated[Cat | Dog, Field(discriminator="kind")],
]
LOOSENED = [set[int], frozenset[str], Annotated[int, Field(le=2**63 - 1)], decimal.Decimal, re.Pattern, pydantic.AnyUrl]
LOOSENED += [ipaddress.IPv4Network, dict[Annotated[str, Field(pattern="^a")], int], dict[uuid.UUID, int], pydantic.Json]
LOOSENED += [Annotated[dict[str, int], Field(min_length=2)], Annotated[float, Field(le=1e300)], pydantic.Base64Str]
# Hot, but inclined to close what it has opened.
CLOSING = {
    "temperature": 20.0,
    "logit_bias": dict.fromkeys([*b'"]},)<\n', EOS], 70),
    "max_tokens": 700,
    "thinking_budget": 0,
}
FORMS = ["tagged", "xml", "gemma", "lfm"]


def models_over(kinds, rng):
    """Each kind is in one, and some are in a list or optional."""
    kinds = rng.sample(kinds, len(kinds))
    for start in range(0, len(kinds), 3):
        wrapped = [rng.choice([kind, kind, list[kind]]) for kind in kinds[start : start + 3]]
        yield pydantic.create_model("Drawn", **{f"f{n}": (kind, ...) for n, kind in enumerate(wrapped)})


def called(model, kinds, seed, strict):
    """Each drawn model, with the arguments of a finished call."""
    batch, streams = model.batch(), {}
    for drawn in models_over(kinds, random.Random(seed)):
        tools = [{"name": "f", "parameters": drawn.model_json_schema(), "strict": strict}]
        streams[drawn] = batch.add_chat(ASK, tools=tools, tool_choice="f", seed=seed, **CLOSING)
    finished = {drawn: out for drawn, stream in streams.items() if (out := stream.wait()).finish_reason == "stop"}
    assert finished and not any(stream.error for stream in streams.values())
    return [(drawn, out.tool_calls[0]["function"]["arguments"]) for drawn, out in finished.items()]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("form", FORMS)
def test_a_finished_strict_call_is_valid(model_of, form, seed):  # noqa: F811
    for drawn, arguments in called(model_of(form), ENFORCED, seed, True):
        jsonschema.validate(
            arguments, drawn.model_json_schema(), format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER
        )
        drawn.model_validate_json(json.dumps(arguments))


@pytest.mark.parametrize("form", FORMS)
def test_no_tool_that_is_not_strict_is_refused_and_it_keeps_its_shape(model_of, form):  # noqa: F811
    for drawn, arguments in called(model_of(form), [*LOOSENED, *ENFORCED[::4]], 0, False):
        assert arguments.keys() == drawn.model_fields.keys()


def test_a_schema_that_is_not_strict_is_enforced_as_far_as_it_can_be(tiny):
    drawn = pydantic.create_model(
        "Drawn", a=(set[Literal[7]], Field(min_length=1, max_length=1)), b=(int, Field(ge=1, le=2**63 - 1))
    )
    with pytest.raises(ValueError, match="cannot be enforced"):
        opened(tiny).generate("a", schema=drawn)
    out = opened(tiny).generate("a", schema=drawn, strict=False)
    assert drawn.model_validate_json(out.text).a == {7} and opened(tiny).verify(out.receipt) == out


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "uniqueItems": False},
        {"type": "object", "propertyNames": {"type": "string"}, "deprecated": True},
        {"type": "string", "format": "ticket", "pattern": "^a$"},
    ],
)
def test_what_forbids_nothing_is_accepted(tiny, schema):
    assert allows(opened(tiny), schema, {"array": "[]", "object": "{}", "string": '"a"'}[schema["type"]])


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"format": "time"}, ['"23:59:59Z"'], ['"23:59:60Z"']),
        ({"format": "date"}, ['"2024-02-29"', '"2000-02-29"'], ['"2023-02-29"', '"1900-02-29"', '"0000-01-01"']),
        ({"format": "date", "pattern": "^20"}, ['"2024-01-01"'], ['"2023-02-29"', '"1999-01-01"']),
        ({"format": "date-time"}, ['"2024-02-29T00:00:00.5+01:00"'], ['"2023-02-29T00:00:00Z"']),
        (
            {"properties": {"a": {"type": "integer"}}, "additionalProperties": True},
            ['{"b\\u0001": "x"}'],
            ['{"\\u0061": "x"}'],
        ),
        (
            {"type": "number"},
            ["3.141592653589793", "6.6e-34", "1e200", "0.00000000000000000000012"],
            ["1e400", "0." + "3" * 18],
        ),
        ({}, [f'["{"1" * 60}", {2**128}]'], ["[" + "1" * 41 + "]", "1e-999"]),
        ({"type": "string", "pattern": "^[0-9.]+$"}, [f'"0.{"3" * 60}"'], []),
        ({"type": "number", "exclusiveMaximum": 1}, ["0.999"], ["0." + "9" * 17]),
        ({"type": "number", "exclusiveMinimum": 5}, ["5.001"], [f"5.{0:017}1"]),
    ],
)
def test_only_what_validators_accept(tiny, schema, right, wrong):
    assert [text for text in right + wrong if allows(opened(tiny), schema, text)] == right


def test_the_pattern_of_dates_is_the_calendar():
    def exists(*date):
        try:
            return bool(datetime.date(*date))
        except ValueError:
            return False

    dates = [(year, 2, 29) for year in range(10**4)] + [(2023, month, day) for month in range(14) for day in range(33)]
    assert all(
        bool(re.fullmatch(PATTERNS["date"], "{:04}-{:02}-{:02}".format(*date))) == exists(*date) for date in dates
    )


def test_a_number_ends_and_a_receipt_from_before_that_still_verifies(tiny, monkeypatch):
    model, options = (
        opened(tiny),
        {"schema": {"type": "number"}, "logit_bias": {ord("7"): 100, EOS: 50}, "max_tokens": 60},
    )
    out = model.generate("a", **options)
    assert (
        out.finish_reason == "stop"
        and math.isfinite(float(out.text))
        and model.verify(out.receipt).receipt == out.receipt
    )
    assert out.receipt["version"] == 3 and model.generate("a", **options | {"max_tokens": 40}).receipt["version"] == 2
    with monkeypatch.context() as patch:
        patch.setattr(guide, "tightened", lambda mask, *_: mask)
        old = model.generate("a", **options)
    assert old.text == "7" * 60 and model.verify(old.receipt) == old


@pytest.mark.parametrize("keyword", ["properties", "patternProperties"])
def test_costly_schemas_are_refused_by_a_count(tiny, keyword):
    schema = {"type": "object", keyword: {f"^{n}$": {} for n in range(8000)}}
    with pytest.raises(ValueError, match=r"8000 .* past the limit"):
        opened(tiny).generate("a", schema=schema)
    assert opened(tiny).generate("a", schema=schema, strict=False, max_tokens=1).text == "{"
