// Elementary functions on vectors. float64 serves checks and rare graphs, so it goes lane by lane through libm.
#pragma once

#include <initializer_list>

#include "kernels/simd.h"

namespace holdall::HOLDALL_ISA {

// Within 2 ulps. Results below the smallest normal number are zero.
HOLDALL_INLINE Vec<float> exp(Vec<float> x) {
  constexpr float kLowest = -87.33654f, kHighest = 88.8f, kRounder = 12582912.0f;
  const Vec<float> bounded = x > kHighest ? splat(kHighest) : x;
  const Vec<float> shifted = fma(bounded, splat(1.44269504f), splat(kRounder));
  const Vec<float> twos = shifted - kRounder;
  const Vec<float> rest = fma(twos, splat(2.12194440e-4f), fma(twos, splat(-0.693359375f), bounded));
  Vec<float> series = splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, rest, splat(term));
  }
#if defined(__AVX512F__)
  const Vec<float> scaled = _mm512_maskz_scalef_ps(0xffff, series, twos);
#else
  // Two factors, because 2^128 is no float.
  const Vec<int32_t> power = (Vec<int32_t>)shifted - (Vec<int32_t>)splat(kRounder), half = power >> 1;
  const Vec<float> scaled = series * (Vec<float>)((half + 127) << 23) * (Vec<float>)((power - half + 127) << 23);
#endif
  return x < kLowest ? Vec<float>{} : scaled;
}

HOLDALL_INLINE Vec<double> exp(Vec<double> x) {
  for (int lane = 0; lane < kLanes<double>; ++lane) x[lane] = std::exp(x[lane]);
  return x;
}

}  // namespace holdall::HOLDALL_ISA
