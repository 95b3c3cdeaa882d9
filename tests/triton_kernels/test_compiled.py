"""What can be known of the GPU code without a GPU."""

import itertools
import json

import pytest
import torch

from tests.helpers import run_python
from tests.op.reference import peaked
from valid_ext.op import backends

kernels = pytest.importorskip("valid_ext.triton_kernels", reason="needs Triton")


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_kernels_compile_with_wide_loads_and_no_spills(target):
    code = f"import sys; sys.argv[1:] = [{target!r}]; import tests.triton_kernels.inspect_compiled"
    found = json.loads(run_python(code, TRITON_INTERPRET=None).stdout)
    assert len({row["kernel"] for row in found}) == 4
    assert [row for row in found if row["spilled"]] == []
    assert [row for row in found if row["aligned"] and not row["wide_loads"]] == []


def test_batch_and_settings_need_no_new_kernel(monkeypatch):
    made = []

    def launcher(variant, device):
        made.append(variant)
        return lambda *arguments: None

    monkeypatch.setattr(kernels.Variant, "launcher", launcher)
    monkeypatch.setattr(kernels, "plan", kernels.functools.cache(kernels.plan.__wrapped__))
    monkeypatch.setattr("valid_ext.op.registration.select", lambda device: kernels)
    logits, layers = peaked(65, 20, 64)
    for batch, i in zip(range(1, 66), itertools.cycle(range(20))):
        torch.ops.valid.contrast(logits[:batch], layers[:batch], i + 1, i / 3, i / 19, "prob", bool(i % 2))
    assert len(made) == 3


def test_a_dtype_has_few_kernels_in_all():
    flags = [(False, True)] * 3
    calls = itertools.product([7, 32_064, 49_280, 152_064, 10**6], range(129), *flags)
    variants = {
        variant for call in calls for variant in kernels.variants(torch.bfloat16, torch.bfloat16, *call)
    }
    # For each row of the launch table, aligned or not: 1 first kernel, 12 second and 2 third.
    assert len(variants) <= 30 * len(kernels.launch.TABLE["launches"]["2"]) + 1


def test_cpu_tensors_need_the_interpreter():
    done = run_python(
        "import valid_ext; valid_ext.backend('cpu')",
        check=False,
        VALID_BACKEND="triton",
        TRITON_INTERPRET=None,
    )
    assert "TRITON_INTERPRET=1" in done.stderr
    assert done.returncode


@pytest.mark.gpu
def test_a_gpu_gets_triton():
    assert backends.backend("cuda") == "triton"
