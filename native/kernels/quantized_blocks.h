// The block encodings of GGUF files, unpacked in registers with a row of the weight in each lane.
//
// Every encoding comes apart into groups of 32 weights. A group is eight words of codes, one code in each byte, and two
// factors. The bytes are transposed while they are still packed, which takes the fewest shuffles.
#pragma once

#include "kernels/float16.h"
#include "kernels/transpose.h"
#include "runtime/call.h"

namespace holdall::HOLDALL_ISA {

constexpr int kGroupTerms = 32, kGroupWords = kGroupTerms / 4;
constexpr int kGroupRows = kLanes<int32_t>;

// How a group's codes and factors give its weights.
enum class Form {
  bytes,    // code * first, with signed codes.
  centred,  // (code - half their range) * first.
  shifted,  // code * first + second.
  halved,   // As centred, with `second` for the last 16 weights.
};

struct Coding {
  Form form;
  int bits;
};

// A group that is kept in memory.
struct Group {
  Words codes[kGroupWords];
  Vec<float> first, second;
};

// The same place in a vector's worth of rows. Lanes beyond `count` repeat the last row.
struct Rows {
  const std::byte* start;
  int64_t pitch;
  int64_t count = kGroupRows;

  HOLDALL_INLINE const std::byte* at(int64_t lane) const { return start + std::min(lane, count - 1) * pitch; }
  HOLDALL_INLINE Rows from(int64_t offset) const { return {start + offset, pitch, count}; }
};

// The next four words of each row.
HOLDALL_INLINE void load_words(Rows rows, Words* words) {
  typedef int32_t Cell __attribute__((vector_size(16)));
  const auto cell = [&](int lane) __attribute__((always_inline)) { return read((const Cell*)rows.at(lane)); };
  Words lines[4];
  HOLDALL_UNROLL
  for (int line = 0; line < 4; ++line) {
#if defined(__AVX512F__)
    __m512i cells = _mm512_castsi128_si512((__m128i)cell(line));
    cells = _mm512_inserti32x4(cells, (__m128i)cell(line + 4), 1);
    cells = _mm512_inserti32x4(cells, (__m128i)cell(line + 8), 2);
    lines[line] = (Words)_mm512_inserti32x4(cells, (__m128i)cell(line + 12), 3);
#elif defined(__AVX2__)
    // A blend can run on more of the processor's units than an insertion can.
    const __m256 high = _mm256_broadcast_ps((const __m128*)rows.at(line + 4));
    lines[line] = (Words)_mm256_blend_epi32(_mm256_castsi128_si256((__m128i)cell(line)), (__m256i)high, 0xf0);
#else
    lines[line] = cell(line);
#endif
  }
  const Words even_low = zip<int32_t, 0>(lines[0], lines[2]), even_high = zip<int32_t, 1>(lines[0], lines[2]);
  const Words odd_low = zip<int32_t, 0>(lines[1], lines[3]), odd_high = zip<int32_t, 1>(lines[1], lines[3]);
  words[0] = zip<int32_t, 0>(even_low, odd_low);
  words[1] = zip<int32_t, 1>(even_low, odd_low);
  words[2] = zip<int32_t, 0>(even_high, odd_high);
  words[3] = zip<int32_t, 1>(even_high, odd_high);
}

template <int Count>
struct RowWords {
  Words words[Count];

  RowWords() = default;
  HOLDALL_INLINE explicit RowWords(Rows rows) {
    HOLDALL_UNROLL
    for (int word = 0; word < Count; word += 4) load_words(rows.from(4 * word), words + word);
  }
  HOLDALL_INLINE Words operator[](int word) const { return words[word]; }
};

// The next float16 of each row.
HOLDALL_INLINE Vec<float> load_half(Rows rows) {
  Halves halves{};
  HOLDALL_UNROLL
  for (int lane = 0; lane < kGroupRows; ++lane) halves[lane] = read((const uint16_t*)rows.at(lane));
  return widen_halves(halves);
}

// The bits of each byte that `mask` has, after the word has moved down by `shift`, or up if that is negative.
HOLDALL_INLINE Words field(Words word, int shift, int mask) {
  const Vec<uint32_t> bits = (Vec<uint32_t>)word;
  return (Words)((shift >= 0 ? bits >> shift : bits << -shift) & (mask * 0x01010101u));
}

HOLDALL_INLINE Vec<float> byte_of(Words word, int byte) { return as_floats(word >> 8 * byte & 0xff); }

// One byte of each lane, in all four of its bytes.
HOLDALL_INLINE Words spread_byte(Words word, int byte) {
#if defined(__AVX512F__) || defined(__AVX2__) || defined(__aarch64__)
  Words picks;
  HOLDALL_UNROLL
  for (int lane = 0; lane < kGroupRows; ++lane) picks[lane] = (lane % 4 * 4 + byte) * 0x01010101;
#endif
#if defined(__AVX512F__)
  return (Words)_mm512_shuffle_epi8((__m512i)word, (__m512i)picks);
#elif defined(__AVX2__)
  return (Words)_mm256_shuffle_epi8((__m256i)word, (__m256i)picks);
#elif defined(__aarch64__)
  return (Words)vqtbl1q_u8((uint8x16_t)word, (uint8x16_t)picks);
#else
  const Words once = word >> 8 * byte & 0xff, twice = once | once << 8;
  return twice | twice << 16;
#endif
}

// An encoding's `unpack` calls put(group, codes, first, second) for each group of one block. codes(word) gives a word.
#define HOLDALL_CODES [&](int word) __attribute__((always_inline))

struct Q8_0 {
  static constexpr Coding kCoding{Form::bytes, 8};
  static constexpr int kGroups = 1, kBytes = 34;

  static HOLDALL_INLINE void unpack(Rows rows, const auto& put) {
    const RowWords<8> bytes(rows.from(2));
    const auto codes = HOLDALL_CODES { return bytes[word]; };
    put(0, codes, load_half(rows), Vec<float>{});
  }
};

// Q4_0, Q4_1, Q5_0 and Q5_1: a scale, perhaps a minimum, perhaps a fifth bit for each weight, and 16 bytes whose low
// halves come before their high ones.
template <Form kForm, int kBits>
struct Nibbles {
  static constexpr Coding kCoding{kForm, kBits};
  static constexpr int kHeader = kForm == Form::shifted ? 4 : 2, kGroups = 1, kBytes = kHeader + 4 * kBits;

  static HOLDALL_INLINE void unpack(Rows rows, const auto& put) {
    const RowWords<4> header(rows), low(rows.from(kBytes - 16));
    const auto codes = HOLDALL_CODES {
      const Words nibbles = field(low[word % 4], word / 4 * 4, 15);
      if (kBits == 4) return nibbles;
      const int byte = kHeader + word / 2;
      const Words spread = spread_byte(word % 2 ? header[byte / 4] : header[byte / 4] << 4, byte % 4);
      const Vec<uint8_t> bits = (Vec<uint8_t>)(spread & static_cast<int32_t>(0x80402010)), most = splat<uint8_t>(16);
      return nibbles | (Words)(bits < most ? bits : most);
    };
    const Vec<float> scale = kBytes == 18 ? load_half(rows) : half_of(header[0], 0);
    put(0, codes, scale, kForm == Form::shifted ? half_of(header[0], 1) : Vec<float>{});
  }
};

// Q4_K and Q5_K: two float16 numbers, which 6-bit scales and minima multiply, perhaps the fifth bits, and the nibbles.
template <int kBits>
struct ScaledNibbles {
  static constexpr Coding kCoding{Form::shifted, kBits};
  static constexpr int kGroups = 8, kBytes = 16 + 32 * kBits;

  static HOLDALL_INLINE void unpack(Rows rows, const auto& put) {
    const RowWords<4> header(rows);
    const RowWords<8> fifths(rows.from(16));
    const Vec<float> scale = half_of(header[0], 0), minimum = -half_of(header[0], 1);
    Words scales = field(header[1], 0, 63), minima = field(header[2], 0, 63);
#pragma GCC unroll 1
    for (int group = 0; group < kGroups; group += 2, scales >>= 16, minima >>= 16) {
      if (group == 4) {
        scales = field(header[3], 0, 15) | field(header[1], 2, 0x30);
        minima = field(header[3], 4, 15) | field(header[2], 2, 0x30);
      }
      const RowWords<8> low(rows.from(kBytes - 128 + 16 * group));
      HOLDALL_UNROLL
      for (int half = 0; half < 2; ++half) {
        const auto codes = HOLDALL_CODES {
          const Words nibbles = field(low[word], 4 * half, 15);
          return kBits == 4 ? nibbles : nibbles | field(fifths[word] >> group, half - 4, 16);
        };
        put(group + half, codes, scale * byte_of(scales, half), minimum * byte_of(minima, half));
      }
    }
  }
};

// Two halves of 128 weights, each with 64 bytes of nibbles and 32 of bit pairs. The scales, one for 16 weights, follow.
struct Q6_K {
  static constexpr Coding kCoding{Form::halved, 6};
  static constexpr int kGroups = 8, kBytes = 210;

  static HOLDALL_INLINE void unpack(Rows rows, const auto& put) {
    const RowWords<4> scales(rows.from(192));
    const Vec<float> scale = load_half(rows.from(208));
#pragma GCC unroll 1
    for (int half = 0; half < 2; ++half) {
      const RowWords<8> high(rows.from(128 + 32 * half));
      RowWords<8> low[2];
      HOLDALL_UNROLL
      for (int part = 0; part < 4; ++part) {
        if (part < 2) low[part] = RowWords<8>(rows.from(64 * half + 32 * part));
        const auto codes = HOLDALL_CODES {
          return field(low[part % 2][word], part / 2 * 4, 15) | field(high[word], 2 * part - 4, 0x30);
        };
        const Words four = scales[2 * half + part / 2];
        const int shift = 24 - part % 2 * 16;
        put(4 * half + part, codes, scale * as_floats(four << shift >> 24),
            scale * as_floats(four << (shift - 8) >> 24));
      }
    }
  }
};

#undef HOLDALL_CODES

// Calls body(encoding) with the type that has this number, in the order of ir/blocks.py.
template <class Body>
HOLDALL_INLINE auto with_encoding(int64_t number, const Body& body) {
  switch (number) {
    case 0: return body(Q8_0{});
    case 1: return body(Nibbles<Form::centred, 4>{});
    case 2: return body(Nibbles<Form::shifted, 4>{});
    case 3: return body(Nibbles<Form::centred, 5>{});
    case 4: return body(Nibbles<Form::shifted, 5>{});
    case 5: return body(ScaledNibbles<4>{});
    case 6: return body(ScaledNibbles<5>{});
    default: return body(Q6_K{});
  }
}

// Some rows of an operand [rows, blocks, bytes in a block], from one of their blocks on.
inline Rows rows_of(const Operand& blocks, int64_t row, int64_t block) {
  const int64_t pitch = blocks.strides[0];
  return {blocks.data + row * pitch + block * blocks.shape[2], pitch,
          std::min<int64_t>(kGroupRows, blocks.shape[0] - row)};
}

// Unpacks so many blocks of each row into groups that lie `pitch` apart.
template <class Encoding>
void unpack_blocks(Rows rows, int64_t blocks, Group* to, int64_t pitch) {
  for (int64_t block = 0; block < blocks; ++block, to += Encoding::kGroups * pitch) {
    const auto put = [&](int group, const auto& codes, Vec<float> first, Vec<float> second)
        __attribute__((always_inline)) {
      Group& own = to[group * pitch];
      HOLDALL_UNROLL
      for (int word = 0; word < kGroupWords; ++word) own.codes[word] = codes(word);
      own.first = first;
      own.second = second;
    };
    Encoding::unpack(rows.from(block * Encoding::kBytes), put);
  }
}

}  // namespace holdall::HOLDALL_ISA
