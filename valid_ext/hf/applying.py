"""`apply`: makes a model's own `generate` decode with a method, for code that calls nothing else."""

from typing import Any, Self

from valid_ext.hf.generation import generate
from valid_ext.hf.wrappers import unwrap
from valid_ext.methods import Method
from valid_ext.methods.syntax import as_method
from valid_ext.vision.architecture import find_architecture


class _Generate:
    """Stands in for one model's `generate`. Of the methods applied and not undone, the last decides."""

    def __init__(self, model: Any) -> None:
        self.model, self.earlier = model, vars(model).get("generate")
        self.applied: list[Applied] = []

    def __call__(self, *positional: Any, **named: Any) -> Any:
        return generate(self.model, *positional, **self.applied[-1].options | named)


class Applied:
    """What `apply` returns. `undo`, or the end of a `with` block, gives the model its `generate` back."""

    def __init__(self, model: Any, options: dict[str, Any]) -> None:
        own = vars(model).get("generate")
        self.options, self._generate = options, own if isinstance(own, _Generate) else _Generate(model)
        self._generate.applied.append(self)
        vars(model)["generate"] = self._generate

    def undo(self) -> None:
        own = self._generate
        if self not in own.applied:
            return
        own.applied.remove(self)
        if not own.applied and vars(own.model).get("generate") is own:
            del vars(own.model)["generate"]
            if own.earlier is not None:
                vars(own.model)["generate"] = own.earlier

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def apply(model: Any, method: Method | str | None = None, **options: Any) -> Applied:
    """Make `model.generate` decode with `method`, until the result's `undo` or the end of its `with` block.

    `options` are those of `valid_ext.generate`, such as `processor` and `policy`. A call's own override them.
    """
    method = as_method(method)
    method.resolve(find_architecture(unwrap(model), options.get("tower")))  # refuses now, not at first use
    return Applied(model, {"method": method, **options})
