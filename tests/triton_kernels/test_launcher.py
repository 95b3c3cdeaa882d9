"""Triton's real launcher takes each kernel's arguments, and hands the driver the right values."""

import importlib.util
import math
import warnings

import pytest
import torch

from tests.helpers import run_python
from tests.op.reference import assert_parity, peaked

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("triton") or torch.version.hip, reason="needs Triton"
)
ops = torch.ops.valid


def _in_a_new_process(function):
    run_python(
        f"from {__name__} import {function.__name__} as run; run()",
        TRITON_INTERPRET=None,
        CUDA_VISIBLE_DEVICES="",
    )


def launch_every_kernel():
    from tests.triton_kernels import launching

    logits, layers = peaked(3, 4, 5000, torch.bfloat16)
    far = logits[:1].as_strided((1, 5000), (2**33, 1))
    table, weight, cut = torch.rand(3, 4), torch.rand(3, 4), pytest.approx(math.log(0.25))
    stack = [logits.data_ptr(), layers.data_ptr(), 5000, 5000, 20_000, 5000, 4]

    def launched(op, *arguments):
        launching.launches.clear()
        outputs = op(*arguments)
        assert {launch.stream for launch in launching.launches} == {launching.STREAM}
        return [
            t.data_ptr() for t in (outputs if isinstance(outputs, tuple) else [outputs])
        ], *launching.launches

    outputs, first, second = launched(ops.contrast_stats, logits, layers, 2, 1.5, 0.25, "prob", False)
    scratch = first.parameters[7]
    assert first[:2] == ("moments_kernel", (9, 5))
    assert first.parameters == [*stack, scratch, outputs[0], 12]
    assert second[:2] == ("finish_kernel", (3, 3))
    assert second.parameters == [*stack, 2, 1.5, cut, 1, 0, *outputs, scratch, scratch, scratch, 15]

    alpha, beta, temperature, uniform = table[:, 0], table[0, 1], table[:, 2], table[:, 3].clone()
    outputs, first, second = launched(
        ops.sample.per_row, logits, layers, uniform, 2, alpha, beta, "logit", True, temperature
    )
    own = [alpha.data_ptr(), 4, beta.data_ptr(), 0, temperature.data_ptr(), 4, uniform.data_ptr(), 1]
    assert second.parameters[12:20] == own
    assert second.parameters[-4:] == [*outputs, first.parameters[7], 3]

    _, first, second = launched(ops.contrast.weighted, logits, layers, weight)
    assert first.parameters[7:9] == second.parameters[12:14] == [weight.data_ptr(), 4]

    outputs, first, second = launched(ops.contested, far, 0.25)
    assert first.parameters[3] == 2**33
    assert (second.kernel, second.parameters) == ("contested_kernel", [first.parameters[7], *outputs, 3, cut])

    # A dense head gets a third launch to normalise it, but a draw from it needs none.
    assert len(launched(ops.contrast, logits, layers, 2, 1.0, 0.0)[1:]) == 3
    assert len(launched(ops.sample, logits, layers, None, 2, 1.0, 0.0)[1:]) == 2
    assert launching.pointer_queries() == 0


def fail_to_build_the_second_kernel():
    import triton

    import valid_ext
    from tests.triton_kernels import launching

    real = triton.compile
    triton.compile = lambda source, *rest: real(source, *rest) if source.name == "moments_kernel" else 1 / 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_parity(*peaked(3, 4, 5000, torch.bfloat16))
    (message,) = [str(each.message) for each in caught]
    assert "finish_kernel did not build. ZeroDivisionError" in message
    assert (valid_ext.backend("cpu"), launching.launches) == ("torch", [])


def test_the_driver_gets_each_kernels_arguments():
    _in_a_new_process(launch_every_kernel)


def test_any_kernel_that_fails_to_build_gives_way_to_the_fallback():
    _in_a_new_process(fail_to_build_the_second_kernel)
