"""A digest of the code behind a user's method, so that answers from before an edit are not taken for new."""

import ast
import hashlib
import inspect
import sys


def code_digest(kind: type) -> str | None:
    """Of the class and of whatever it uses from its own file. None if there is no file, as in a notebook.

    Comments, layout and the file's other definitions change nothing.
    """
    try:
        statements = ast.parse(inspect.getsource(sys.modules[kind.__module__])).body
    except (KeyError, OSError, TypeError):
        return None
    wanted, known = {kind.__qualname__.partition(".")[0]}, set[str]()
    while not wanted <= known:
        known |= wanted
        used = [statement for statement in statements if _defined(statement) & known]
        wanted = {name for statement in used for name in _names(statement, ast.Load)}
    return hashlib.sha256("\n".join(map(ast.unparse, used)).encode()).hexdigest()[:16]


def _defined(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        return {statement.name}
    return _names(statement, ast.Store)


def _names(statement: ast.stmt, use: type[ast.expr_context]) -> set[str]:
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and type(node.ctx) is use}
