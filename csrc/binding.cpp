// valid_ext._C. It takes addresses and strides, not tensors, so that one build serves every torch.
// valid_ext/op/cpp.py is its only caller and vouches for the arguments.
#include <pybind11/pybind11.h>

#include <cstring>
#include <string_view>

#include "dispatch.h"

namespace py = pybind11;

PYBIND11_MODULE(_C, module) {
  py::dict kernels;
  for (const auto& set : valid::usable_instruction_sets()) {
    kernels[set.name] = py::cpp_function([run = set.run](const py::bytes& bytes) {
      const std::string_view packed = bytes;
      valid::Job job;
      if (packed.size() != sizeof job) throw py::value_error("valid_ext._C is of another version: reinstall valid-ext");
      memcpy(&job, packed.data(), sizeof job);
      const py::gil_scoped_release released;
      if (!run(job)) throw std::bad_alloc();
    });
  }
  module.attr("kernels") = kernels;  // by instruction set, fastest first
}
