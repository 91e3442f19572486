// The arithmetic of a product by blocks, which is the same for one row and for many.
//
// A group's sum is an exact integer. It is scaled and added to the element's total, group after group, so the bits
// depend on no other row or column, and a sum can be resumed after any group.
#pragma once

#include "kernels/byte_products.h"
#include "kernels/quantized_blocks.h"

namespace holdall::HOLDALL_ISA {

// A group of one row of activations: they are about codes * scale.
struct __attribute__((packed, may_alias)) Rounded {
  int8_t codes[kGroupTerms];
  int32_t starts[2];  // What the integer sum starts from, or for Form::halved that of each half.
  float scale;
  float sum;  // Of codes * scale.
};
static_assert(sizeof(Rounded) == 48, "ops/blocks.py has this number");

// The weights' codes are multiplied as if this were taken from each. Without dots, a sum is two 16-bit numbers that
// wrap along the way, and codes of more than four bits have to be centred for those to fit in the end.
constexpr int zero_of(Coding coding) {
  if (coding.form == Form::bytes) return kHasDots && !kDotsAreSigned ? 128 : 0;
  return coding.form == Form::shifted && coding.bits == 4 ? 0 : 1 << (coding.bits - 1);
}

// Adds the products of a word of each lane's codes with one word of activations.
template <Coding kCoding>
HOLDALL_INLINE void add_word(Words& sums, Words codes, const Rounded& row, int word) {
  [[maybe_unused]] constexpr bool kIsSigned = kCoding.form == Form::bytes;
#if defined(__ARM_FEATURE_DOTPROD)
  const int8x16_t terms = vld1q_s8(row.codes + word / 4 * 16), own = (int8x16_t)codes;
  switch (word % 4) {
    case 0: sums = vdotq_laneq_s32(sums, own, terms, 0); break;
    case 1: sums = vdotq_laneq_s32(sums, own, terms, 1); break;
    case 2: sums = vdotq_laneq_s32(sums, own, terms, 2); break;
    default: sums = vdotq_laneq_s32(sums, own, terms, 3);
  }
#else
  const Words terms = splat(read(reinterpret_cast<const int32_t*>(row.codes) + word));
  if constexpr (kHasDots) {
    sums = add_dots(sums, kIsSigned ? codes ^ static_cast<int32_t>(0x80808080) : codes, terms);
  } else if constexpr (!kIsSigned) {
    sums = (Words)((Pairs)sums + byte_products(codes, terms));
  } else if constexpr (kPairsAreUnsigned) {
    sums = add_dots(sums, with_signs(codes, codes), with_signs(terms, codes));
  } else {
    sums = add_dots(sums, codes, terms);
  }
#endif
}

// Adds one group to the totals of some rows and some vectors of columns. rows(row) gives a row's group, and
// codes(vector, word), first(vector) and second(vector) give the weight's.
template <Coding kCoding, int kRows, int kVectors>
HOLDALL_INLINE void add_group(Vec<float> (&totals)[kRows][kVectors], const auto& rows, const auto& codes,
                              const auto& first, const auto& second) {
  constexpr int kParts = kCoding.form == Form::halved ? 2 : 1, kWords = kGroupWords / kParts, kZero = zero_of(kCoding);
  HOLDALL_UNROLL
  for (int part = 0; part < kParts; ++part) {
    Words sums[kRows][kVectors];
    HOLDALL_UNROLL
    for (int word = part * kWords; word < (part + 1) * kWords; ++word) {
      Words own[kVectors];
      HOLDALL_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) own[vector] = codes(vector, word);
      HOLDALL_UNROLL
      for (int row = 0; row < kRows; ++row) {
        HOLDALL_UNROLL
        for (int vector = 0; vector < kVectors; ++vector) {
          if (word % kWords == 0) sums[row][vector] = kZero ? splat(rows(row).starts[part]) : Words{};
          add_word<kCoding>(sums[row][vector], own[vector], rows(row), word);
          if constexpr (kRows > 1) settle(sums[row][vector]);
        }
      }
    }
    HOLDALL_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      const Vec<float> scale = part == 0 ? first(vector) : second(vector);
      const Vec<float> middle = kZero ? fma(scale, splat<float>(kZero), second(vector)) : second(vector);
      HOLDALL_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Words sum = sums[row][vector];
        const Words whole = kHasDots || kCoding.form == Form::bytes ? sum : sum_pairs((Pairs)sum);
        Vec<float>& total = totals[row][vector];
        total = fma(as_floats(whole), scale * rows(row).scale, total);
        if (kCoding.form == Form::shifted) total = fma(middle, splat(rows(row).sum), total);
      }
    }
  }
}

}  // namespace holdall::HOLDALL_ISA
