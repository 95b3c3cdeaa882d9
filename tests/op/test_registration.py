"""Argument checks, the choice of back end, and torch's compilers."""

import math

import pytest
import torch

from tests.helpers import run_python
from tests.op.reference import assert_same, peaked
from tests.op.step import Step

ops = torch.ops.valid
BASE, LAYERS, ONE = torch.zeros(2, 5), torch.zeros(2, 3, 5), torch.ones(())


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logits": BASE.double()}, "^logits must be float32, bfloat16 or float16"),
        ({"layer_logits": LAYERS.long()}, "^layer_logits must be float32"),
        ({"logits": ONE}, r"^logits must have shape \[..., V\]"),
        ({"logits": BASE[:, :0], "layer_logits": LAYERS[..., :0]}, "V >= 1"),
        ({"layer_logits": BASE}, "^layer_logits must have shape"),
        ({"layer_logits": LAYERS[:1]}, "^layer_logits must have shape"),
        ({"layer_logits": LAYERS[..., :4]}, "^layer_logits must have shape"),
        ({"logits": BASE[0], "layer_logits": BASE[0]}, "^layer_logits must have shape"),
        ({"layer_logits": LAYERS[:, :0]}, "1 to 128 layers"),
        ({"layer_logits": torch.zeros(2, 129, 5)}, "1 to 128 layers"),
        ({"k": 0}, "^k must be at least 1"),
        *[({"alpha": alpha}, "^alpha must be above -1") for alpha in (-1.0, 1.1e6, math.nan)],
        *[({"beta": beta}, r"^beta must be in \[0, 1\]") for beta in (-0.1, 1.1, math.nan)],
        ({"space": "log"}, '^space must be "prob" or "logit"'),
        ({"k": 1, "alpha": ONE.double(), "beta": ONE}, "^alpha must be a float32 tensor"),
        ({"k": 1, "alpha": ONE, "beta": torch.ones(3)}, r"^beta must be 0-d or of shape \[2\]"),
    ],
)
def test_bad_arguments_are_named(changes, message, device):
    arguments = {"logits": BASE, "layer_logits": LAYERS, **changes}
    arguments = {name: v.to(device) if isinstance(v, torch.Tensor) else v for name, v in arguments.items()}
    with pytest.raises((TypeError, ValueError), match=message):
        (ops.contrast.per_row if torch.is_tensor(changes.get("alpha")) else ops.contrast)(**arguments)


def test_devices_must_agree_and_contested_checks_too():
    with pytest.raises(ValueError, match="layer_logits must be on the device of logits"):
        ops.contrast(BASE, LAYERS.to("meta"))
    with pytest.raises(ValueError, match="beta must be in"):
        ops.contested(BASE, 2.0)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        (ops.sample, {"uniform": torch.zeros(2).double()}, "^uniform must be a float32 tensor"),
        (ops.sample, {"uniform": ONE}, r"^uniform must be of shape \[2\]"),
        *[(ops.sample, {"temperature": t}, "^temperature must be in") for t in (-1.0, math.inf, math.nan)],
        (ops.sample.per_row, {"temperature": torch.ones(3)}, "^temperature must be 0-d or of shape"),
        (ops.contrast.weighted, {"weight": torch.ones(3)}, r"^weight must be of shape \[2, 3\]"),
        (ops.contrast.weighted, {"weight": torch.ones(2, 3).half()}, "^weight must be a float32 tensor"),
        (ops.contrast.weighted, {"weight": torch.ones(2, 3), "alpha": -2.0}, "^alpha must be above -1"),
    ],
)
def test_the_relatives_name_bad_arguments(op, changes, message, device):
    arguments = {name: v.to(device) if isinstance(v, torch.Tensor) else v for name, v in changes.items()}
    with pytest.raises((TypeError, ValueError), match=message):
        op(BASE.to(device), LAYERS.to(device), **arguments)


@pytest.mark.parametrize("missing", [4, None], ids=["short", "freed"])
@pytest.mark.parametrize(
    "name", ["logits", "layer_logits", "uniform", "alpha", "beta", "temperature", "weight"]
)
@pytest.mark.parametrize("step", [1, 2])
def test_a_view_that_its_storage_cannot_hold_is_refused(name, missing, step):
    shapes = {"logits": (2, 5), "layer_logits": (2, 3, 5)}
    shapes |= (
        {"weight": (2, 3)}
        if name == "weight"
        else dict.fromkeys(["uniform", "alpha", "beta", "temperature"], (2,))
    )
    given = {n: torch.zeros(*s[:-1], step * s[-1])[..., step - 1 :: step] for n, s in shapes.items()}
    op = ops.contrast.weighted if name == "weight" else ops.sample.per_row
    op(**given)
    storage = given[name].untyped_storage()
    storage.resize_(storage.nbytes() - missing if missing else 0)
    with pytest.raises(ValueError, match=f"^{name} reaches past the end of its storage"):
        op(**given)


def test_the_schema():
    assert str(ops.contrast.default._schema).replace("0.20000000000000001", "0.2") == (
        "valid::contrast(Tensor logits, Tensor layer_logits, int k=5, float alpha=1., float beta=0.2, "
        'str space="prob", bool renormalize=True) -> Tensor'
    )


def test_opcheck(backend):
    logits, layers = peaked(2, 3, 40, device=backend.device)
    one = torch.ones(2, device=backend.device)
    torch.library.opcheck(
        ops.contrast.default, (logits.requires_grad_(), layers), {"beta": 0.0, "space": "logit"}
    )
    torch.library.opcheck(ops.sample.default, (logits, layers, one / 2))
    if not backend.slow:
        for op in (ops.contrast, ops.contrast_stats):
            torch.library.opcheck(op.per_row, (logits, layers, 2, one, one / 5))
        torch.library.opcheck(ops.contrast.weighted, (logits, layers, layers[..., 0].sigmoid()))
        torch.library.opcheck(ops.contrast_stats.default, (logits, layers))
        torch.library.opcheck(ops.sample.per_row, (logits, layers, one / 2), {"temperature": one})
        torch.library.opcheck(ops.contested.default, (logits,))
        torch.library.opcheck(ops.contested.per_row, (logits, one / 5))


def test_export_with_dynamic_shapes(backend):
    auto = torch.export.Dim.DYNAMIC
    shapes = ({0: auto, 1: auto}, {0: auto, 1: auto, 2: auto})
    program = torch.export.export(Step(), peaked(2, 3, 40, device=backend.device), dynamic_shapes=shapes)
    inputs = peaked(3, 4, 50, device=backend.device)
    assert_same(program.module()(*inputs), Step()(*inputs))


def test_fullgraph_as_the_first_call_of_a_process():
    run_python("""
        import torch, valid_ext
        from tests.op.reference import peaked
        from tests.op.step import Step
        torch._dynamo.config.error_on_recompile = True
        step = torch.compile(Step(), fullgraph=True, dynamic=True)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        for shape in (2, 3, 40), (5, 7, 1001):
            inputs = peaked(*shape, device=device)
            torch.testing.assert_close(step(*inputs), Step()(*inputs))
    """)


def test_the_op_needs_torch_alone_and_picks_the_kernel():
    run_python(
        """
        import sys, torch, valid_ext
        assert valid_ext.backend("cpu") == "cpp" and valid_ext.backend("mps") == "torch"
        assert not {"transformers", "matplotlib", "valid_ext.triton_kernels"} & set(sys.modules)
        """,
        PYTHONWARNINGS="error::RuntimeWarning",
    )


def test_a_missing_kernel_warns_once_with_the_cause():
    done = run_python(
        """
        import sys, torch, valid_ext
        sys.modules["valid_ext._C"] = sys.modules["triton"] = None
        for _ in range(2):
            assert torch.ops.valid.contrast(torch.zeros(2), torch.zeros(1, 2)).exp().tolist() == [0.5, 0.5]
        assert {valid_ext.backend(device) for device in ("cpu", "cpu:0", "cuda")} == {"torch"}
        """,
        PYTHONWARNINGS="always::RuntimeWarning",
    )
    assert done.stderr.count("cannot run on cpu: import of valid_ext._C") == 1
    assert done.stderr.count("triton back end cannot run on cuda") == 1


@pytest.mark.parametrize(
    ("forced", "device", "message"),
    [
        ("fast", "cpu", "allowed: triton, cpp, torch"),
        ("cpp", "cuda", "takes CPU tensors only"),
        ("triton", "mps", "the triton back end cannot run on mps"),
    ],
)
def test_a_forced_back_end_that_cannot_run_raises(monkeypatch, forced, device, message):
    from valid_ext.op import backends

    monkeypatch.setenv("VALID_BACKEND", forced)
    with pytest.raises((RuntimeError, ValueError), match=message):
        type(backends.chosen)()[torch.device(device)]
