"""What the Triton path costs the host, through the real launcher and with no GPU: `python -m bench.host`."""

import timeit
from importlib.metadata import version

import torch

from bench.cases import BF16, Case
from bench.measure import save
from tests.triton_kernels import launching


def main() -> None:
    ops = torch.ops.valid
    (logits, layers), uniform = Case(1, 7, 32_064, BF16).inputs("cpu"), torch.rand(1)
    calls = {
        "contrast": lambda: ops.contrast(logits, layers),
        "sample, greedy": lambda: ops.sample(logits, layers),
        "sample, drawing": lambda: ops.sample(logits, layers, uniform),
        "contested": lambda: ops.contested(logits),
    }
    counts = {}
    for name, call in calls.items():
        launching.launches.clear()
        call()
        counts[name] = len(launching.launches)
    launching.stop_recording()
    times = {name: min(timeit.repeat(call, number=1000, repeat=20)) * 1e3 for name, call in calls.items()}
    note = f"Triton {version('triton')}, over a driver that returns at once. A real one adds to each launch."
    save(
        "host",
        ["op", "launches", "us"],
        [[name, counts[name], f"{times[name]:.1f}"] for name in calls],
        [note],
    )


if __name__ == "__main__":
    main()
