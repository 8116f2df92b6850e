"""What a program may rely on, as plain data: Python's names, the commands' flags and the C declarations."""

import argparse
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import intattn
import intattn.cli

HEADER = Path(__file__).parents[2] / "native" / "include" / "intattn.h"
_SPECIAL_METHODS = ("__bool__", "__float__", "__iter__", "__len__", "__next__")
_BUILT_BY_USERS = ("KVCache", "PagePool", "ReceiptError", "Row", "Scale", "Generation")


def _parameters(function):
    return [
        [parameter.name, parameter.kind.name, None if parameter.default is parameter.empty else repr(parameter.default)]
        for parameter in inspect.signature(function).parameters.values()
    ]


def _members(label, kind):
    """A callable gives its parameters, and any other attribute None."""
    yield label, _parameters(kind.__init__) if kind.__name__ in _BUILT_BY_USERS else None
    if dataclasses.is_dataclass(kind):
        yield from ((f"{label}.{field.name}", None) for field in dataclasses.fields(kind))
    for name in dir(kind):
        if not name.startswith("_") or name in _SPECIAL_METHODS:
            member = getattr(kind, name)
            yield f"{label}.{name}", _parameters(member) if inspect.isfunction(member) else None


def python_names(model):
    public = {f"intattn.{name}": getattr(intattn, name) for name in intattn.__all__}
    public |= {f"intattn.rows.{name}": getattr(intattn.rows, name) for name in intattn.rows.__all__}
    # These are reached only through what other calls return.
    returned = {"Config": model.config, "Rope": model.config.ropes[0], "Feed": model.sequence().begin([0])}
    public |= {name: type(value) for name, value in (returned | {"Explanation": intattn.explain()}).items()}
    names = {}
    for label, value in public.items():
        if inspect.isclass(value):
            names |= _members(label, value)
        else:
            names[label] = _parameters(value) if callable(value) else None
    return names


def command_flags():
    commands = {}
    for command, (module, _) in intattn.cli.COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"intattn.cli.{module}").add_arguments(parser)
        commands[command] = {
            name: {"nargs": action.nargs, "default": action.default, "choices": list(action.choices or ())}
            for action in parser._actions
            for name in action.option_strings or [action.dest]
        }
    return commands


def c_declarations():
    """Functions and structs as text without comments or spaces; and each enumerator with its value."""
    text = re.sub(r"#ifdef INTATTN_INTERNAL.*#endif /\* INTATTN_INTERNAL \*/", "", HEADER.read_text(), flags=re.DOTALL)
    text = re.sub(r"/\*.*?\*/|#ifdef __cplusplus.*?#endif|#[^\n]*", "", text, flags=re.DOTALL)
    declarations = []
    for statement in re.findall(r"(?:[^;{]|\{[^}]*\})+;", text):
        enumeration = re.search(r"enum \{(.*)\}(.*);", statement, re.DOTALL)
        if not enumeration:
            declarations.append(" ".join(re.findall(r"\w+|\S", statement)))
            continue
        value = -1
        for name, given in re.findall(r"(\w+)(?: = (\d+))?", enumeration[1]):
            value = int(given) if given else value + 1
            declarations.append(f"enum {enumeration[2].strip()} : {name} = {value}")
    return declarations
