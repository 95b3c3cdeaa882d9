"""Without the extra `vlm`, each way in says that it is needed."""

from tests.helpers import run_python


def test_each_way_in_names_the_missing_extra():
    run_python(
        """
        import runpy, sys, pytest, torch
        sys.modules.update(dict.fromkeys(["click", "numpy", "transformers"]))
        import valid_ext.evaluation
        for error, way_in in [
            (ModuleNotFoundError, lambda: valid_ext.generate),
            (ModuleNotFoundError, lambda: valid_ext.evaluation.load),
            (SystemExit, lambda: runpy.run_module("valid_ext")),
        ]:
            with pytest.raises(error, match=r"needs the extra: valid-ext\\[vlm\\]"):
                way_in()
        """
    )
