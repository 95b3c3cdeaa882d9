// What becomes of a chunk's scores: part of the result, or a token.
#pragma once

#include "head.h"

namespace valid {
namespace {

// A stretch of the result.
struct Output {
  float* data;
  int64_t size;

  VALID_INLINE void fill(float x) const {
    for (int64_t i = 0; i < size; ++i) data[i] = x;
  }
  VALID_INLINE void add(float x, int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < smaller(end, size); ++i) data[i] += x;
  }
  VALID_INLINE void put(const Active& active) const {
    for (int a = 0; a < active.count; ++a) {
      const int i = active.start[a];
      if (i + kLanes <= size) store(data + i, active.value[a]);
      else memcpy(data + i, active.value + a, (size - i) * sizeof(float));
    }
  }
};

// A chunk's largest score, and the sum of e^(sharpness * (score - top)).
struct Odds {
  float top;
  double mass;
};

VALID_INLINE Vec chance(Vec score, float top, float sharpness) { return exp_or_zero((score - top) * sharpness); }

// A sharpness, which is 1 / temperature, of 0 asks only for the top.
inline Odds odds(const Active& active, float sharpness) {
  Vec tops = splat(-kInf);
  for (int a = 0; a < active.count; ++a) tops = larger(tops, active.value[a]);
  const float top = largest_lane(tops);
  Sum mass;
  for (int a = 0; sharpness && a < active.count; ++a) mass.add(chance(active.value[a], top, sharpness));
  return {top, mass.value()};
}

// Walks items in order to the first at which their chances add up past a target. If rounding leaves the sum short,
// that is the last item with any chance.
struct Draw {
  double left;  // of the target, before the item drawn
  int64_t item = -1;
  double chance = 0;

  template <class F>
  VALID_INLINE Draw(double target, int64_t count, F chance_of) : left(target) {
    for (int64_t i = 0; i < count && left >= chance; ++i) {
      const double next = chance_of(i);
      if (next > 0) left -= chance, item = i, chance = next;
    }
  }
};

struct Pick {
  int token;  // within the chunk
  float score;
};

// The token at `share` of the way through the chunk's chances.
inline Pick drawn(const Active& active, Odds odds, float sharpness, double share) {
  const auto chances = [&](int64_t a) { return chance(active.value[a], odds.top, sharpness); };
  const Draw vector(share * odds.mass, active.count, [&](int64_t a) { return lane_sum(chances(a)); });
  const Vec lanes = chances(vector.item);
  const int lane = int(Draw(vector.left, kLanes, [&](int64_t i) { return lanes[i]; }).item);
  return {active.start[vector.item] + lane, active.value[vector.item][lane]};
}

// The first token whose result is the largest. Adding the shift can round two scores to one result.
inline Pick likeliest(const Active& active, Odds odds, float shift) {
  const float best = odds.top + shift;
  int a = 0, lane = 0;
  while (!count_at_least(active.value[a] + shift, splat(best))) ++a;
  while (active.value[a][lane] + shift < best) ++lane;
  return {active.start[a] + lane, active.value[a][lane]};
}

}  // namespace
}  // namespace valid
