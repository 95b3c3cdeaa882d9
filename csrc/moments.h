// The pass over the logits: each chunk's maximum and sums, and from them a stream's entropy.
#pragma once

#include <math.h>

#include "approx.h"

namespace valid {
namespace {

// Chunks depend on nothing but the vocabulary, and merge in order, so threads change no bit.
constexpr int kChunk = 4096;
constexpr int kGroup = kUnroll * kLanes;

template <class Storage>
VALID_INLINE void prefetch_ahead(const Storage* group) {
  constexpr uintptr_t kBytes = 8192;
  VALID_UNROLL
  for (unsigned line = 0; line < kGroup * sizeof(Storage); line += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(group) + kBytes + line));
}

// Up to kChunk logits of one stream. Past the last, they read as -inf up to a whole group.
template <class T>
struct Chunk {
  using Storage = typename T::Storage;
  const Storage* data;
  int size, whole;  // all logits, and those in whole groups
  Storage tail[kGroup];

  VALID_INLINE Chunk(const void* stream, int64_t vocab, int64_t index)
      : data(static_cast<const Storage*>(stream) + index * kChunk),
        size(int(smaller<int64_t>(kChunk, vocab - index * kChunk))),
        whole(size / kGroup * kGroup) {
    if (whole == size) return;
    for (Storage& x : tail) x = T::kPadding;
    memcpy(tail, data + whole, (size - whole) * sizeof(Storage));
  }

  VALID_INLINE Vec at(int i) const { return T::load(i < whole ? data + i : tail + (i - whole)); }

  // The group that starts at i. Past the end, the last one again.
  VALID_INLINE const Storage* group(int i) const {
    return i < whole ? data + i : whole < size ? tail : data + whole - kGroup;
  }
};

// The largest logit, or NaN if there is one.
template <class T>
VALID_INLINE float checked_maximum(const Chunk<T>& chunk) {
  Vec top[2] = {splat(T::kMinimum), splat(T::kMinimum)};
  int unordered = 0;
  for (int i = 0; i < chunk.size; i += kGroup) {
    const auto* group = chunk.group(i);
    prefetch_ahead(group);
    VALID_UNROLL
    for (int j = 0; j < kUnroll / 2; ++j) {
      const Pair x = T::load_pair(group + 2 * j * kLanes);
      top[j % 2] = larger(top[j % 2], larger(x.a, x.b));
      unordered |= nan_lanes(x.a, x.b);
    }
  }
  return unordered ? kNan : largest_lane(larger(top[0], top[1]));
}

// A running maximum that may pass over a NaN. It compares 16-bit floats as integers, twice as many at a time.
template <class T>
struct Peak {
  typedef int16_t Words __attribute__((vector_size(4 * kLanes)));
  Vec top[2] = {splat(T::kMinimum), splat(T::kMinimum)};
  Words highest = Words{} + int16_t(INT16_MIN), lowest = ~highest;

  VALID_INLINE void see(const typename T::Storage* group) {
    VALID_UNROLL
    for (int j = 0; j < kUnroll / 2; ++j) {
      if constexpr (sizeof *group == 2) {
        const Words x = read<Words>(group + 2 * j * kLanes);
        highest = highest > x ? highest : x;
        lowest = lowest < x ? lowest : x;
      } else {
        const Pair x = T::load_pair(group + 2 * j * kLanes);
        top[j % 2] = larger(top[j % 2], larger(x.a, x.b));
      }
    }
  }

  // Sees the rest of `chunk`, from `start`, and gives the maximum.
  VALID_INLINE float finish(const Chunk<T>& chunk, int start = 0) {
    for (int i = start; i < chunk.size; i += kGroup) see(chunk.group(i));
    if constexpr (sizeof(typename T::Storage) == 2) {
      // A lane's maximum is its highest integer or, if all its floats are negative, its lowest.
      uint16_t words[2][2 * kLanes];
      memcpy(words[0], &highest, sizeof highest);
      memcpy(words[1], &lowest, sizeof lowest);
      for (const uint16_t* from : words) {
        const Pair x = T::load_pair(from);
        top[0] = larger(top[0], larger(x.a, x.b));
      }
    }
    return largest_lane(larger(top[0], top[1]));
  }
};

// With y = (x - top) log2 e: mass is the sum of 2^y, and moment the sum of y 2^y.
struct Moments {
  float top;
  double mass, moment;
};

struct Sums {
  Sum mass;
  static constexpr int kMoments = kLanes == 8 ? 3 : 2;
  Vec moment[kMoments] = {};

  // Adds a group, with kStep * y = exponent(x).
  template <class T, class F>
  VALID_INLINE void add(const typename T::Storage* group, F exponent) {
    Vec y[kUnroll], power[kUnroll];
    VALID_UNROLL
    for (int j = 0; j < kUnroll; j += 2) {
      const Pair x = T::load_pair(group + j * kLanes);
      y[j] = exponent(x.a);
      y[j + 1] = exponent(x.b);
    }
    VALID_UNROLL
    for (int j = 0; j < kUnroll; ++j) moment[j % kMoments] += y[j] * (power[j] = bulk_pow2(y[j]));
    VALID_UNROLL
    for (int half = kUnroll / 2; half; half /= 2) {
      VALID_UNROLL
      for (int j = 0; j < half; ++j) power[j] += power[j + half];
    }
    mass.add(power[0]);
  }

  // Whether an exponent was too low for bulk_pow2. No y 2^y is under -0.54, so a lane's others cannot hide it.
  VALID_INLINE bool spoilt() const {
    constexpr int kTerms = kChunk / kGroup * ((kUnroll - 1) / kMoments + 1);
    static_assert(kWrapped - 0.54f * kStep * kUnit * kTerms > kStep * kUnit || !kFused);
    int sound = 0;
    for (const Vec sum : moment) sound += count_at_least(splat(kStep * kUnit), sum);
    return sound < kMoments * kLanes;
  }

  VALID_INLINE double total_moment() const {
    Vec total{};
    for (const Vec sum : moment) total += sum;
    return lane_sum(total);
  }
};

// A NaN or +inf makes the moment NaN. `meanwhile(i)` runs beside each whole group, in the arithmetic's idle slots.
template <class T, class F>
VALID_INLINE Moments moments(const Chunk<T>& chunk, float top, F meanwhile) {
  // An ordinary chunk needs no floor, and one fused step gives its exponents. `origin` lies a little high, past
  // its own rounding, so that they are all negative. The last lines take that out.
  constexpr float kScale = float(kLog2e) * kStep;
  const bool ordinary = kFused && top > -1024 && top < 1024;
  const float pivot = ordinary ? 0 : top, origin = (ordinary ? top * kScale : 0) + kStep / 4096;
  const auto floored = [=](Vec x) { return larger(splat(kLeastPower * kStep), (x - pivot) * kScale - origin); };
  Sums sums;
  if (ordinary) {
    for (int i = 0; i < chunk.whole; i += kGroup) {
      meanwhile(i);
      sums.add<T>(chunk.data + i, [=](Vec x) { return x * kScale - origin; });
    }
  }
  if (!ordinary || sums.spoilt()) {
    sums = {};
    for (int i = 0; i < chunk.whole; i += kGroup) {
      meanwhile(i);
      sums.add<T>(chunk.data + i, floored);
    }
  }
  if (chunk.whole < chunk.size) sums.add<T>(chunk.tail, floored);

  const double error = (origin - double(top - pivot) * kScale) / kStep, step = error * kLn2;
  const double scale = (1 + step + step * step / 2) * (1 / double(kUnit)), mass = sums.mass.value();
  return {top, scale * mass, scale * (sums.total_moment() / kStep + error * mass)};
}

// A stream's softmax is e^(x - top) / mass.
struct Softmax {
  float top;
  double mass, log_mass;
  float entropy;  // NaN if the stream has no softmax
};

inline Softmax merge(const Moments* chunks, int64_t count, float minimum) {
  float top = minimum;
  for (int64_t c = 0; c < count; ++c) top = larger(top, chunks[c].top);
  double mass = 0, moment = 0;
  for (int64_t c = 0; c < count; ++c) {
    const double shift = (double(chunks[c].top) - top) * kLog2e, scale = exp2(shift);
    mass += scale * chunks[c].mass;
    moment += scale * (chunks[c].moment + shift * chunks[c].mass);
  }
  const double log_mass = log(mass);
  return {top, mass, log_mass, top > minimum ? larger(0.f, float(log_mass - kLn2 * moment / mass)) : kNan};
}

}  // namespace
}  // namespace valid
