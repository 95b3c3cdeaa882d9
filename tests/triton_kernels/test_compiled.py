"""What can be known of the GPU code without a GPU."""

import itertools
import json

import pytest
import torch

from tests.helpers import run_python
from tests.op.reference import assert_same, peaked
from valid_ext.op import backends

kernels = pytest.importorskip("valid_ext.triton_kernels", reason="needs Triton")


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_kernels_compile_with_wide_loads_and_no_spills_or_float64(target):
    code = f"import sys; sys.argv[1:] = [{target!r}]; import tests.triton_kernels.inspect_compiled"
    found = json.loads(run_python(code, TRITON_INTERPRET=None).stdout)
    assert len({row["kernel"] for row in found}) == 3
    assert [row for row in found if row["spilled"] or row["float64"]] == []
    assert [row for row in found if row["aligned"] and not row["wide_loads"]] == []


def test_batch_and_settings_need_no_new_kernel(monkeypatch):
    made = set()

    def launcher(variant, device):
        made.add(variant)
        return lambda *arguments: None

    monkeypatch.setattr(kernels.launch.Variant, "launcher", launcher)
    monkeypatch.setattr(kernels, "plan_for", kernels.plan_for.__wrapped__)
    monkeypatch.setitem(backends.chosen, torch.device("cpu"), kernels)
    logits, layers = peaked(65, 20, 64)
    for batch, i in zip(range(1, 66), itertools.cycle(range(20))):
        arguments = i + 1, i / 3, i / 19, "prob", bool(i % 2)
        torch.ops.valid.contrast(logits[:batch], layers[:batch], *arguments)
        torch.ops.valid.contrast_stats(logits[:batch], layers[:batch], *arguments)
        torch.ops.valid.sample(logits[:batch], layers[:batch], None, *arguments, i / 7)
    assert len(made) == 2


def test_a_dtype_has_few_kernels_in_all():
    calls = itertools.product([7, 32_064, 49_280, 152_064, 262_208], range(129), (False, True), (False, True))
    dtypes, none_given = (torch.bfloat16,) * 2, (False,) * 5
    variants = {variant for call in calls for variant in kernels.plan.variants(dtypes, *call, none_given)}
    # For each row of the launch table, aligned or not: 1 first kernel and 6 second. And one for `contested`.
    assert len(variants) <= 14 * len(kernels.launch.TABLE["launches"]["2"]) + 1


@pytest.mark.parametrize("beta", [0.2, 0.0])
def test_the_number_of_programs_that_share_a_row_changes_no_bit(monkeypatch, beta):
    device = torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu").device
    monkeypatch.setattr(kernels, "plan_for", kernels.plan_for.__wrapped__)
    monkeypatch.setitem(backends.chosen, device, kernels)
    logits, layers = peaked(2, 2, 9000, device=device)
    layers[1, 0, 0] = torch.nan
    outputs = []
    for programs in (1, 4, 1024):
        monkeypatch.setitem(kernels.launch.TABLE, "finish_programs", programs)
        token = torch.ops.valid.sample(logits, layers, logits.new_full((2,), 0.6), beta=beta)
        outputs.append((torch.ops.valid.contrast(logits, layers, beta=beta), *token))
    assert_same(outputs[:2], outputs[1:])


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
