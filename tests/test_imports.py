"""Imports run one way, and no module reaches into another's private names."""

import ast
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

import pytest

import intattn

SOURCE = Path(__file__).parents[1] / "intattn"
# Lowest first. A module belongs to the longest name that it starts with, and imports only from there and below.
LAYERS = """
    _native checks quoting writing files fixed dlpack floats backend reference tiers options attend varlen cache rows
    runtime.progress runtime.tables runtime.identity runtime.architectures runtime.text runtime.formats runtime.sources
    runtime.engine runtime.decoding runtime.conversion runtime.accuracy runtime.loaded runtime.model runtime.encoder
    runtime.results runtime.loading runtime.audit runtime
    integrations server golden bench cli __main__
""".split()  # noqa: SIM905
# Pickles name `runtime.model._reopen`, which has to load.
EXCEPTIONS = {(module, "runtime.loading.loader") for module in ("runtime.loaded", "runtime.model", "runtime.encoder")}
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts): ast.parse(path.read_bytes())
    for path in sorted(SOURCE.rglob("*.py"))
    if path != SOURCE / "__init__.py"  # the front door, which leads everywhere
}


def height(module):
    if module in intattn.__all__ and module not in LAYERS:
        return LAYERS.index("runtime")
    homes = [layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")]
    assert homes, f"{module} is in no layer"
    return LAYERS.index(max(homes, key=len))


def imported_names(module, tree):
    """Each name of the package that a module imports, in full: in functions and for typing too."""
    package = f"intattn.{module}".rpartition(".")[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            is_from = isinstance(node, ast.ImportFrom)
            base = resolve_name("." * node.level + (node.module or ""), package) + "." if is_from else ""
            names = (base + alias.name for alias in node.names)
            yield from (name.removeprefix("intattn.") for name in names if name.startswith("intattn."))


def upward_imports(module, tree):
    names = [name for name in imported_names(module, tree) if (module, name.rpartition(".")[0]) not in EXCEPTIONS]
    return [name for name in names if height(name) > height(module)]


def attributes(tree, *, of_self):
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return {node.attr for node in nodes if (ast.unparse(node.value) == "self") == of_self}


@cache
def defined_in(tree):
    functions = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    return functions | attributes(tree, of_self=True)


def foreign_private_names(module, tree):
    """Private attributes that only other modules of the package define, and private names that it imports."""
    anywhere = set().union(*map(defined_in, MODULES.values()))
    names = attributes(tree, of_self=False) & (anywhere - defined_in(tree) - {"_replace"})  # a NamedTuple's
    names |= {name.split(".")[-1] for name in imported_names(module, tree)}
    return sorted(name for name in names if name.startswith("_") and not name.endswith("__"))


@pytest.mark.parametrize("fault", [upward_imports, foreign_private_names])
def test_no_module_has(fault):
    assert {module: found for module, tree in MODULES.items() if (found := fault(module, tree))} == {}


def test_the_checks_can_fail():
    tree = ast.parse("from ..model import Model, _reopen\nfrom ...checks import integer\nmodel._engine.grow(1)")
    assert upward_imports("runtime.engine.pages", tree) == ["runtime.model.Model", "runtime.model._reopen"]
    assert foreign_private_names("runtime.engine.pages", tree) == ["_engine", "_reopen"]
