import importlib.util
from types import SimpleNamespace

import pytest
import torch

import valid_ext
from tests.op import emulation
from valid_ext.op import backends, cpp


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    if metafunc.config.getoption("--emulated"):
        names = [f"cpp-{machine}" for machine in emulation.MACHINES]
    else:
        names = [*(f"cpp-{isa}" for isa in cpp.KERNELS), "torch", "triton"]
    metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture(scope="session")
def emulated_kernel(tmp_path_factory):
    return lambda machine: emulation.kernel(machine, tmp_path_factory.getbasetemp())


@pytest.fixture
def backend(request, monkeypatch, emulated_kernel):
    """Forces one back end and instruction set, and fails the test unless that one ran."""
    name, _, isa = request.param.partition("-")
    if name == "triton" and not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")
    device = "cuda" if name != "cpp" and torch.cuda.is_available() else "cpu"
    monkeypatch.setenv("VALID_BACKEND", name)
    backends.chosen.clear()
    assert valid_ext.backend(device) == name

    emulated = isa in emulation.MACHINES
    module = backends.select(torch.device(device))
    real, calls = module.run, []
    if isa:
        monkeypatch.setattr(cpp, "kernel", emulated_kernel(isa) if emulated else cpp.KERNELS[isa])

    def spy(*arguments):
        calls.append([a.data_ptr() for a in arguments if isinstance(a, torch.Tensor)])
        return real(*arguments)

    monkeypatch.setattr(module, "run", spy)
    yield SimpleNamespace(
        name=name,
        device=device,
        calls=calls,
        emulated=emulated,
        slow=emulated or (name, device) == ("triton", "cpu"),
    )
    backends.chosen.clear()
    assert calls, f"{request.param} never ran"
