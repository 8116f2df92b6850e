"""Jinja's sandbox, with every loop and operation paid for from a budget."""

import json
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import wraps
from types import GeneratorType
from typing import Any

from jinja2 import Template, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from .budget import Budget

_budget: ContextVar[Budget] = ContextVar("budget")
_COSTLY_TESTS = {"in", "lower", "upper", "eq", "equalto", "ne", "gt", "greaterthan", "ge", "lt", "lessthan", "le"}
_COSTLY_TESTS |= {"==", "!=", ">", ">=", "<", "<=", "filter", "test"}


def compile_template(source: str, functions: Mapping[str, Callable[..., Any]]) -> Template:
    sandbox = _Sandbox()
    tree = _Metering().visit(sandbox.parse(source))
    return sandbox.from_string(tree.set_environment(sandbox), dict(functions))


def render(template: Template, variables: Mapping[str, Any], budget: Budget) -> str:
    outer = _budget.set(budget)
    try:
        return template.render(variables)
    finally:
        _budget.reset(outer)


class _GenerationBlock(Extension):
    """{% generation %} marks the assistant's text for training; here it only passes its body through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _OpaqueNamespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # printing what it holds would escape the budget


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(ImmutableSandboxedEnvironment.default_binop_table)

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[loopcontrols, _GenerationBlock]
        )
        del self.filters["random"], self.globals["lipsum"]
        self.globals["namespace"] = _OpaqueNamespace
        self.filters["tojson"] = _to_json
        # As a filter, `count` is `length`; the method of that name costs more.
        self.filters = {name: _metered(name, function) for name, function in self.filters.items()}
        self.filters["count"] = self.filters["length"]
        self.tests |= {name: _metered(name, self.tests[name]) for name in _COSTLY_TESTS}
        self.filters |= {"budget:spend": _spend, "budget:read": _read, "budget:made": _made}

    def concat(self, pieces: Iterable[str]) -> str:
        return _budget.get().join(pieces)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        budget.before_operator(operator, left, right)
        return budget.made(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        budget.spend(48 + len(args) + len(kwargs))
        if isinstance(function, Macro) or function is _OpaqueNamespace:  # these only keep their arguments
            return super().call(context, function, *args, **kwargs)
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        name, subject = getattr(method, "__name__", ""), getattr(method, "__self__", None)
        args = tuple(map(_listed, args))
        arguments = [*args, *(value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars"))]
        if name == "join" and args:  # the filter of this name takes the items first
            subject, arguments = args[0], [subject]
        budget.before_call(name, subject, arguments)
        return budget.made(super().call(context, function, *args, **kwargs))


def _listed(value: Any) -> Any:
    """A lazy filter's items, which cannot be measured until they are drawn."""
    return list(value) if isinstance(value, GeneratorType | type(reversed(())) | type(reversed([]))) else value


def _metered(name: str, function: Any) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # such a filter takes some context before its subject

    @wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        if name not in ("first", "default", "d"):  # these leave a lazy subject as it is
            args = tuple(map(_listed, args))
        budget.before_call(name, args[first], [*args[first + 1 :], *kwargs.values()])
        return budget.made(function(*args, **kwargs))

    return metered


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Unlike jinja's own filter, this neither escapes HTML nor sorts keys."""
    return _budget.get().join(json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, **options).iterencode(value))


# Taking the context keeps jinja from evaluating these, and what they wrap, while it compiles.
@pass_context
def _spend(_: Context, value: Any, operations: int) -> Any:
    _budget.get().spend(abs(operations))
    return value


@pass_context
def _read(_: Context, value: Any) -> Any:
    _budget.get().read(value)
    return value


@pass_context
def _made(_: Context, value: Any) -> Any:
    return _budget.get().made(value)


def _through(name: str, node: nodes.Expr, *arguments: int) -> nodes.Expr:
    constants = [nodes.Const(argument) for argument in arguments]
    return nodes.Filter(node, f"budget:{name}", constants, [], None, None, lineno=node.lineno)


def _own_nodes(node: nodes.Node) -> int:
    """The nodes that run whenever this one does: those outside its bodies."""
    return 1 + sum(map(_own_nodes, node.iter_child_nodes(exclude=("body", "else_"))))


class _Metering(NodeTransformer):
    """Rewrites a template to pay for what the sandbox has no hook for."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        bodies = [body for field in ("body", "else_") if (body := getattr(node, field, None)) is not None]
        entry = _own_nodes(node) if isinstance(node, nodes.Macro | nodes.CallBlock | nodes.For) else 0
        costs = [entry + sum(map(_own_nodes, body)) for body in bodies]
        super().generic_visit(node)
        for body, cost in zip(bodies, costs, strict=True):
            body.insert(0, nodes.ExprStmt(_through("spend", nodes.Const(None), cost), lineno=node.lineno))
        match node:
            case nodes.For(test=nodes.Expr() as test):
                node.test = _through("spend", test, entry)
            case nodes.Output():
                node.nodes = [_through("read", child) for child in node.nodes]
            case nodes.Concat():
                node.nodes = [_through("read", child) for child in node.nodes]
                return _through("made", node)
            case nodes.Compare() | nodes.Operand():
                node.expr = _through("read", node.expr)
            case nodes.Getitem(arg=nodes.Slice()):
                return _through("made", node)
            case nodes.Getitem() if not isinstance(node.arg, nodes.Const):
                node.arg = _through("read", node.arg)
            case nodes.Pair():
                node.key = _through("read", node.key)
        return node
