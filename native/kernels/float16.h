// Widening float16 with the processor's own instruction, where it has one.
#pragma once

#include "kernels/codes.h"

namespace holdall::HOLDALL_ISA {

typedef uint16_t Halves __attribute__((vector_size(kVectorBytes / 2)));

HOLDALL_INLINE Vec<float> widen_halves(Halves halves) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)halves);
#elif defined(__aarch64__)
  return vcvt_f32_f16((float16x4_t)halves);
#else
  return from_float16(__builtin_convertvector(halves, Words));
#endif
}

// The first or the second float16 of each lane.
HOLDALL_INLINE Vec<float> half_of(Words word, int half) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i picks = _mm256_set1_epi64x(0x0d0c090805040100 + half * 0x0202020202020202);
  const __m256i packed = _mm256_permute4x64_epi64(_mm256_shuffle_epi8((__m256i)word, picks), 0x08);
  return widen_halves((Halves)_mm256_castsi256_si128(packed));
#else
  return widen_halves(__builtin_convertvector(word >> 16 * half, Halves));
#endif
}

}  // namespace holdall::HOLDALL_ISA
