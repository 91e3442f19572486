// Elementary functions on vectors. float64 serves checks and rare graphs, so it goes lane by lane through libm.
#pragma once

#include <iterator>
#include <limits>

#include "kernels/simd.h"

namespace holdall::HOLDALL_ISA {

// The larger of two numbers or vectors, or NaN if either is.
template <class V>
HOLDALL_INLINE V maximum(V a, V b) {
  const V larger = a > b ? a : b;
  return a != a ? a : larger;
}

template <class V>
HOLDALL_INLINE V minimum(V a, V b) {
  const V smaller = a < b ? a : b;
  return a != a ? a : smaller;
}

template <class V>
HOLDALL_INLINE V magnitude(V x) {
  using Bits = decltype(x < x);
  return (V)((Bits)x & ~(Bits)(-V{}));
}

// `size` is not negative.
template <class V>
HOLDALL_INLINE V with_sign_of(V x, V size) {
  using Bits = decltype(x < x);
  return (V)((Bits)size | ((Bits)x & (Bits)(-V{})));
}

template <class V>
HOLDALL_INLINE V round_to_even(V x) {
  // From here up every number is whole, so adding it rounds away the fraction.
  constexpr auto kWhole = 1 / std::numeric_limits<std::remove_cvref_t<decltype(x[0])>>::epsilon();
  const V size = magnitude(x);
  return size < kWhole ? with_sign_of(x, size + kWhole - kWhole) : x;
}

template <class V>
HOLDALL_INLINE V round_down(V x) {
  const V nearest = round_to_even(x);
  return nearest > x ? nearest - 1 : nearest;
}

// The coefficients run from the highest power down.
template <class... Rest>
HOLDALL_INLINE Vec<float> polynomial(Vec<float> x, float highest, Rest... rest) {
  Vec<float> sum = splat(highest);
  ((sum = fma(sum, x, splat(rest))), ...);
  return sum;
}

// The polynomials below are minimax fits of the result's relative error, over the range in which each is used.

// exp(x) = fraction * 2^twos, for x from -88 to 89.
struct Exponential {
  Vec<float> fraction;
  Vec<int32_t> biased;  // Its low bits hold the exponent field of 2^twos.

  HOLDALL_INLINE explicit Exponential(Vec<float> x) {
    // Adding this rounds away the fraction.
    constexpr float kRounder = 12582912.0f + 127;
    const Vec<float> shifted = fma(x, splat(1.44269504f), splat(kRounder));
    biased = (Vec<int32_t>)shifted;
    const Vec<float> twos = shifted - kRounder;
    const Vec<float> rest = fma(twos, splat(2.12194440e-4f), fma(twos, splat(-0.693359375f), x));
    fraction = polynomial(rest, 0.0013814517f, 0.008368756f, 0.041668393f, 0.1666652f, 0.49999994f, 1.0f, 1.0f);
  }
};

// For x that is at most zero, or NaN. Within 2 ulps. Results below the smallest normal number are zero.
HOLDALL_INLINE Vec<float> exp_of_negative(Vec<float> x) {
  const Exponential parts(x < -88.0f ? splat(-88.0f) : x);  // There the exponent field is zero.
  return parts.fraction * (Vec<float>)(parts.biased << 23);
}

// The same for any x.
HOLDALL_INLINE Vec<float> exp(Vec<float> x) {
  const Exponential parts(x < -88.0f ? splat(-88.0f) : x > 89.0f ? splat(89.0f) : x);
  // 2^128 is no float, so one doubling waits.
  const Vec<int32_t> waits = x > 1.0f;
  const Vec<float> scaled = parts.fraction * (Vec<float>)((parts.biased + waits) << 23);
  return waits ? scaled + scaled : scaled;
}

HOLDALL_INLINE Vec<double> exp_of_negative(Vec<double> x) {
  for (int lane = 0; lane < kLanes<double>; ++lane) x[lane] = std::exp(x[lane]);
  return x;
}

// Within 2 ulps. Subnormal numbers count as zero.
HOLDALL_INLINE Vec<float> log(Vec<float> x) {
  // x = 2^twos * (1 + rest), where 1 + rest lies between the square roots of a half and of two.
  constexpr int32_t kRootHalfBits = 0x3f3504f3;
  const Vec<int32_t> power = ((Vec<int32_t>)x - kRootHalfBits) >> 23;
  const Vec<float> twos = __builtin_convertvector(power, Vec<float>);
  const Vec<float> rest = (Vec<float>)((Vec<int32_t>)x - (power << 23)) - 1.0f;
  const Vec<float> series = polynomial(rest, -0.076369405f, 0.12762485f, -0.1315955f, 0.1420154f, -0.1662341f,
                                       0.20001243f, -0.2500082f, 0.3333333f, -0.5f);
  const Vec<float> small = fma(series, rest * rest, twos * -2.12194440e-4f) + rest;
  const Vec<float> finite = fma(twos, splat(0.693359375f), small);
  const Vec<float> positive = x < INFINITY ? finite : x;
  return x < std::numeric_limits<float>::min() ? (x < 0.0f ? splat(NAN) : splat(-INFINITY)) : positive;
}

// Within 2 ulps.
HOLDALL_INLINE Vec<float> tanh(Vec<float> x) {
  const Vec<float> size = magnitude(x), square = x * x;
  const Vec<float> series = polynomial(square, -0.005716203f, 0.020649709f, -0.053743172f, 0.13331486f, -0.33333284f);
  const Vec<float> decay = exp_of_negative(size * -2.0f), far = 1.0f - (decay + decay) / (decay + 1.0f);
  return with_sign_of(x, size < 0.625f ? fma(series * square, size, size) : far);
}

// Within 3 ulps. Results below the smallest normal number are zero.
HOLDALL_INLINE Vec<float> sigmoid(Vec<float> x) {
  const Vec<float> decay = exp_of_negative(-magnitude(x));
  return (x < 0.0f ? decay : splat(1.0f)) / (decay + 1.0f);
}

// Lane i of the result is choices[picks[i] & 3].
HOLDALL_INLINE Vec<float> pick_of_four(const float (&choices)[4], Vec<int32_t> picks) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return _mm256_permutevar_ps(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(choices)), (__m256i)picks);
#else
  Vec<float> repeated;
  HOLDALL_UNROLL
  for (int lane = 0; lane < kLanes<float>; ++lane) repeated[lane] = choices[lane % 4];
  return permute(repeated, picks & 3);
#endif
}

// Within 2 ulps. Each unit from 0 to 4 has its own polynomial, and from there on the result rounds to 1.
HOLDALL_INLINE Vec<float> erf(Vec<float> x) {
  alignas(16) static constexpr float kSeries[][4] = {
      {0.009618133f, -0.0024861265f, 0.0003195866f, -3.787036e-05f},
      {-0.034174204f, 0.006122401f, -0.0008771837f, 0.00021849286f},
      {0.002186147f, 0.0153473f, -0.0019813394f, -0.0005763914f},
      {0.1130513f, -0.075819805f, 0.014456217f, 0.000927615f},
      {-0.0002908092f, 0.07148328f, -0.034891665f, -0.0010156196f},
      {-0.37606484f, 0.1379367f, 0.04830391f, 0.00078391423f},
      {-4.11862e-06f, -0.4150686f, -0.041341078f, -0.0004173052f},
      {0.12837921f, 0.41510633f, 0.020667177f, 0.00013927776f},
  };
  // The series adds to the value at the unit's start, or in the first unit to x itself.
  alignas(16) static constexpr float kStarts[] = {1.0f, 0.8427008f, 0.9953223f, 0.9999779f};
  // Scaled up, a product that is rounded on its own is not flushed to zero.
  constexpr float kLargest = 3.9999998f, kScale = kVectorBytes == 16 ? 8 : 1;
  const Vec<float> size = kLargest < magnitude(x) ? splat(kLargest) : magnitude(x);
  const Vec<int32_t> unit = __builtin_convertvector(size, Vec<int32_t>);
  const Vec<float> rest = size - __builtin_convertvector(unit, Vec<float>), start = pick_of_four(kStarts, unit);
  Vec<float> series = pick_of_four(kSeries[0], unit);
  HOLDALL_UNROLL
  for (size_t power = 1; power < std::size(kSeries); ++power)
    series = fma(series, rest, pick_of_four(kSeries[power], unit));
  return with_sign_of(x, fma(series, rest * kScale, (start < size ? start : size) * kScale) * (1 / kScale));
}

}  // namespace holdall::HOLDALL_ISA
