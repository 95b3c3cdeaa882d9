"""Runs the C++ kernel on other processors, under qemu-user, behind the binding's own signature."""

import ctypes
import functools
import runpy
import struct
import subprocess
from pathlib import Path

from tests.helpers import ROOT

# Architecture, processor, and the instruction set that dispatch must choose there.
MACHINES = {
    "arm": ("aarch64", "cortex-a72", "neon"),
    "haswell": ("x86_64", "Haswell", "avx2"),
    "nehalem": ("x86_64", "Nehalem", "baseline"),
}


@functools.cache
def kernel(machine, folder):
    architecture, cpu, isa = MACHINES[machine]
    driver = folder / architecture / "driver"
    runpy.run_path(ROOT / "csrc/build.py")["build"](
        Path(__file__).with_name("driver.cpp"),
        driver,
        driver.parent,
        link_flags="-static",
        compiler=f"{architecture}-linux-gnu-g++",
        machine=architecture,
    )

    def run(job):
        blocks = list(_blocks(job))
        request = job + b"".join(
            struct.pack("2q", place, size) + ctypes.string_at(address, size)
            for place, address, size in blocks
        )
        command = [f"qemu-{architecture}", "-cpu", cpu, driver, isa]
        reply = subprocess.run(command, input=request, capture_output=True, check=True).stdout
        for _, address, size in blocks:
            ctypes.memmove(address, reply, size)
            reply = reply[size:]

    return run


def _blocks(job):
    """Each pointer's place in the packed job, its value, and the bytes that it reaches."""
    words = memoryview(job).cast("q")
    rows, vocab, layers, dtype, layer_dtype, stride, row_stride, layer_stride = words[:8]
    sizes = {i: 4 * ((rows - 1) * words[i + 1] + (layers if i == 22 else 1)) for i in range(14, 24, 2)}
    stack = [
        ((rows - 1) * stride + vocab) * (2 if dtype else 4),
        ((rows - 1) * row_stride + (layers - 1) * layer_stride + vocab) * (2 if layer_dtype else 4),
    ]
    outputs = [rows * size for size in (4 * vocab, 4 * layers, 4 * layers, 8, 4, 1)]
    sizes |= dict(enumerate(stack + outputs, 25))
    return ((8 * i, words[i], size) for i, size in sizes.items() if words[i])
