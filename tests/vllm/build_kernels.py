"""Compiles the CPU kernels that the tests need from vLLM's `csrc` folder, into the installed vLLM.

vLLM's own build fetches oneDNN and takes most of an hour on two cores. This leaves out everything else, so an
op that is not built raises when it is called, and linear layers fall back to torch's.
"""

import importlib.util
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch.utils.cpp_extension import include_paths, library_paths

HEAD_SIZES = [64]  # of the language models under test
VECTORS = ["-O1", "-mavx2", "-mf16c"]
# Few units, since each spends most of its time on torch's headers. The bindings name oneDNN if they see AVX2.
UNITS = {
    "model": (["utils", "cpu_isa", "cpu_attn", "activation", "layernorm", "pos_encoding"], VECTORS),
    "bindings": (["torch_bindings"], ["-O0"]),
    "sampling": (["sampling_kernels"], VECTORS),
}
NOT_BUILT = 'extern "C" void not_built() { throw std::runtime_error("this vLLM was built without that op"); }'


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def compile_unit(sources, name):
    files, flags = UNITS[name]
    lines = [f'#include "cpu/{file}.cpp"' for file in files] + [NOT_BUILT] * (name == "bindings")
    (sources / f"{name}.cpp").write_text("\n".join(lines))
    folders = [sources, sources / "cpu", sysconfig.get_path("include"), *include_paths()]
    flags = [*flags, "-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED", "-DTORCH_EXTENSION_NAME=_C"]
    flags += ["-std=c++20", "-w", "-fPIC", "-fopenmp", *(f"-I{folder}" for folder in folders)]
    output_of("c++", *flags, "-c", sources / f"{name}.cpp", "-o", sources / f"{name}.o")
    return sources / f"{name}.o"


def main(sources):
    sys.path.insert(0, str(sources / "cpu"))
    dispatch = importlib.import_module("generate_cpu_attn_dispatch")
    dispatch.HEAD_DIMS_32, dispatch.HEAD_DIMS_16 = HEAD_SIZES, []
    dispatch.main()
    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(lambda name: compile_unit(sources, name), UNITS))

    library, torch_folder = sources / "_C.so", library_paths()[0]
    link = ["c++", "-shared", "-fopenmp", *objects, f"-L{torch_folder}", f"-Wl,-rpath,{torch_folder}"]
    link += ["-ltorch_cpu", "-lc10", "-o", library]
    output_of(*link)
    lines = output_of("ldd", "-r", library).splitlines()
    missing = {line.split()[2] for line in lines if line.startswith("undefined symbol: _Z")}
    output_of(*link, *(f"-Wl,--defsym={symbol}=not_built" for symbol in missing))
    package = Path(importlib.util.find_spec("vllm").origin).parent
    for name in ("_C", "_C_AVX2", "_C_AVX512"):  # vLLM loads the one that suits the processor
        shutil.copy(library, package / f"{name}.abi3.so")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
