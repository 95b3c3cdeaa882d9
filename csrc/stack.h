// Where one row's logits are. Stream 0 is the base, and stream i is candidate i - 1.
#pragma once

#include "moments.h"

namespace valid {
namespace {

struct Stack {
  const Job& job;
  int64_t row;

  static int64_t chunks(const Job& job) { return (job.vocab + kChunk - 1) / kChunk; }

  Dtype dtype(int stream) const { return stream ? job.layer_dtype : job.logits_dtype; }

  float minimum(int stream) const {
    return with_type(dtype(stream), [](auto type) { return type.kMinimum; });
  }

  const char* logits(int stream) const {
    const int64_t start = stream ? row * job.row_stride + (stream - 1) * job.layer_stride : row * job.logits_stride;
    const int width = dtype(stream) == Dtype::kFloat32 ? 4 : 2;
    return static_cast<const char*>(stream ? job.layer_logits : job.logits) + start * width;
  }

  template <class F>
  VALID_INLINE auto with_base_chunk(int64_t c, F f) const {
    return with_type(dtype(0), [&](auto type) { return f(Chunk<decltype(type)>(logits(0), job.vocab, c)); });
  }

  double setting(PerRow own, double shared) const { return own.data ? own.data[row * own.step] : shared; }
};

}  // namespace
}  // namespace valid
