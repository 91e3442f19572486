// Included before each kernel, so that its AVX-512 paths run on AVX2. The compiler splits the 64-byte vectors, and the
// few intrinsics are written out here as Intel's guide defines them.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#define __AVX512F__ 1
// These guard inline assembly, which has no register for such a vector.
#undef __AVX2__
#undef __SSE2__

#define _mm512_mask_loadu_ps emulated::masked_load
#define _mm512_mask_storeu_ps emulated::masked_store
#define _mm512_fmadd_ps emulated::fused
#define _mm512_fmadd_pd emulated::fused
#define _mm512_maskz_cvtps_ph emulated::to_halves
#define _mm512_madd_epi16 emulated::pair_sums<int16_t, int16_t, int32_t>
#define _mm512_maddubs_epi16 emulated::pair_sums<uint8_t, int8_t, int16_t>

namespace emulated {

inline __m512 masked_load(__m512 fill, __mmask16 mask, const void* from) {
  for (int lane = 0; lane < 16; ++lane) {
    if (mask >> lane & 1)
      std::memcpy(reinterpret_cast<char*>(&fill) + 4 * lane, static_cast<const char*>(from) + 4 * lane, 4);
  }
  return fill;
}

inline void masked_store(void* to, __mmask16 mask, __m512 vector) {
  for (int lane = 0; lane < 16; ++lane) {
    if (mask >> lane & 1)
      std::memcpy(static_cast<char*>(to) + 4 * lane, reinterpret_cast<char*>(&vector) + 4 * lane, 4);
  }
}

template <class V>
V fused(V a, V b, V c) {
  for (size_t lane = 0; lane < sizeof a / sizeof a[0]; ++lane) c[lane] = std::fma(a[lane], b[lane], c[lane]);
  return c;
}

// All lanes, rounded to the nearest.
inline __m256i to_halves(__mmask16, __m512 numbers, int) {
  _Float16 halves[16];
  for (int lane = 0; lane < 16; ++lane) halves[lane] = static_cast<_Float16>(numbers[lane]);
  __m256i result;
  std::memcpy(&result, halves, sizeof result);
  return result;
}

// Multiplies lane by lane and adds neighbours. A 16-bit sum saturates, and a 32-bit one wraps.
template <class A, class B, class Sum>
__m512i pair_sums(__m512i first, __m512i second) {
  A a[64 / sizeof(A)];
  B b[64 / sizeof(B)];
  Sum sums[64 / sizeof(Sum)];
  std::memcpy(a, &first, 64);
  std::memcpy(b, &second, 64);
  for (size_t lane = 0; lane < 64 / sizeof(Sum); ++lane) {
    const int64_t sum = int64_t{a[2 * lane]} * b[2 * lane] + int64_t{a[2 * lane + 1]} * b[2 * lane + 1];
    sums[lane] = Sum(sizeof(Sum) == 2 ? std::clamp<int64_t>(sum, INT16_MIN, INT16_MAX) : sum);
  }
  std::memcpy(&first, sums, 64);
  return first;
}

}  // namespace emulated
