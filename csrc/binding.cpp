// valid_ext._C. It takes addresses and strides, not tensors, so that one build serves every torch.
// valid_ext/op/cpp.py is its only caller and vouches for the arguments.
#include <pybind11/pybind11.h>

#include "dispatch.h"

namespace py = pybind11;

namespace {

template <class T>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  using valid::Dtype;
  py::dict kernels;
  for (const auto& set : valid::usable_instruction_sets()) {
    kernels[set.name] = py::cpp_function(
        [run = set.run](int64_t rows, int64_t vocab, int layers, uintptr_t logits, int logits_dtype,
                        int64_t logits_stride, uintptr_t layer_logits, int layer_dtype, int64_t row_stride,
                        int64_t layer_stride, int k, double alpha, double beta, uintptr_t settings,
                        bool logit_space, bool renormalize, uintptr_t result, uintptr_t entropy,
                        uintptr_t weight, uintptr_t contested, int threads) {
          if (!run({rows, vocab, layers, at<void>(logits), Dtype(logits_dtype), logits_stride,
                    at<void>(layer_logits), Dtype(layer_dtype), row_stride, layer_stride, k, alpha, beta,
                    at<float>(settings), logit_space, renormalize, at<float>(result), at<float>(entropy),
                    at<float>(weight), at<bool>(contested), threads}))
            throw std::bad_alloc();
        },
        py::call_guard<py::gil_scoped_release>());
  }
  module.attr("kernels") = kernels;  // by instruction set, fastest first
}
