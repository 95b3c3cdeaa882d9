// How much each candidate counts.
#pragma once

#include "moments.h"

namespace valid {
namespace {

// The softmax of the k highest entropies, 0 for the others, and all NaN if one entropy is.
inline void weigh_by_entropy(const Job& job, const Softmax* candidates, double* weight) {
  const int layers = int(job.layers);
  float highest = 0;
  for (int i = 0; i < layers; ++i) highest = larger(highest, candidates[i].entropy);
  double total = 0;
  for (int i = 0; i < layers; ++i) {
    const float entropy = candidates[i].entropy;
    int rank = 0;  // 0 for a NaN, which so reaches the total
    for (int j = 0; j < layers; ++j) rank += j < i ? candidates[j].entropy >= entropy : candidates[j].entropy > entropy;
    const double share = exp(double(entropy) - highest);
    weight[i] = rank < job.k ? share : 0;
    total += job.renormalize ? weight[i] : share;
  }
  for (int i = 0; i < layers; ++i) weight[i] /= total;
}

}  // namespace
}  // namespace valid
