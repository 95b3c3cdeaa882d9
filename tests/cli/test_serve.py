"""What `valid serve` and a request's method do before vLLM is involved. tests/vllm has the rest."""

import re
import sys
import tomllib
from types import SimpleNamespace

import pytest

import valid_ext.vllm
from tests.cli.test_docs import SERVING, commands
from tests.helpers import ROOT
from valid_ext import VCD, VaLiD
from valid_ext.errors import InputError
from valid_ext.vllm.settings import MAX_STREAMS, requested_method


@pytest.fixture
def installed(monkeypatch):
    def install(version):
        def find(name):
            if version is None:
                raise valid_ext.vllm.metadata.PackageNotFoundError(name)
            return version

        missing = valid_ext.vllm.metadata.PackageNotFoundError
        monkeypatch.setattr(
            valid_ext.vllm, "metadata", SimpleNamespace(version=find, PackageNotFoundError=missing)
        )

    return install


@pytest.mark.parametrize(
    ("version", "message"),
    [(None, "needs the extra valid-ext[vllm]"), ("0.37.0", "needs vLLM 0.36, not 0.37.0")],
)
def test_it_needs_the_vllm_that_is_tested(valid, installed, version, message):
    installed(version)
    assert message in valid("serve", "model", fails=True)


def test_the_extra_and_the_tests_have_that_version():
    major, minor = valid_ext.vllm.VLLM_VERSION.split(".")
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert f"vllm>={major}.{minor},<{major}.{int(minor) + 1}" in extras["vllm"]
    assert f"vllm_version={major}.{minor}." in (ROOT / "scripts/setup-vllm").read_text()


def test_other_options_pass_through_whole(valid, installed, monkeypatch):
    installed("0.36.2+cu130")
    calls, theirs = [], ["-tp", "2", "-cc.cudagraph_mode=NONE", "--port=1", "--kv-cache-dtype", "fp8"]
    monkeypatch.setitem(
        sys.modules, "valid_ext.vllm.server", SimpleNamespace(run=lambda *given: calls.append(given))
    )
    valid("serve", "model", *theirs[:2], "--method", "vcd", "--alpha", "2", *theirs[2:])
    assert calls == [(("model", *theirs), VCD(alpha=2), MAX_STREAMS)]
    valid(*commands(SERVING)[0])
    assert calls[1][1] == VaLiD(alpha=0.5)


@pytest.mark.parametrize("name", ["Verify", "DoLa", "DeCo", "ICD", "RITUAL"])
def test_a_method_that_is_not_served_is_refused_by_name(valid, name):
    assert f"{name} is not supported on vLLM" in valid("serve", "model", "--method", name.lower(), fails=True)


def test_a_subclass_is_not_taken_for_a_built_in_method(installed):
    installed("0.36.0")
    mine = type("Mine", (VCD,), {})()
    for method in (mine, valid_ext.Chain(VaLiD(), mine)):
        with pytest.raises(InputError, match="Mine is not supported"):
            valid_ext.vllm.engine_args(method)


def test_a_request_names_its_method_or_none():
    assert requested_method({"valid_method": "valid(alpha=0.5)", "other": 1}) == VaLiD(alpha=0.5)
    assert requested_method({"other": 1}) is requested_method(None) is None


@pytest.mark.parametrize(
    ("extra_args", "message"),
    [
        ({"valid": 1}, "in one text"),
        ({"Valid_Method": "vcd"}, "in one text"),
        ({"valid_method": "valid", "valid_alpha": 2}, "in one text"),
        ({"valid_method": ["vcd"]}, "in one text"),
        ({"valid_method": ""}, "cannot read"),
        ({"valid_method": "valid\0"}, "cannot read"),
        ({"valid_method": "this:s"}, "would import code"),
        ({"valid_method": "valid(alpha=[1, 2])"}, "not a list"),
        ({"valid_method": f"valid(k={2**64})"}, "too large"),
        ({"valid_method": f"valid(layers=[1], k={2**64})+vcd"}, "too large"),
        ({"valid_method": "m3id(rate=1e999)"}, "too large"),
        ({"valid_method": f"m3id(offset={10**400})"}, "too large"),
        ({"valid_method": f"m3id(confidence={10**400})"}, "too large"),
        ({"valid_method": f"vcd(alpha=[{10**400}])"}, "too large"),
    ],
)
def test_a_request_s_bad_method_never_reaches_a_worker(extra_args, message):
    with pytest.raises(InputError, match=re.escape(message)):
        requested_method(extra_args)
