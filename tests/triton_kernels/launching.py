"""Triton's real compiler and launcher for an H100, over a driver that only records.

Import it in a process of its own: the op then sends CPU tensors that way.
"""

import ctypes
import os
import re
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from triton.backends.nvidia import driver

from valid_ext import triton_kernels
from valid_ext.op import backends

STREAM = 0x5EED
_FORMATS = {"u64": "Q", "u32": "i", "f32": "f"}


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, int]
    stream: int
    parameters: list  # decoded by the types that the kernel's PTX declares


launches = []
_declared = {}


def _build(folder):
    """The functions that libcuda.c leaves out succeed and do nothing."""
    nvidia = Path(driver.__file__).parent
    source = Path(__file__).with_name("libcuda.c")
    called = set(
        re.findall(r"\b(cu[A-Z]\w+)\(", (nvidia / "driver.c").read_text() + Path(driver.__file__).read_text())
    )
    rest = folder / "rest.c"
    rest.write_text(
        "".join(f"__attribute__((weak)) int {n}{v}() {{ return 0; }}\n" for n in called for v in ("", "_v2"))
    )
    library = folder / "libcuda.so.1"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{nvidia / 'include'}"]
    subprocess.run(["cc", *flags, source, rest, "-o", library], check=True)
    (folder / "libcuda.so").symlink_to(library)
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


@ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, *[ctypes.c_uint] * 3, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
)
def _record(kernel, x, y, threads, stream, parameters):
    name, formats = _declared[kernel]
    values = [
        struct.unpack(f, ctypes.string_at(parameters[i], struct.calcsize(f)))[0]
        for i, f in enumerate(formats)
    ]
    launches.append(Launch(name, (x, y), stream, values[:-2]))  # Triton adds two scratch pointers of its own


def _loaded(module, function, name, files, digest):
    types = re.findall(rf"\.param \.(\w+).* {name}_param_", Path(files[f"{name}.ptx"]).read_text())
    _declared[function] = name, [_FORMATS[each] for each in types]


def pointer_queries():
    return ctypes.c_int.in_dll(_library, "pointer_queries").value


def stop_recording():
    """Launches then cost the host only what Triton and the op spend."""
    ctypes.c_void_p.in_dll(_library, "on_launch").value = ctypes.cast(
        _library.cuCtxSetCurrent, ctypes.c_void_p
    ).value


_folder = tempfile.TemporaryDirectory()
_library = _build(Path(_folder.name))
os.environ["TRITON_LIBCUDA_PATH"] = _folder.name
ctypes.c_void_p.in_dll(_library, "on_launch").value = ctypes.cast(_record, ctypes.c_void_p).value
triton.knobs.runtime.kernel_load_end_hook.add(_loaded)
_driver = driver.CudaDriver()
vars(_driver).update(
    get_current_device=lambda: 0, get_current_stream=lambda _: STREAM, get_device_capability=lambda _: (9, 0)
)
triton.runtime.driver.set_active(_driver)
backends.chosen[torch.device("cpu")] = triton_kernels
