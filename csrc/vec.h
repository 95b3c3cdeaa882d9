// A vector of floats as wide as the instruction set being compiled, and the few operations that the
// compiler's portable vector types lack.
//
// Everything in the kernel's headers has internal linkage and avoids the standard library's inline
// functions: the linker could otherwise hand an AVX-512 copy of one to the baseline build.
#pragma once

#include <cstdint>
#include <cstring>

#include "job.h"

#if defined(VALID_ISA_avx512) || defined(VALID_ISA_avx2) || defined(__SSE2__)
#include <immintrin.h>
#elif defined(VALID_ISA_neon)
#include <arm_neon.h>
#endif

#define VALID_INLINE inline __attribute__((always_inline))
#define VALID_UNROLL _Pragma("GCC unroll 16")

namespace valid {
namespace {

#if defined(VALID_ISA_avx512)
constexpr int kLanes = 16, kUnroll = 8;  // vectors in flight, as the registers allow
#elif defined(VALID_ISA_avx2)
constexpr int kLanes = 8, kUnroll = 8;
#else
constexpr int kLanes = 4, kUnroll = 4;
#endif

// Whether a * b + c is rounded once, and a lane sums few enough of a chunk's logits, for the pass's shortest form.
constexpr bool kFused = kLanes >= 8;

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef double Doubles __attribute__((vector_size(4 * kLanes)));  // half of a Vec's lanes

constexpr float kInf = __builtin_inff(), kNan = __builtin_nanf("");

template <class V>
VALID_INLINE V read(const void* from) {
  V v;
  memcpy(&v, from, sizeof v);
  return v;
}

VALID_INLINE void store(float* to, Vec v) { memcpy(to, &v, sizeof v); }

VALID_INLINE Vec splat(float x) { return x - Vec{}; }

template <class T>
VALID_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

// A NaN in `b` comes through. One in `a` may.
template <class T>
VALID_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

#if defined(VALID_ISA_avx512)
VALID_INLINE Vec larger(Vec a, Vec b) { return _mm512_max_ps(a, b); }
VALID_INLINE int count_at_least(Vec a, Vec b) { return __builtin_popcount(_mm512_cmp_ps_mask(a, b, _CMP_GE_OQ)); }
VALID_INLINE int nan_lanes(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_UNORD_Q); }
VALID_INLINE Bits extend(Shorts h) { return (Bits)_mm512_cvtepu16_epi32((__m256i)h); }
VALID_INLINE Vec from_float16(Shorts h) { return _mm512_cvtph_ps((__m256i)h); }
#elif defined(VALID_ISA_avx2)
VALID_INLINE Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
VALID_INLINE int count_at_least(Vec a, Vec b) { return __builtin_popcount(_mm256_movemask_ps((Vec)(a >= b))); }
VALID_INLINE int nan_lanes(Vec a, Vec b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_UNORD_Q)); }
VALID_INLINE Bits extend(Shorts h) { return (Bits)_mm256_cvtepu16_epi32((__m128i)h); }
VALID_INLINE Vec from_float16(Shorts h) { return _mm256_cvtph_ps((__m128i)h); }
VALID_INLINE Bits truncate(Vec x) { return (Bits)_mm256_cvttps_epi32(x); }  // the least integer for all below it
#elif defined(VALID_ISA_neon)
VALID_INLINE Vec larger(Vec a, Vec b) { return vmaxq_f32(a, b); }
VALID_INLINE int count_at_least(Vec a, Vec b) { return -vaddvq_s32((int32x4_t)(a >= b)); }
VALID_INLINE Bits extend(Shorts h) { return vmovl_u16(h); }
VALID_INLINE Vec from_float16(Shorts h) { return vcvt_f32_f16(vreinterpret_f16_u16(h)); }
VALID_INLINE Bits truncate(Vec x) { return (Bits)vcvtq_s32_f32(x); }
#else
#if defined(__SSE2__)
VALID_INLINE Vec larger(Vec a, Vec b) { return _mm_max_ps(a, b); }
VALID_INLINE Bits truncate(Vec x) { return (Bits)_mm_cvttps_epi32(x); }
#else
VALID_INLINE Bits truncate(Vec x) { return (Bits)__builtin_convertvector(x > -0x1p31f ? x : splat(-0x1p31f), Ints); }
#endif
VALID_INLINE int count_at_least(Vec a, Vec b) {
  const Ints is = a >= b;
  return -(is[0] + is[1] + is[2] + is[3]);
}
VALID_INLINE Bits extend(Shorts h) { return __builtin_convertvector(h, Bits); }
VALID_INLINE Vec from_float16(Shorts h) {
  const Bits x = extend(h), magnitude = x & 0x7fff;
  const Bits rebiased = (magnitude << 13) + (112u << 23);
  const Vec subnormal = __builtin_convertvector((Ints)magnitude, Vec) * 0x1p-24f;
  const Bits finite = magnitude < 0x400 ? (Bits)subnormal : rebiased;
  return (Vec)((magnitude >= 0x7c00 ? rebiased | 0x7f800000 : finite) | (x & 0x8000) << 16);
}
#endif

#if !defined(VALID_ISA_avx512) && !defined(VALID_ISA_avx2)
VALID_INLINE int nan_lanes(Vec a, Vec b) { return kLanes - count_at_least((Vec)((a != a) | (b != b)), Vec{}); }
#endif

// A Vec's lanes in double precision.
struct Wide {
  Doubles low, high;
};
typedef double AllDoubles __attribute__((vector_size(8 * kLanes)));

VALID_INLINE Wide widen(Vec v) {
  const AllDoubles all = __builtin_convertvector(v, AllDoubles);
  return read<Wide>(&all);
}

VALID_INLINE Vec narrow(Wide w) {
  AllDoubles all;
  memcpy(&all, &w, sizeof all);
  return __builtin_convertvector(all, Vec);
}

// Folds the lanes pairwise, in a fixed order.
template <class T, int kCount, class Combine>
VALID_INLINE T fold(const void* lanes, Combine combine) {
  if constexpr (kCount == 2) {
    return combine(read<T>(lanes), read<T>(static_cast<const T*>(lanes) + 1));
  } else {
    typedef T Half __attribute__((vector_size(sizeof(T) * kCount / 2)));
    Half halves[2];
    memcpy(halves, lanes, sizeof halves);
    const Half folded = combine(halves[0], halves[1]);
    return fold<T, kCount / 2>(&folded, combine);
  }
}

template <class V>
VALID_INLINE auto largest_lane(V v) {
  return fold<decltype(+v[0]), sizeof v / sizeof v[0]>(&v, [](auto a, auto b) { return a > b ? a : b; });
}

VALID_INLINE double lane_sum(Vec v) {
  const Wide w = widen(v);
  const Doubles both = w.low + w.high;
  return fold<double, kLanes / 2>(&both, [](auto a, auto b) { return a + b; });
}

// Kahan's sum. A plain one would round a flat tail away beside a spike.
struct Sum {
  Vec total{}, excess{};

  VALID_INLINE void add(Vec x) {
    const Vec term = x - excess, next = total + term;
    excess = (next - total) - term;
    total = next;
  }
  VALID_INLINE double value() const { return lane_sum(total) - lane_sum(excess); }
};

// Two vectors' worth of logits, in any order.
struct Pair {
  Vec a, b;
};

// The input types. A logit at or below `kMinimum` counts as -inf.
struct Float32 {
  using Storage = float;
  static constexpr float kMinimum = -0x1.fffffep127f;
  static constexpr Storage kPadding = -kInf;
  static VALID_INLINE Vec load(const Storage* p) { return read<Vec>(p); }
  static VALID_INLINE Pair load_pair(const Storage* p) { return {load(p), load(p + kLanes)}; }
};

struct Bfloat16 {
  using Storage = uint16_t;
  static constexpr float kMinimum = -0x1.fep127f;
  static constexpr Storage kPadding = 0xff80;
  static VALID_INLINE Vec load(const Storage* p) { return (Vec)(extend(read<Shorts>(p)) << 16); }
  static VALID_INLINE Pair load_pair(const Storage* p) {
    const Bits both = read<Bits>(p);
    return {(Vec)(both << 16), (Vec)(both & 0xffff0000)};
  }
};

struct Float16 {
  using Storage = uint16_t;
  static constexpr float kMinimum = -65504;
  static constexpr Storage kPadding = 0xfc00;
  static VALID_INLINE Vec load(const Storage* p) { return from_float16(read<Shorts>(p)); }
  static VALID_INLINE Pair load_pair(const Storage* p) { return {load(p), load(p + kLanes)}; }
};

template <class F>
VALID_INLINE auto with_type(Dtype dtype, F f) {
  if (dtype == Dtype::kFloat32) return f(Float32{});
  if (dtype == Dtype::kBfloat16) return f(Bfloat16{});
  return f(Float16{});
}

}  // namespace
}  // namespace valid
