import os

import pytest
import torch

import valid_ext

# Before Triton is first imported: without a GPU its kernels run in the interpreter.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
torch.backends.cudnn.allow_tf32 = False  # tests compare batches with single rows
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption(
        "--emulated",
        action="store_true",
        help="run the op's tests on NEON and on older x86 processors, under qemu-user",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu(count=1): needs this many GPUs")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        count = mark.kwargs.get("count", 1)
        if torch.cuda.device_count() < count:
            pytest.skip("needs a GPU" if count == 1 else f"needs {count} GPUs")


@pytest.fixture(scope="session")
def smolvlm():
    """A real model, downloaded on first use."""
    from valid_ext.hf.pipeline import Pipeline

    if os.environ.get("HF_HUB_OFFLINE") == "1":
        pytest.skip("needs the Hugging Face hub")
    return Pipeline.load("HuggingFaceTB/SmolVLM-256M-Instruct", image_splitting=False)


@pytest.fixture(scope="session")
def astronaut():
    import skimage.data
    from PIL import Image

    return Image.fromarray(skimage.data.astronaut())


@pytest.fixture(scope="session")
def real_logits(smolvlm, astronaut):
    """Twelve steps of a caption, as a batch with the least certain first."""
    streams = smolvlm.streams(
        valid_ext.VaLiD([6, 9, 11], paper=True), [astronaut], ["Describe this image."], policy="joint"
    )
    steps = [streams.step()]
    while len(steps) < 12:
        steps.append(streams.step(steps[-1][0].argmax(-1)))
    steps.sort(key=lambda step: step[0].softmax(-1).max())
    return tuple(torch.cat(parts) for parts in zip(*steps, strict=True))
