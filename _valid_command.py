"""Entry point of the `valid` command.

`valid_ext/__init__.py` loads torch, to register the op. Help and scoring need no torch and start in a
fraction of its import time. So here that file runs only once one of its names is used, as by a user's method.
"""

import importlib.util
import sys
from typing import Any


def _defer_package(name: str) -> None:
    spec: Any = importlib.util.find_spec(name)
    package = sys.modules[name] = importlib.util.module_from_spec(spec)

    def load(attribute: str) -> Any:
        if (
            not importlib.util.find_spec(f"{name}.{attribute}") and attribute[:2] != "__"
        ) or attribute == "__all__":
            del vars(package)["__getattr__"]
            spec.loader.exec_module(package)
            return getattr(package, attribute)
        raise AttributeError(attribute)  # a submodule is then imported as usual

    vars(package)["__getattr__"] = load


def main() -> None:
    if "valid_ext" not in sys.modules:
        _defer_package("valid_ext")
    try:
        from valid_ext.cli import main as run

        run()
    except ModuleNotFoundError as error:
        raise SystemExit(f"Error: {error}. The `valid` command needs the extra: valid-ext[vlm]") from None
