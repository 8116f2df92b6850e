"""What a program may rely on, as plain data: Python's names, the settings, flags, routes and C declarations."""

import argparse
import dataclasses
import importlib
import inspect
import re

import intattn
import intattn.cli

_SPECIAL_METHODS = ("__bool__", "__float__", "__iter__", "__len__", "__next__")
_BUILT_BY_USERS = ("KVCache", "PagePool", "Row", "Scale", "Chat", "Embed", "Generate", "Score", "Verify")
INTEGRATIONS = {"ray": "pyarrow", "onnx": "onnx"}  # each with what it imports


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
        owner = next((base for base in kind.__mro__ if name in vars(base)), object)
        if owner.__module__.startswith("intattn") and (not name.startswith("_") or name in _SPECIAL_METHODS):
            member = getattr(kind, name)
            yield f"{label}.{name}", _parameters(member) if inspect.isfunction(member) else None


def _described(values):
    names = {}
    for label, value in values.items():
        if inspect.isclass(value):
            names |= _members(label, value)
        else:
            names[label] = _parameters(value) if callable(value) else None
    return names


def _exported(module):
    return {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}


def python_names(model):
    # These are reached only through what other calls return.
    returned = {"Config": model.config, "Feed": model.sequence().begin([0]), "Explanation": intattn.explain()}
    returned["Candidate"] = model.generate([0], max_tokens=1, top_logprobs=1).top_logprobs[0][0]
    kinds = {name: type(value) for name, value in returned.items()}
    return _described(_exported(intattn) | _exported(intattn.rows) | kinds)


def integration_names(name):
    return _described(_exported(importlib.import_module(f"intattn.integrations.{name}")))


def setting_defaults():
    from intattn.runtime.decoding.settings import Settings

    return {name: repr(default) for name, default in vars(Settings()).items()}


def command_flags():
    """Those that --help shows."""
    commands = {}
    for command, (module, _) in intattn.cli.COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"intattn.cli.{module}").add_arguments(parser)
        commands[command] = {
            name: {"nargs": action.nargs, "default": action.default, "choices": list(action.choices or ())}
            for action in parser._actions
            for name in action.option_strings or [action.dest]
            if action.help != argparse.SUPPRESS
        }
    return commands


def server_app(model):
    from intattn.server.app import create_app
    from intattn.server.guards import Policy

    return create_app([model], Policy())


def routes(model):
    paths = server_app(model).openapi()["paths"]
    return sorted(f"{method.upper()} {re.sub('{.*}', '{}', path)}" for path in paths for method in paths[path])


def c_declarations(header):
    """Functions and structs as text without comments or spaces; and each enumerator with its value."""
    text = re.sub(r"/\*.*?\*/|#ifdef __cplusplus.*?#endif|#[^\n]*", "", header.read_text(), flags=re.DOTALL)
    text = re.sub(r"static inline (.*?) \{.*?\n\}", r"\1;", text, flags=re.DOTALL)
    text = re.sub(r"union \{\s*(\w+) \w+;\s*(\1 \w+;)\s*\};", r"\2", text)  # a member that gained another name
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
