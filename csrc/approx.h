// Vector exponential and logarithm. tests/op/test_accuracy.py sweeps both through the op.
#pragma once

#include "vec.h"

namespace valid {
namespace {

constexpr double kLn2 = 0.693147180559945309, kLog2e = 1.442695040888963407;

// The least argument of pow2. Powers this small vanish in any sum, yet are normal floats.
constexpr float kLeastPower = -120;

// 2^y for y in [kLeastPower, 1], within 2e-7 relative. Exact at integers, and NaN for NaN.
VALID_INLINE Vec pow2(Vec y) {
#if defined(VALID_ISA_avx512)
  const Vec f = _mm512_reduce_ps(y, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);  // [0, 1)
  const Vec p = ((((0.00186713017f * f + 0.00901702978f) * f + 0.0557999127f) * f + 0.240164444f) * f + 0.693151295f) * f + 1;
  return _mm512_scalef_ps(p, y);
#else
  // Adding this rounds y to an integer, and leaves its biased exponent in the low bits.
  constexpr float kRound = 0x1.8p23f + 127;
  const Vec rounded = y + kRound, f = y - (rounded - kRound);  // [-0.5, 0.5]
  const Vec p = ((((0.00132647296f * f + 0.00967151299f) * f + 0.0555073358f) * f + 0.240222424f) * f + 0.693147004f) * f + 1;
  return p * (Vec)((Bits)rounded << 23);
#endif
}

// The exponential of the pass over all logits, whose time it sets: kUnit * 2^y for z = kStep * y and y < 0, within
// 2.2e-7 relative. A y under kLeastPower gives next to 0, or else something that makes z times it NaN or over kWrapped.
#if defined(VALID_ISA_avx512)
constexpr float kStep = 1, kUnit = 1;
VALID_INLINE Vec bulk_pow2(Vec z) { return pow2(z); }
#else
// In fixed point. A negative number's high bits are set, so one mask makes g = 2 + 2 * fraction of it. The
// polynomial in g is monic and needs no fourth power.
constexpr float kStep = 0x1p23f, kUnit = 17527.875f;
VALID_INLINE Vec bulk_pow2(Vec z) {
  const Bits fixed = truncate(z);
  const Vec g = (Vec)(fixed & 0x407fffff);
  const Vec p = (((g * g + 82.0295715f) * g + 480.385101f) * g + 3088.79858f) * g + 8740.50098f;
  return (Vec)((Bits)p + (fixed & 0xff800000));
}
#endif
constexpr float kWrapped = 127 * kStep * kUnit;

// e^d for d <= 0, and 0 where that is under 2^kLeastPower.
VALID_INLINE Vec exp_or_zero(Vec d) {
  const Vec y = d * float(kLog2e);
  return y > kLeastPower ? pow2(larger(splat(kLeastPower), y)) : Vec{};
}

// ln x for a positive normal x, within 1e-7 plus the rounding of the result.
VALID_INLINE Vec ln(Vec x) {
  constexpr uint32_t kSqrtHalf = 0x3f3504f3;
  const Ints exponent = (Ints)((Bits)x - kSqrtHalf) >> 23;
  const Vec f = (Vec)((Bits)x - ((Bits)exponent << 23)) - 1;  // [-0.293, 0.415)
  const Vec high = ((-0.10034623f * f + 0.163356423f) * f - 0.173259929f) * f + 0.198882774f;
  const Vec p = ((high * f - 0.249614656f) * f + 0.333352625f) * f - 0.500005841f;
  return __builtin_convertvector(exponent, Vec) * float(kLn2) + (p * f * f + f);
}

}  // namespace
}  // namespace valid
