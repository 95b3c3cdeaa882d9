"""Compiles kernels for a GPU that need not be there, and prints what is in them as JSON.

A script, since a process that has chosen Triton's interpreter cannot compile.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from valid_ext.triton_kernels.plan import variants

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
NONE, SETTINGS, WEIGHT = (False,) * 5, (True,) * 4 + (False,), (False,) * 4 + (True,)
# Dtypes, V, L, aligned, logit space, and which values come for each row.
CALLS = [
    ((BF16, BF16), 152_064, 7, True, False, NONE),
    ((F32, F32), 32_064, 24, True, True, SETTINGS),
    ((F32, F16), 50_257, 128, False, True, WEIGHT),
    ((BF16, BF16), 152_064, 0, True, False, NONE),
]


def describe(variant, call, target):
    compiled = variant.compile(target)
    if target.backend == "hip":
        code = compiled.asm["amdgcn"]
        wide, spilled = "load_dwordx4" in code, int(re.search(r"vgpr_spill_count:\s*(\d+)", code)[1])
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            usage = subprocess.check_output(
                [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
            )
        wide = bool(re.search(r"ld\.global[.\w:]*\.v4\.b32", compiled.asm["ptx"]))
        spilled = sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", usage)))
    return {
        "kernel": compiled.name,
        "aligned": call[3] and compiled.name != "contested_kernel",
        "wide_loads": wide,
        "spilled": spilled,
        "float64": call[5] != SETTINGS and "f64" in compiled.asm["ttir"],
    }


name = sys.argv[1]
target = GPUTarget("cuda", int(name[3:]), 32) if name.startswith("sm_") else GPUTarget("hip", name, 64)
print(json.dumps([describe(variant, call, target) for call in CALLS for variant in variants(*call)]))
