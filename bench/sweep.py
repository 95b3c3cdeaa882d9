"""Time block sizes and warps on this GPU, and write the Triton launch table: `python -m bench.sweep`."""

import itertools
import json
from statistics import geometric_mean

import torch
from valid_ext.triton_kernels import launch

import valid_ext
from bench.cases import BF16, F32, Case
from bench.measure import DEVICE, REHEARSAL, RESULTS, graphed, hardware, rotation, save, seconds
from valid_ext import triton_kernels

# Each thread takes 8 to 32 logits.
CHOICES = [
    (b, w) for b, w in itertools.product((1024, 2048, 4096, 8192), (2, 4, 8, 16)) if 8 <= b // (32 * w) <= 32
]


def microseconds(copies: list) -> float:
    def each_copy() -> None:
        for inputs in copies:
            torch.ops.valid.contrast(*inputs)

    replay = graphed(each_copy)
    return 1e6 * min(seconds(replay) for _ in range(1 if REHEARSAL else 10)) / len(copies)


def main() -> None:
    if valid_ext.backend(DEVICE) != "triton":
        raise SystemExit("The sweep needs a GPU with Triton.")
    rows = []
    for dtype in (BF16, F32):
        for entry, vocab in zip(
            launch.TABLE["launches"][str(dtype.itemsize)], (32_064, 152_064), strict=True
        ):
            shapes = [(1, 1, vocab // 100)] if REHEARSAL else [(batch, 7, vocab) for batch in (1, 16, 256)]
            inputs = [rotation(Case(*shape, dtype).inputs(DEVICE)) for shape in shapes]
            timings = {}
            for block, warps in CHOICES[:2] if REHEARSAL else CHOICES:
                entry.update(block=block, warps=warps)
                triton_kernels.plan_for.cache_clear()
                timings[block, warps] = times = [microseconds(copies) for copies in inputs]
                rows.append([dtype, vocab, block, warps, " / ".join(f"{time:.1f}" for time in times)])
            entry["block"], entry["warps"] = min(timings, key=lambda choice: geometric_mean(timings[choice]))
    by_programs = {}
    for programs in (256, 1024) if REHEARSAL else (128, 256, 512, 1024, 2048, 4096):
        launch.TABLE["finish_programs"] = programs
        triton_kernels.plan_for.cache_clear()
        by_programs[programs] = geometric_mean(microseconds(copies) for copies in inputs)
    launch.TABLE["finish_programs"] = min(by_programs, key=by_programs.__getitem__)
    note = "Programs in the second launch, and us: " + ", ".join(
        f"{n} {us:.1f}" for n, us in by_programs.items()
    )
    save("sweep", ["dtype", "V", "block", "warps", "us in a graph, at batch 1 / 16 / 256"], rows, [note])
    target = RESULTS / launch.TABLE_FILE.name if REHEARSAL else launch.TABLE_FILE
    target.write_text(json.dumps(launch.TABLE | {"tuned_on": hardware()}, indent=2) + "\n")


if __name__ == "__main__":
    main()
