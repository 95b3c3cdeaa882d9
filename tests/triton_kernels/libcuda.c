// Enough of NVIDIA's driver for Triton to load a kernel and launch it. Nothing runs: each launch goes to a callback.
#include <cuda.h>

void (*on_launch)(const char* kernel, unsigned x, unsigned y, unsigned threads, void* stream, void** parameters);
int pointer_queries;

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void** parameters, void** extra) {
  on_launch((const char*)kernel, config->gridDimX, config->gridDimY, config->blockDimX, config->hStream, parameters);
  return CUDA_SUCCESS;
}

// A kernel's handle is its name.
CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule module, const char* name) {
  *kernel = (CUfunction)__builtin_strdup(name);
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  ++pointer_queries;
  return CUDA_ERROR_INVALID_VALUE;
}

#define ANSWER(function, type, value, ...) \
  CUresult function(type* answer, ##__VA_ARGS__) { return *answer = (type)(value), CUDA_SUCCESS; }

ANSWER(cuCtxGetCurrent, CUcontext, 1)
ANSWER(cuCtxGetDevice, CUdevice, 0)
ANSWER(cuDeviceGet, CUdevice, 0, int ordinal)
ANSWER(cuDeviceGetAttribute, int, 48 << 10, CUdevice_attribute attribute, CUdevice device)
ANSWER(cuFuncGetAttribute, int, attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0,
       CUfunction_attribute attribute, CUfunction kernel)
ANSWER(cuModuleLoadData, CUmodule, 1, const void* image)
