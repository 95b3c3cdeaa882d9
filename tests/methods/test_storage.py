"""What a run folder records of a method must tell it from every method that answers otherwise."""

import itertools

import pytest

from valid_ext import RITUAL, VCD, Method, Verify, parse_method
from valid_ext.methods.storage import describe

CODE = """
from dataclasses import dataclass
from valid_ext import Method, Reference

SCALE = 0.5

@dataclass(frozen=True)
class Dimmed(Reference):
    def change_pixels(self, pixels):
        return SCALE * pixels

@dataclass(frozen=True)
class Dim(Method):
    name: str = "dim"

    def references(self):
        return (Dimmed(),)
"""


@pytest.fixture
def described(tmp_path, monkeypatch):
    numbers = itertools.count()

    def of(code):
        module = f"{tmp_path.name}_{next(numbers)}"
        (tmp_path / f"{module}.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path)  # which makes Python list the folder again
        found = describe(Verify(parse_method(f"{module}:Dim", allow_import=True)))["method"]
        assert found.pop("name") == f"{module}:Dim"
        return found

    return of


def test_an_edit_that_the_method_uses_changes_its_record(described):
    first = described(CODE)
    assert first["name_"] == "dim"
    for old, new in ("0.5", "0.25"), ("SCALE *", "SCALE +"), ("(Dimmed(),)", "()"):
        assert described(CODE.replace(old, new)) != first
    more = CODE.replace("Method, Reference", "Exit, Method, Reference").replace("0.5", "0.5  # half")
    assert described(f"{more}\nclass Other(Method):\n    layer = Exit(1)\n") == first


def test_a_class_with_no_file_is_still_recorded():
    kind = type("Typed", (Method,), {"__module__": "notebook"})
    assert describe(kind()) == {"name": "notebook:Typed", "code_digest": None}


def test_a_seed_that_is_spelt_out_counts_beside_a_commands():
    assert [VCD().seeded(2).seed, VCD(seed=3).seeded(0).seed, RITUAL(seed=3).seeded(2).seed] == [2, 3, 5]
