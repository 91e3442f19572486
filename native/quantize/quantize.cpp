// Rounds the grids that fit.h finds to what each kind of block can store, and lays out its bytes.
#include "quantize/quantize.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>

#include "quantize/fit.h"
#include "runtime/team.h"

namespace holdall {
namespace {

using namespace fit;

constexpr int kSpan = 256;  // The weights of one K-type block, or of eight of any other.
constexpr int kSpansInTask = 16;
constexpr float kLargestHalf = 65504, kSmallestNormalHalf = 0x1p-14f;

uint16_t half_bits(float value) {
  const float size = std::min(kLargestHalf, std::abs(value));
  const uint32_t bits = std::bit_cast<uint32_t>(size);
  const uint32_t rest = size < kSmallestNormalHalf ? static_cast<uint32_t>(std::nearbyint(size * 0x1p24f))
                                                   : (bits + 0xfff + (bits >> 13 & 1) - (112u << 23)) >> 13;
  return (value < 0 ? 0x8000 : 0) | rest;
}

// Writes the nearest float16, and gives its value.
float put_half(float value, uint8_t* to) {
  const uint16_t bits = half_bits(value), rest = bits & 0x7fff;
  to[0] = bits & 0xff, to[1] = bits >> 8;
  const float size = rest < 0x400 ? rest * 0x1p-24f : std::bit_cast<float>((uint32_t{rest} << 13) + (112u << 23));
  return value < 0 ? -size : size;
}

// Writes a unit that goes `count` times into `most`. Among the subnormals it rounds up, so as not to clip.
float put_unit(float most, int count, uint8_t* to) {
  return put_half(most / count + std::copysign(0x1p-25f, most / count), to);
}

// Byte i gets the low four bits of codes i and i + count.
void put_nibbles(const uint8_t* codes, int count, uint8_t* to) {
  for (int i = 0; i < count; ++i) to[i] = (codes[i] & 15) | codes[i + count] << 4;
}

// Each of 32 bytes gets the `Bits` bits above the fourth of every 32nd code.
template <int Bits>
void put_high_bits(const uint8_t* codes, uint8_t* to) {
  std::fill_n(to, 32, 0);
  for (int part = 0; part < 8 / Bits; ++part) {
    for (int i = 0; i < 32; ++i) to[i] |= codes[32 * part + i] >> 4 << Bits * part;
  }
}

// Q4_0, Q5_0 and Q8_0, or with an offset Q4_1 and Q5_1: 32 weights with a float16 scale.
template <int Bits, bool HasOffset>
struct Plain {
  static constexpr int kWeights = 32, kHead = HasOffset ? 4 : 2, kBytes = kHead + 4 * Bits;
  static constexpr int kHighest = (1 << (Bits - !HasOffset)) - 1;
  // Kernels multiply bytes by moving one's sign to the other, which -128 does not survive.
  static constexpr int kLowest = HasOffset ? 0 : Bits == 8 ? -kHighest : -kHighest - 1;

  static void encode(const float* numbers, const float* noise, uint8_t* to) {
    for (int first = 0; first < kSpan; first += kLanes * kWeights, to += kLanes * kBytes) {
      Groups<kWeights, kLowest, kHighest> groups;
      groups.load(numbers + first);
      Grid grid = HasOffset ? groups.shifted(std::numeric_limits<float>::infinity()) : groups.centred();
      for (int lane = 0; lane < kLanes; ++lane) {
        grid.scale[lane] = put_half(grid.scale[lane], to + lane * kBytes);
        if (HasOffset) grid.offset[lane] = put_half(grid.offset[lane], to + lane * kBytes + 2);
      }
      uint8_t codes[kLanes * kWeights];
      groups.encode(grid, noise + first, Bits == 8 ? 0 : -kLowest, codes);
      for (int lane = 0; lane < kLanes; ++lane) put_codes(codes + lane * kWeights, to + lane * kBytes + kHead);
    }
  }

  static void put_codes(const uint8_t* codes, uint8_t* to) {
    if constexpr (Bits == 8) {
      std::copy_n(codes, kWeights, to);
    } else if constexpr (Bits == 5) {
      std::fill_n(to, 4, 0);
      for (int i = 0; i < kWeights; ++i) to[i / 8] |= codes[i] >> 4 << i % 8;
      put_nibbles(codes, 16, to + 4);
    } else {
      put_nibbles(codes, 16, to);
    }
  }
};

// Q4_K and Q5_K: eight groups of 32, whose scales and offsets are six-bit multiples of two float16 units.
template <int Bits>
struct ShiftedK {
  static constexpr int kWeights = kSpan, kBytes = 16 + 32 * Bits, kGroups = 8, kParts = kGroups / kLanes;

  static void encode(const float* numbers, const float* noise, uint8_t* to) {
    Groups<32, 0, (1 << Bits) - 1> groups[kParts];
    Grid wanted[kParts];
    float widest = 0, deepest = 0;
    for (int part = 0; part < kParts; ++part) {
      groups[part].load(numbers + part * kSpan / kParts);
      wanted[part] = groups[part].shifted(0);
      for (int lane = 0; lane < kLanes; ++lane) {
        widest = std::max(widest, wanted[part].scale[lane]), deepest = std::max(deepest, -wanted[part].offset[lane]);
      }
    }
    const Lanes unit = all(put_unit(widest, 63, to)), depth_unit = all(put_unit(deepest, 63, to + 2));
    uint8_t scales[kGroups], depths[kGroups], codes[kSpan];
    for (int part = 0; part < kParts; ++part) {
      const Lanes scale = ratio_or_zero(wanted[part].scale, unit);
      const Lanes depth = ratio_or_zero(-wanted[part].offset, depth_unit);
      Best best;  // It holds the multiples. Rounding one changes which is best for the other.
      for (const float wider : {0.f, -1.f, 1.f}) {
        for (const float deeper : {0.f, -1.f, 1.f}) {
          const Grid multiples{nearest(scale + wider, 0, 63), nearest(depth + deeper, 0, 63)};
          best.offer(multiples, groups[part].error({unit * multiples.scale, -depth_unit * multiples.offset}));
        }
      }
      const int first = part * kSpan / kParts;
      groups[part].encode({unit * best.grid.scale, -depth_unit * best.grid.offset}, noise + first, 0, codes + first);
      for (int lane = 0; lane < kLanes; ++lane) {
        scales[part * kLanes + lane] = best.grid.scale[lane], depths[part * kLanes + lane] = best.grid.offset[lane];
      }
    }
    for (int i = 0; i < 4; ++i) {
      to[4 + i] = scales[i] | scales[i + 4] >> 4 << 6;
      to[8 + i] = depths[i] | depths[i + 4] >> 4 << 6;
      to[12 + i] = (scales[i + 4] & 15) | depths[i + 4] << 4;
    }
    if (Bits == 5) put_high_bits<1>(codes, to + 16);
    for (int pair = 0; pair < 4; ++pair) put_nibbles(codes + 64 * pair, 32, to + kBytes - 128 + 32 * pair);
  }
};

// Q6_K: sixteen groups of 16, whose scales are signed eight-bit multiples of a float16 unit.
struct CentredK {
  static constexpr int kWeights = kSpan, kBytes = 210, kParts = 16 / kLanes;

  static void encode(const float* numbers, const float* noise, uint8_t* to) {
    Groups<16, -32, 31> groups[kParts];
    Lanes wanted[kParts];
    float widest = 0;
    for (int part = 0; part < kParts; ++part) {
      groups[part].load(numbers + part * kSpan / kParts);
      wanted[part] = groups[part].centred().scale;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (std::abs(wanted[part][lane]) > std::abs(widest)) widest = wanted[part][lane];
      }
    }
    const Lanes unit = all(put_unit(widest, -128, to + 208));
    uint8_t codes[kSpan];
    for (int part = 0; part < kParts; ++part) {
      Best best;
      for (const float wider : {0.f, -1.f, 1.f}) {
        const Lanes multiple = nearest(ratio_or_zero(wanted[part], unit) + wider, -128, 127);
        best.offer({multiple}, groups[part].error({unit * multiple}));
      }
      const int first = part * kSpan / kParts;
      groups[part].encode({unit * best.grid.scale}, noise + first, 32, codes + first);
      for (int lane = 0; lane < kLanes; ++lane) to[192 + part * kLanes + lane] = int(best.grid.scale[lane]);
    }
    for (int half = 0; half < 2; ++half) {
      put_nibbles(codes + 128 * half, 64, to + 64 * half);
      put_high_bits<2>(codes + 128 * half, to + 128 + 32 * half);
    }
  }
};

// A number in (-0.5, 0.5), from the SplitMix64 generator.
float noise_at(uint64_t place) {
  uint64_t bits = place * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return (static_cast<int>(bits >> 48) - 32767.5f) / 65536;
}

template <class Block>
bool quantize_as(Team& team, std::span<const float> numbers, std::span<uint8_t> blocks, std::optional<uint64_t> key) {
  const int64_t count = std::ssize(numbers);
  if (count % Block::kWeights != 0 || count / Block::kWeights * Block::kBytes != std::ssize(blocks)) {
    throw std::invalid_argument("the numbers do not fill these blocks");
  }
  constexpr int64_t task_weights = kSpan * kSpansInTask;
  team.for_each((count + task_weights - 1) / task_weights, [&](int64_t task, Worker) {
    for (int64_t first = task * task_weights; first < std::min(count, (task + 1) * task_weights); first += kSpan) {
      const int64_t taken = std::min<int64_t>(kSpan, count - first);
      float span[kSpan] = {}, noise[kSpan] = {};
      std::memcpy(span, numbers.data() + first, taken * sizeof(float));
      int outside = 0;
      for (const float number : span) outside |= !(std::abs(number) <= kLargestHalf);
      if (outside) return team.fail({FaultKind::not_finite});
      uint8_t bytes[kSpan / Block::kWeights * Block::kBytes];
      for (int i = 0; key && i < kSpan; ++i) noise[i] = noise_at(*key + first + i);
      Block::encode(span, noise, bytes);
      std::copy_n(bytes, taken / Block::kWeights * Block::kBytes, &blocks[first / Block::kWeights * Block::kBytes]);
    }
  });
  return team.fault().kind == FaultKind::none;
}

}  // namespace

bool quantize(Team& team, std::string_view encoding, std::span<const float> numbers, std::span<uint8_t> blocks,
              std::optional<uint64_t> key) {
  const Team::Session session(team, nullptr);
  if (encoding == "q8_0") return quantize_as<Plain<8, false>>(team, numbers, blocks, key);
  if (encoding == "q4_0") return quantize_as<Plain<4, false>>(team, numbers, blocks, key);
  if (encoding == "q4_1") return quantize_as<Plain<4, true>>(team, numbers, blocks, key);
  if (encoding == "q5_0") return quantize_as<Plain<5, false>>(team, numbers, blocks, key);
  if (encoding == "q5_1") return quantize_as<Plain<5, true>>(team, numbers, blocks, key);
  if (encoding == "q4_k") return quantize_as<ShiftedK<4>>(team, numbers, blocks, key);
  if (encoding == "q5_k") return quantize_as<ShiftedK<5>>(team, numbers, blocks, key);
  if (encoding == "q6_k") return quantize_as<CentredK>(team, numbers, blocks, key);
  throw std::invalid_argument("no such encoding");
}

}  // namespace holdall
