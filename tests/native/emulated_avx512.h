// Included before each kernel, so that its AVX-512 paths run on AVX2. The compiler splits the 64-byte vectors, and the
// few intrinsics are written out here as Intel's guide defines them.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#define __AVX512F__ 1
#if defined(EMULATE_VNNI)
#define __AVX512VNNI__ 1
#endif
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
#define _mm512_dpbusd_epi32 emulated::dots
#undef _mm512_inserti32x4
#define _mm512_inserti32x4 emulated::with_cell
#define _mm512_castsi128_si512(cell) emulated::with_cell(__m512i{}, cell, 0)
#define _mm512_shuffle_epi8 emulated::shuffled_bytes
#define _mm512_maskz_cvtph_ps emulated::widened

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

inline __m512i dots(__m512i sums, __m512i first, __m512i second) {
  __v16si totals = (__v16si)sums;
  for (int byte = 0; byte < 64; ++byte) totals[byte / 4] += ((__v64qu)first)[byte] * int8_t(((__v64qu)second)[byte]);
  return (__m512i)totals;
}

inline __m512i with_cell(__m512i vector, __m128i cell, int place) {
  std::memcpy(reinterpret_cast<char*>(&vector) + 16 * place, &cell, 16);
  return vector;
}

inline __m512i shuffled_bytes(__m512i bytes, __m512i picks) {
  __v64qu result = (__v64qu)picks;
  for (int at = 0; at < 64; ++at) result[at] = result[at] & 128 ? 0 : ((__v64qu)bytes)[at / 16 * 16 + result[at] % 16];
  return (__m512i)result;
}

inline __m512 widened(__mmask16 mask, __m256i halves) {
  __m512 numbers{};
  _Float16 each[16];
  std::memcpy(each, &halves, sizeof each);
  for (int lane = 0; lane < 16; ++lane) numbers[lane] = mask >> lane & 1 ? static_cast<float>(each[lane]) : 0;
  return numbers;
}

}  // namespace emulated
