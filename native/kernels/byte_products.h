// Products of small integers. Each 32-bit lane holds a word of terms: four bytes, or two 16-bit numbers.
#pragma once

#include "kernels/codes.h"

namespace holdall::HOLDALL_ISA {

using Pairs = Vec<int16_t>;

// Whether one instruction adds the products of a lane's four bytes to it.
#if defined(__AVX512VNNI__)
constexpr bool kHasDots = true, kDotsAreSigned = false;
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr bool kHasDots = true, kDotsAreSigned = true;
#else
constexpr bool kHasDots = false, kDotsAreSigned = false;
#endif

// The sum of the two products in each lane.
HOLDALL_INLINE Words half_products(Words a, Words b) {
#if defined(__AVX512F__)
  return (Words)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (Words)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__x86_64__)
  return (Words)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

HOLDALL_INLINE Words sum_pairs(Pairs pairs) {
#if defined(__aarch64__)
  return (Words)vpaddlq_s16((int16x8_t)pairs);
#else
  return half_products((Words)pairs, splat(0x10001));
#endif
}

// The sums of the products of neighbouring bytes, which must fit in 16 bits. The right bytes are signed. The left ones
// are signed too, unless kPairsAreUnsigned.
#if defined(__AVX512F__) || defined(__AVX2__)
constexpr bool kPairsAreUnsigned = true;
#else
constexpr bool kPairsAreUnsigned = false;
#endif

HOLDALL_INLINE Pairs byte_products(Words left, Words right) {
#if defined(__AVX512F__)
  return (Pairs)_mm512_maddubs_epi16((__m512i)left, (__m512i)right);
#elif defined(__AVX2__)
  return (Pairs)_mm256_maddubs_epi16((__m256i)left, (__m256i)right);
#elif defined(__aarch64__)
  const int8x16_t a = (int8x16_t)left, b = (int8x16_t)right;
  return (Pairs)vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
#else
  const Pairs a = (Pairs)left, b = (Pairs)right;
  return (a << 8 >> 8) * (b << 8 >> 8) + (a >> 8) * (b >> 8);
#endif
}

// Adds to each lane the products of its bytes. The left ones are unsigned, unless kDotsAreSigned. Without kHasDots they
// are as `byte_products` needs them.
HOLDALL_INLINE Words add_dots(Words sums, Words left, Words right) {
#if defined(__AVX512VNNI__)
  return (Words)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)left, (__m512i)right);
#elif defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(sums, (int8x16_t)left, (int8x16_t)right);
#else
  return sums + sum_pairs(byte_products(left, right));
#endif
}

// Each byte, negated where that of `signs` is negative. Where that is zero, the result may be zero.
HOLDALL_INLINE Words with_signs(Words bytes, Words signs) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return (Words)_mm256_sign_epi8((__m256i)bytes, (__m256i)signs);
#else
  return (Words)((Vec<int8_t>)signs < 0 ? -(Vec<int8_t>)bytes : (Vec<int8_t>)bytes);
#endif
}

// Makes the compiler finish a sum here. Otherwise it makes many products first, and runs out of registers.
template <class V>
HOLDALL_INLINE void settle([[maybe_unused]] V& sums) {
#if defined(__SSE2__)
  asm volatile("" : "+v"(sums));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(sums));
#endif
}

}  // namespace holdall::HOLDALL_ISA
