"""Methods as text and as JSON."""

import json
import sys
from unittest.mock import ANY

import pytest

from valid_ext import M3ID, VCD, Chain, MaskOnly, VaLiD, load_settings, parse_method
from valid_ext.errors import InputError
from valid_ext.methods.storage import FORMAT, describe
from valid_ext.methods.syntax import parse_methods

OWN = """
from dataclasses import dataclass
import valid_ext

@dataclass(frozen=True)
class Wrap(valid_ext.Method):
    inner: valid_ext.Method
    note: str = ""
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    (tmp_path / "own_method.py").write_text(OWN)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("own_method", None)


@pytest.mark.parametrize(
    ("text", "method"),
    [
        ("vcd", VCD()),
        (" VaLiD( alpha = 0.5 ) ", VaLiD(alpha=0.5)),
        ("plain", MaskOnly(0.0)),
        ("paper(k=2)", VaLiD(k=2, paper=True)),
        ("valid([4, 6], space=logit, align=true)", VaLiD([4, 6], space="logit", align=True)),
        ("valid(space='logit')+vcd(alpha=-0.5)", Chain(VaLiD(space="logit"), VCD(-0.5))),
        ("chain(vcd, valid)", Chain(VCD(), VaLiD())),
    ],
)
def test_a_method_as_text(text, method):
    assert parse_method(text) == method


def test_a_list_names_each_method_by_its_text():
    assert parse_methods("valid, valid(layers=[1, 2], k=1),m3id,valid") == {
        "valid": VaLiD(),
        "valid(layers=[1,2],k=1)": VaLiD([1, 2], 1),
        "m3id": M3ID(),
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("vdc", "'vdc' is not one of chain, .*vcd"),
        ("vcd(alfa=1)", "alfa.*its settings are alpha, beta"),
        ("vcd(alpha=x)", "alpha must be a number"),
        ("vcd(seed=1.5)", "seed must be a whole number"),
        ("vcd(beta=2)", "beta must be in"),
        ("valid(layers=3)", "layers must be a list of whole numbers"),
        ("vcd,valid", "names 2 methods"),
        ("vcd" + " " * 2000, "at most 2000"),
        *((text, "cannot read") for text in ("", "()", "vcd(", "vcd(alpha=1/2)", "a.b()", "vcd(**{})", "\0")),
    ],
)
def test_mistakes(text, message):
    with pytest.raises(InputError, match=message):
        parse_method(text)


@pytest.mark.usefixtures("own")
def test_code_is_imported_only_where_that_is_allowed(tmp_path):
    for text in ("own_method:Wrap(vcd)", "chain(own_method:Wrap, vcd)", "vcd(seed=own_method:Wrap)"):
        with pytest.raises(InputError, match="would import code"):
            parse_method(text)
    (path := tmp_path / "settings.json").write_text(
        json.dumps(FORMAT | {"method": {"name": "own_method:Wrap"}})
    )
    with pytest.raises(InputError, match="missing or unknown"):
        load_settings(path)
    assert "own_method" not in sys.modules

    method = parse_method("own_method:Wrap(vcd, note='a: b, c')", allow_import=True)
    assert describe(method.seeded(3)) == {
        "name": "own_method:Wrap",
        "inner": describe(VCD(seed=3)),
        "note": "a: b, c",
        "code_digest": ANY,
    }
    for text, message in (("own_method:dataclass", "no subclass"), ("own_nothing:Wrap", "cannot import")):
        with pytest.raises(InputError, match=message):
            parse_method(text, allow_import=True)
