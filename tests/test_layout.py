"""The wheel has every package, imports point one way, and others' private names stand in one file."""

import ast
import tomllib

from tests.helpers import ROOT, run_python


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]
    folders = {path.parent.relative_to(ROOT) for path in (ROOT / "valid_ext").rglob("*.py")}
    assert {".".join(folder.parts) for folder in folders} | listed["package-dir"].keys() == set(
        listed["packages"]
    )


def test_methods_and_the_op_need_no_transformers():
    run_python(
        """
        import sys
        sys.modules["transformers"] = None
        import torch, valid_ext
        logits = torch.randn(1, 2, 9)
        assert valid_ext.parse_method("vcd").contrast(logits[:, 0], logits, 0).exp().sum().round() == 1
        assert {"apply", "DoLa", "Streams"} <= set(dir(valid_ext)) & set(valid_ext.__all__)
        """
    )


def test_private_names_of_other_libraries_stand_in_compat():
    folders = [ROOT / "valid_ext" / name for name in ("hf", "lmms", "methods", "vision")]
    files = [path for folder in folders for path in folder.rglob("*.py") if path.name != "compat.py"]
    nodes = [node for path in files for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {n.attr for n in attributes if isinstance(n.ctx, ast.Store) and ast.unparse(n.value) == "self"}
    private = {node.attr for node in attributes if node.attr[0] == "_" and not node.attr.endswith("__")}
    assert private and private - ours == set()
