// The contrast itself, on the vectors of one chunk that hold a token of the head.
#pragma once

#include "moments.h"

namespace valid {
namespace {

// A token is in the head if its logit is above the dtype's minimum and `logit - top >= cut`.
struct Head {
  float top, cut, minimum;

  VALID_INLINE bool reaches(float x) const { return x > minimum && x - top >= cut; }
  // `logit - top`, and NaN for a masked logit, which then fails every comparison.
  VALID_INLINE Vec gap(Vec x) const { return x > minimum ? x - top : splat(kNan); }
  VALID_INLINE int count(Vec x) const { return count_at_least(gap(x), splat(cut)); }
};

constexpr double kUsualFloor = -100;  // of ln q, in logit space

struct Reference {
  const void* logits;
  Softmax softmax;
  double pull;  // alpha times its weight
};

// All that a contested row's contrast needs.
struct Rule {
  Head head;
  Softmax base{};
  double alpha;
  bool logit_space;
  int count = 0;
  Reference references[kMaxLayers];
};

// The vectors of a chunk that hold part of the head: a sparse head costs little, a dense one no more than a pass.
struct Active {
  int count = 0;
  int start[kChunk / kLanes];
  // First the base's `logit - top`, with NaN outside the head. Then the scores, as logarithms, with -inf there.
  Vec value[kChunk / kLanes];

  template <class T>
  VALID_INLINE void find(const Chunk<T>& base, const Head head) {
    int n = 0;
    for (int i = 0; i < base.size; i += kGroup) {
      const auto* group = base.group(i);
      Vec top = splat(T::kMinimum);
      VALID_UNROLL
      for (int j = 0; j < kUnroll; j += 2) {
        const Pair x = T::load_pair(group + j * kLanes);
        top = larger(top, larger(x.a, x.b));
      }
      if (!head.count(top)) continue;
      for (int j = 0; j < kUnroll; ++j) {
        const Vec x = T::load(group + j * kLanes), d = head.gap(x);
        start[n] = i + j * kLanes;
        value[n] = d >= head.cut ? larger(splat(Float32::kMinimum), d) : splat(kNan);
        n += head.count(x) > 0;
      }
    }
    count = n;
  }
};

// A chunk's scores sum to `mass`, and their logarithms are short by `offset`.
struct Total {
  double offset, mass;
};

// s = max(0, (1 + alpha) p - sum of pull * q)
template <class T>
Total prob_scores(const Rule& rule, Active& active, int64_t vocab, int64_t index) {
  const int n = active.count;
  Vec s[kChunk / kLanes];
  const float gain = float((1 + rule.alpha) / rule.base.mass);
  for (int a = 0; a < n; ++a) s[a] = gain * exp_or_zero(active.value[a]);
  for (int r = 0; r < rule.count; ++r) {
    const Reference& reference = rule.references[r];
    const Chunk<T> chunk(reference.logits, vocab, index);
    const float pull = float(reference.pull / reference.softmax.mass), top = reference.softmax.top;
    for (int a = 0; a < n; ++a) s[a] -= pull * exp_or_zero(chunk.at(active.start[a]) - top);
  }
  Sum mass;
  for (int a = 0; a < n; ++a) {
    const Vec in_head = active.value[a] <= 0 ? s[a] : Vec{};
    const auto kept = in_head >= 0x1p-126f;
    mass.add(kept ? in_head : Vec{});
    active.value[a] = kept ? ln(in_head) : splat(-kInf);
  }
  return {0, mass.value()};
}

// ln s = (1 + alpha) ln p - sum of pull * ln q, up to a constant. In double, as large terms cancel.
template <class T>
Total logit_scores(const Rule& rule, Active& active, int64_t vocab, int64_t index) {
  const int n = active.count;
  Wide u[kChunk / kLanes], floor[kChunk / kLanes];
  const Doubles usual_floor = kUsualFloor - Doubles{}, nothing = -double(kInf) - Doubles{};
  for (int a = 0; a < n; ++a) {
    const Wide gap = widen(active.value[a]);
    u[a] = {gap.low * (1 + rule.alpha), gap.high * (1 + rule.alpha)};
    floor[a] = {smaller(gap.low - rule.base.log_mass, usual_floor), smaller(gap.high - rule.base.log_mass, usual_floor)};
  }
  for (int r = 0; r < rule.count; ++r) {
    const Reference& reference = rule.references[r];
    const Chunk<T> chunk(reference.logits, vocab, index);
    const double pull = reference.pull, norm = reference.softmax.top + reference.softmax.log_mass;
    for (int a = 0; a < n; ++a) {
      const Vec raw = chunk.at(active.start[a]);
      const Wide x = widen(raw > T::kMinimum ? raw : splat(-kInf));
      u[a].low -= pull * larger(x.low - norm, floor[a].low);
      u[a].high -= pull * larger(x.high - norm, floor[a].high);
    }
  }
  Doubles tops = nothing;
  for (int a = 0; a < n; ++a) tops = larger(larger(u[a].low, larger(u[a].high, nothing)), tops);  // drops NaN
  const double top = largest_lane(tops);
  Sum mass;
  for (int a = 0; a < n; ++a) {
    const Vec score = narrow({u[a].low - top, u[a].high - top});
    active.value[a] = active.value[a] <= 0 ? score : splat(-kInf);
    mass.add(exp_or_zero(active.value[a]));
  }
  return {top, mass.value()};
}

}  // namespace
}  // namespace valid
