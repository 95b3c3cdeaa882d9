"""Strides, batches and threads change no result."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.helpers import run_python
from tests.op.reference import assert_parity, assert_same, peaked

contrast = torch.ops.valid.contrast


def _inside(t, shape, index):
    """A view with t's values, in a larger tensor of NaN."""
    view = t.new_full(shape, torch.nan)[index]
    return view.copy_(t.view(view.shape)).view(t.shape)


VIEWS = {
    "last position": lambda t: _inside(t, (len(t), 3, *t.shape[1:]), (slice(None), -1)),
    "padded vocabulary": lambda t: _inside(t, (*t.shape[:-1], t.shape[-1] + 63), (..., slice(t.shape[-1]))),
    "layers first": lambda t: t.transpose(0, -2).contiguous().transpose(0, -2),
    "expanded": lambda t: t[:1].expand(t.shape),
    "odd offset": lambda t: _inside(t, (t.numel() + 1,), slice(1, None)),
    "step 2": lambda t: _inside(t, (*t.shape[:-1], t.shape[-1] * 2), (..., slice(None, None, 2))),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("view", VIEWS)
def test_views(backend, view, dtype):
    logits, layers = map(VIEWS[view], peaked(2, 3, 1000, dtype, device=backend.device))
    result = contrast(logits, layers)
    if view != "step 2":
        assert {logits.data_ptr(), layers.data_ptr()} <= set(backend.calls[0]), "an input was copied"
    torch.testing.assert_close(result, contrast(logits.contiguous(), layers.contiguous()))
    assert_parity(logits, layers)


def test_batch_dimensions_that_do_not_merge_are_not_copied(backend):
    logits, layers = peaked(6, 2, 50, device=backend.device)
    logits, layers = logits.view(2, 3, 50)[:, :2], layers.view(2, 3, 2, 50)[:, 1:]
    assert_parity(logits, layers)
    assert {logits[1].data_ptr(), layers[1].data_ptr()} <= set(backend.calls[1])
    own = torch.rand(3, 2, 2, generator=torch.Generator().manual_seed(0)).to(backend.device).unbind()
    apart, merged = (
        torch.ops.valid.sample.per_row(*stack, own[0], alpha=own[1].T, beta=own[2][0, 0])
        for stack in ((logits, layers), (logits.contiguous(), layers.contiguous()))
    )
    torch.testing.assert_close(apart, merged)


def test_a_row_past_two_to_the_31(backend):
    logits, layers = peaked(2, 2, 100, torch.bfloat16, device=backend.device)
    expected = contrast(logits, layers)
    if backend.emulated:
        pytest.skip("the emulator's input goes through a pipe")
    far = 2**31 + 64
    memory = torch.empty(far + 1000, dtype=torch.bfloat16, device=backend.device)  # barely touched
    for layer_strides in ((far, 100, 1), (100, far, 1)):
        far_logits = memory.as_strided((2, 100), (far, 1)).copy_(logits)
        far_layers = memory.as_strided((2, 2, 100), layer_strides, 200).copy_(layers)
        assert_same(contrast(far_logits, far_layers), expected)


@pytest.mark.parametrize(("beta", "space"), [(0.2, "prob"), (0.0, "logit")])
def test_a_row_does_not_depend_on_its_batch_or_the_threads(backend, beta, space):
    rows, vocab = (2, 5000) if backend.name == "triton" and backend.slow else (7, 33_001)
    logits, layers = peaked(rows, 3, vocab, device=backend.device)
    logits[0, 5] = 50
    uniform = torch.linspace(0.1, 0.9, rows, device=backend.device)

    def outputs(part):
        stack = logits[part], layers[part]
        return (
            contrast(*stack, 2, 1.0, beta, space),
            contrast.weighted(*stack, stack[1][..., 0].float().clamp(0, 1), 1.0, beta, space),
            *torch.ops.valid.sample(*stack, uniform[part], 2, 1.0, beta, space, temperature=3.0),
        )

    alone = [torch.cat(parts) for parts in zip(*(outputs(slice(i, i + 1)) for i in range(rows)), strict=True)]
    before = torch.get_num_threads()
    try:
        for threads in (1, 2, 3, 5, 16) if backend.name == "cpp" else (before,):
            torch.set_num_threads(threads)
            if backend.name == "torch":  # promises no bits
                torch.testing.assert_close(outputs(slice(None)), alone)
            else:
                assert_same(outputs(slice(None)), alone)
    finally:
        torch.set_num_threads(before)


def test_calls_from_several_python_threads():
    inputs = [peaked(1 + i % 3, 4, 20_000, seed=i) for i in range(6)]
    expected = [contrast(*pair) for pair in inputs]
    with ThreadPoolExecutor(
        4, initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),)
    ) as pool:
        for result, want in zip(
            pool.map(lambda pair: contrast(*pair), inputs * 20), expected * 20, strict=True
        ):
            assert_same(result, want)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_with_one_thread():
    run_python("""
        import os, signal, torch, valid_ext
        assert valid_ext.backend("cpu") == "cpp"
        torch.set_num_threads(2)
        x = torch.randn(4, 8, 40_000)
        expected = torch.ops.valid.contrast(x[:, 0], x)
        if not os.fork():
            signal.alarm(60)
            torch.set_num_threads(1)
            os._exit(int(not torch.equal(torch.ops.valid.contrast(x[:, 0], x), expected)))
        assert os.wait()[1] == 0
    """)


def test_a_decided_row_and_a_weight_of_0_read_no_candidate():
    run_python("""
        import ctypes, mmap, torch, valid_ext
        assert valid_ext.backend("cpu") == "cpp"
        layers = torch.frombuffer(mmap.mmap(-1, 4 * 8 * 40_960), dtype=torch.float32).view(1, 8, -1)
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(layers.data_ptr()), layers.nbytes, 0) == 0
        logits = torch.zeros(1, 40_960)
        logits[0, 9] = 5
        assert torch.ops.valid.contrast(logits, layers)[0, 9] == 0
        assert torch.ops.valid.sample(logits, layers)[0] == 9
        assert torch.ops.valid.contrast.weighted(logits, layers, torch.zeros(1, 8), beta=0.0).argmax() == 9
    """)
