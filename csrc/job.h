// One call of the op, as plain pointers and sizes: all that the binding and the kernel share.
// valid_ext/op/cpp.py packs it, so every field is 8 bytes wide and their order is fixed.
#pragma once

#include <cstdint>

namespace valid {

enum class Dtype : int64_t { kFloat32, kBfloat16, kFloat16 };

constexpr int kMaxLayers = 128;
constexpr double kMaxAlpha = 1e6;  // which also bounds the temperature and a given weight

// A value for each row, or none if `data` is null.
struct PerRow {
  const float* data;
  int64_t step;
};

// Strides count elements, and the vocabulary's is 1. Outputs are contiguous, and null if not wanted.
struct Job {
  int64_t rows, vocab, layers;
  Dtype logits_dtype, layer_dtype;
  int64_t logits_stride, row_stride, layer_stride;

  int64_t k;
  double alpha, beta, temperature;
  int64_t logit_space, renormalize;
  PerRow alphas, betas, temperatures, uniforms;
  PerRow weights;  // `layers` for each row

  int64_t threads;
  const void *logits, *layer_logits;

  float* result;             // [rows, vocab]
  float *entropy, *weight;   // [rows, layers], with `result`
  int64_t* token;            // [rows], in place of `result`
  float* log_prob;           // [rows], with `token`
  bool* contested;           // [rows], in place of all those and with no layers
};

// kernel.cpp is compiled once for each of these. False means that no scratch memory could be had.
bool run_avx512(const Job&);
bool run_avx2(const Job&);
bool run_neon(const Job&);
bool run_baseline(const Job&);

}  // namespace valid
