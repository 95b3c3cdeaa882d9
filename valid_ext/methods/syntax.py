"""Methods as text: `vcd`, `valid(alpha=0.5)`, `valid+vcd` and `my_module:Blur(radius=3)`.

Python's parser reads the text, and nothing in it is evaluated.
"""

import ast
import importlib
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from valid_ext.errors import InputError
from valid_ext.methods.chain import Chain
from valid_ext.methods.method import Method
from valid_ext.methods.registry import is_method_class, presets
from valid_ext.methods.valid import VaLiD

MAX_LENGTH = 2000
_STRING = r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
_WORDS = {"true": True, "false": False}

# Gets each method that the text names, with that name and the settings spelt out, and returns the one to use.
Adjust = Callable[[str, Method, dict[str, Any]], Method]


def parse_method(text: str, *, allow_import: bool = False) -> Method:
    """The method that `text` names. Only with `allow_import` may it name a module, which is then imported."""
    methods = parse_methods(text, allow_import=allow_import)
    if len(methods) > 1:
        raise InputError(f"{text!r} names {len(methods)} methods, where one is wanted")
    return next(iter(methods.values()))


def as_method(method: Method | str | None) -> Method:
    """What a caller in Python passed as `method`, which may therefore name a module to import."""
    if isinstance(method, str):
        return parse_method(method, allow_import=True)
    if not isinstance(method, Method | None):
        raise InputError(f"method must be an object such as valid_ext.VaLiD(), or a name, not {method!r}")
    return method or VaLiD()


def parse_methods(
    text: str, *, allow_import: bool = False, adjust: Adjust = lambda name, method, given: method
) -> dict[str, Method]:
    """The methods of a list with commas between, each under its own text less spaces."""
    if len(text) > MAX_LENGTH:
        raise InputError(f"methods are named in at most {MAX_LENGTH} characters, not {len(text)}")
    reader = _Reader(allow_import, adjust)
    try:
        tree = ast.parse(_replace(":", "@", text.strip()), mode="eval").body  # `@` binds tighter than `+`
        nodes = tree.elts if isinstance(tree, ast.Tuple) and tree.elts else [tree]
        names = [ast.get_source_segment(text.strip(), node) or "" for node in nodes]
        return {_replace(r"\s", "", name): reader.method(n) for name, n in zip(names, nodes, strict=True)}
    except (SyntaxError, RecursionError, MemoryError, UnicodeError):
        raise InputError(
            f"cannot read {text!r}: write a method as in vcd, valid(alpha=0.5) or my_module:Blur(radius=3)"
        ) from None


def _replace(pattern: str, new: str, text: str) -> str:
    """Outside quotes."""
    return re.sub(f"{_STRING}|{pattern}", lambda match: match[1] or new, text)


@dataclass(frozen=True)
class _Reader:
    allow_import: bool
    adjust: Adjust

    def method(self, node: ast.expr, module: str | None = None) -> Method:
        match node:
            case ast.BinOp(first, ast.Add(), second) if not module:
                return Chain(self.method(first), self.method(second))
            case ast.BinOp(ast.Name() | ast.Attribute() as path, ast.MatMult(), call) if not module:
                return self.method(call, ast.unparse(path))
            case ast.Name(name):
                return self.build(module, name, [], [])
            case ast.Call(ast.Name(name), values, named):
                return self.build(module, name, values, named)
        raise SyntaxError

    def build(
        self, module: str | None, name: str, values: list[ast.expr], named: list[ast.keyword]
    ) -> Method:
        kind, preset = (self.imported(module, name), {}) if module else _preset(name)
        name = f"{module}:{name}" if module else name.lower()
        settings = {each.arg: self.value(each.value) for each in named if each.arg}
        if len(settings) < len(named):
            raise SyntaxError
        signature = inspect.signature(kind)
        try:
            given = signature.bind_partial(*map(self.value, values), **settings).arguments
            return self.adjust(name, kind(**preset | given), given)
        except TypeError as error:
            raise InputError(f"{name}: {error}; its settings are {', '.join(signature.parameters)}") from None

    def value(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Name) and node.id.lower() not in presets():
            return _WORDS.get(node.id, node.id)  # spares the shell's user a pair of quotes
        try:
            value = ast.literal_eval(node)
        except (ValueError, TypeError):
            return self.method(node)
        return tuple(value) if isinstance(value, list) else value

    def imported(self, module: str, name: str) -> type[Method]:
        if not self.allow_import:
            raise InputError(
                f"{module}:{name} would import code, and only built-in methods may be named here"
            )
        try:
            kind = getattr(importlib.import_module(module), name, None)
        except (ImportError, SyntaxError) as error:
            raise InputError(f"cannot import {module}: {error}") from None
        if kind is None or not is_method_class(kind):
            raise InputError(f"{module} has no subclass of valid_ext.Method that is called {name}")
        return kind


def _preset(name: str) -> tuple[type[Method], dict[str, Any]]:
    if name.lower() not in presets():
        raise InputError(f"the method {name!r} is not one of {', '.join(sorted(presets()))}, or MODULE:CLASS")
    return presets()[name.lower()]
