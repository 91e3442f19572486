// The product of activations, rounded to int8, by the transpose of a weight in a block encoding.
//
// round_groups
//   inputs:  a[M, groups, 32], float32.
//   outputs: rounded[M, groups, 48], uint8, dense in the last two axes. Only `quantized_matmul` can read it.
//   attrs:   the weight's encoding.
// quantized_matmul
//   inputs:  rounded[M, blocks, 48 for each group of a block], weight[N, blocks, bytes in a block], both dense in the
//            last two axes, and up to two addends of the output's shape.
//   outputs: c[M, N], with dense rows. The sum may be cut between any two blocks.
//   attrs:   encoding, relu. The last piece of the sum leaves c = (total + addend 0) + addend 1, perhaps rectified.
//
// The weight may also be the 4-bit codes of ONNX's MatMulNBits, as blocks of 16 bytes. Float32 scales and zero points
// [N, ...] then take the addends' place, one for each 2^attrs[2] blocks, and the sum is not cut.
//
// This file is compiled once more for processors that have dot products of bytes.
#include "kernels/kernels.h"
#include "kernels/loops.h"
#include "kernels/product.h"
#include "kernels/quantized_sums.h"

namespace holdall::HOLDALL_ISA {
namespace {

constexpr int kRows = 4, kVectors = 2, kColumns = kVectors * kGroupRows;  // The register tile.
// So many groups are unpacked at a time. They and a task's rows stay in the second-level cache.
constexpr int64_t kChunkGroups = 64;
constexpr int64_t kMostTaskRows = 128, kTaskColumns = 128;
// So few rows would not repay storing what is unpacked. They pass over a task's part of the weight, which stays in the
// cache, in bands of 4, 2 and 1.
constexpr int kThinBands = 3;
constexpr int64_t kMostThinRows = 4, kThinTaskBytes = 1 << 16;
// Up to so many rows, the weight is unpacked in the order in which it lies, a few groups at a time.
constexpr int64_t kMostFewRows = 16, kFewGroups = 8;

// Each byte holds two neighbours, so the activations are put in the order in which the codes come apart.
struct OnnxNibbles {
  static constexpr int64_t kNumber = 8;
  static constexpr Coding kCoding{Form::shifted, 4};
  static constexpr int kGroups = 1, kBytes = 16;

  static HOLDALL_INLINE void unpack(Rows rows, const auto& put) {
    const RowWords<4> pairs(rows);
    const auto codes = [&](int word) __attribute__((always_inline)) {
      return field(pairs[word / 2], word % 2 * 4, 15);
    };
    put(0, codes, Vec<float>{}, Vec<float>{});
  }

  static HOLDALL_INLINE void reorder(int8_t* codes) {
    int8_t plain[kGroupTerms];
    std::memcpy(plain, codes, sizeof plain);
    for (int at = 0; at < kGroupTerms; ++at) codes[at] = plain[at / 8 * 8 + at % 4 * 2 + at % 8 / 4];
  }

  // Gives a group of `count` rows the factors that `unpack` left out.
  static HOLDALL_INLINE void read_factors(const Call& call, int64_t row, int64_t count, int64_t group,
                                          Vec<float>& first, Vec<float>& second) {
    const int64_t column = group >> call.attrs[2];
    const auto numbers = [&](const Operand& from) __attribute__((always_inline)) {
      const float* start = elements<float>(from) + row * from.strides[0];
      prefetch<1>(reinterpret_cast<Span>(start) + (from.strides[0] + column) * kGroupRows * sizeof(float));
      return load_strided(start + column * from.strides[1], from.strides[0], count);
    };
    first = numbers(call.inputs[2]);
    second = -first * numbers(call.inputs[3]);
  }
};

bool is_onnx(const Call& call) { return call.attrs[0] == OnnxNibbles::kNumber; }

template <class Body>
HOLDALL_INLINE auto with_encoding_of(const Call& call, const Body& body) {
  return is_onnx(call) ? body(OnnxNibbles{}) : with_encoding(call.attrs[0], body);
}

// What a sum starts from, for activations whose codes add up to `sums`: the first two of each word in the low 16 bits,
// and the others in the high.
int32_t start_of(int32_t sums, int zero) {
  const int32_t low = static_cast<int16_t>(sums), high = (sums - low) >> 16;
  return kHasDots ? -zero * (low + high) : (-zero * low & 0xffff) | -zero * high << 16;
}

HOLDALL_INLINE void store_bytes(int8_t* to, const Words (&codes)[kGroupTerms / kLanes<int32_t>]) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i low = _mm256_packs_epi32((__m256i)codes[0], (__m256i)codes[1]);
  const __m256i high = _mm256_packs_epi32((__m256i)codes[2], (__m256i)codes[3]);
  store(to, (Vec<int8_t>)permute((Words)_mm256_packs_epi16(low, high), Words{0, 4, 1, 5, 2, 6, 3, 7}));
#else
  typedef int8_t Bytes __attribute__((vector_size(kLanes<int32_t>)));
  HOLDALL_UNROLL
  for (const Words& part : codes) {
    const Bytes bytes = __builtin_convertvector(part, Bytes);
    std::memcpy(std::exchange(to, to + sizeof bytes), &bytes, sizeof bytes);
  }
#endif
}

HOLDALL_INLINE void round_group(const float* from, int64_t stride, Coding coding, Rounded& to) {
  constexpr int lanes = kLanes<float>, count = kGroupTerms / lanes;
  constexpr float kWhole = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  Vec<float> terms[count];
  Words codes[count], sizes{}, places, sums[2] = {};
  HOLDALL_UNROLL
  for (int part = 0; part < count; ++part) {
    terms[part] = load_strided(from + part * lanes * stride, stride, lanes);
    const Words size = (Words)terms[part] & INT32_MAX;  // As integers, so that a NaN is the largest.
    sizes = size > sizes ? size : sizes;
  }
  HOLDALL_UNROLL
  for (int lane = 0; lane < lanes; ++lane) places[lane] = lane % 4 / 2 * 16;
  const float scale = std::bit_cast<float>(max_lanes<int32_t>(sizes)) / 127, inverse = scale > 0 ? 1 / scale : 0;
  HOLDALL_UNROLL
  for (int part = 0; part < count; ++part) {
    codes[part] = (Words)(terms[part] * inverse + kWhole) - std::bit_cast<int32_t>(kWhole);
    sums[2 * part / count] += codes[part] << places;
  }
  store_bytes(to.codes, codes);
  const bool halved = coding.form == Form::halved;
  const int32_t first = sum_lanes<int32_t>(halved ? sums[0] : sums[0] + sums[1]), low = static_cast<int16_t>(first);
  to.starts[0] = start_of(first, zero_of(coding));
  to.starts[1] = halved ? start_of(sum_lanes<int32_t>(sums[1]), zero_of(coding)) : 0;
  to.scale = scale;
  to.sum = scale * static_cast<float>(low + ((first - low) >> 16));
}

void round_groups(const Call& call, Team& team) {
  const Operand &from = call.inputs[0], &to = call.outputs[0];
  const Coding coding = with_encoding_of(call, [](auto encoding) { return encoding.kCoding; });
  for_ranges(team, from.shape[0], from.shape[1] * kGroupTerms, [&](int64_t begin, int64_t end, Worker) {
    for (int64_t row = begin; row < end; ++row) {
      const float* terms = reinterpret_cast<const float*>(from.data) + row * from.strides[0];
      Rounded* rounded = reinterpret_cast<Rounded*>(to.data + row * to.strides[0]);
      for (int64_t group = 0; group < from.shape[1]; ++group) {
        round_group(terms + group * from.strides[1], from.strides[2], coding, rounded[group]);
        if (is_onnx(call)) OnnxNibbles::reorder(rounded[group].codes);
      }
    }
  });
}

float* output_at(const Call& call, int64_t row, int64_t column) {
  return reinterpret_cast<float*>(call.outputs[0].data) + row * call.outputs[0].strides[0] + column;
}

// Adds the addends to whole sums, and rectifies them.
void finish(const Call& call, Range rows, Range columns) {
  if (!call.last || is_onnx(call) || (call.inputs.size() == 2 && !call.attrs[1])) return;
  for (int64_t row = rows.begin; row < rows.end(); ++row) {
    for (int64_t column = columns.begin; column < columns.end(); column += kGroupRows) {
      const int64_t count = columns.end() - column;
      Vec<float> total = load_up_to(output_at(call, row, column), count);
      for (const Operand& addend : call.inputs.subspan(2)) {
        const float* from = reinterpret_cast<const float*>(addend.data) + row * addend.strides[0];
        total += load_strided(from + column * addend.strides[1], addend.strides[1], count);
      }
      store_up_to(output_at(call, row, column), call.attrs[1] ? rectify(total, INFINITY) : total, count);
    }
  }
}

// A few rows by whole vectors of columns, straight from the weight's bytes.
template <class Encoding, int kHeight>
void multiply_thin(const Call& call, int64_t top, Range columns) {
  constexpr int kGroupBytes = kGroupRows * Encoding::kBytes / Encoding::kGroups;
  const Operand &rounded = call.inputs[0], &weight = call.inputs[1];
  const int64_t pitch = rounded.strides[0];
  for (int64_t column = columns.begin; column < columns.end(); column += kGroupRows) {
    Rows rows{rows_of(weight, column, 0).start, weight.strides[0]};
    // The hardware follows so many short runs badly, so the next rows are fetched, in the order in which they lie.
    Span ahead = reinterpret_cast<Span>(rows.start) + kGroupRows * rows.pitch;
    const std::byte* terms = rounded.data + top * pitch;
    int64_t block = 0;
    Vec<float> totals[kHeight][1];
    HOLDALL_UNROLL
    for (int row = 0; row < kHeight; ++row) {
      totals[row][0] = call.first ? Vec<float>{} : load(output_at(call, top + row, column));
    }
    const auto add = [&](int group, const auto& codes, Vec<float> first, Vec<float> second)
        __attribute__((always_inline)) {
      if constexpr (std::is_same_v<Encoding, OnnxNibbles>) {
        Encoding::read_factors(call, column, kGroupRows, block, first, second);
      }
      // Left to itself, the compiler puts all of a block's requests first, and the core then waits for room for them.
      settle(totals[0][0]);
      asm volatile("" : "+r"(ahead));
      prefetch<kGroupBytes>(std::exchange(ahead, ahead + kGroupBytes));
      const std::byte* own = terms + group * sizeof(Rounded);
      add_group<Encoding::kCoding>(
          totals, [&](int row) -> const Rounded& { return *reinterpret_cast<const Rounded*>(own + row * pitch); },
          [&](int, int word) { return codes(word); }, [&](int) { return first; }, [&](int) { return second; });
    };
    for (const int64_t blocks = weight.shape[1]; block < blocks; ++block) {
      Encoding::unpack(std::exchange(rows, rows.from(Encoding::kBytes)), add);
      terms += Encoding::kGroups * sizeof(Rounded);
    }
    HOLDALL_UNROLL
    for (int row = 0; row < kHeight; ++row) store(output_at(call, top + row, column), totals[row][0]);
  }
}

// Some rows by some unpacked groups.
struct Tile {
  const std::byte* rounded;
  int64_t rounded_pitch;
  const Group* groups;
  int64_t count;
  float* totals;
  int64_t pitch;
  bool resume;
};

template <Coding kCoding, int kHeight>
void multiply_tile(const Tile& tile) {
  Vec<float> totals[kHeight][kVectors];
  const auto place = [&](int at) { return tile.totals + at / kVectors * tile.pitch + at % kVectors * kGroupRows; };
  HOLDALL_UNROLL
  for (int at = 0; at < kHeight * kVectors; ++at) {
    totals[at / kVectors][at % kVectors] = tile.resume ? load(place(at)) : Vec<float>{};
  }
  const std::byte* rounded = tile.rounded;
  const int64_t pitch = tile.rounded_pitch;
  const Group *groups = tile.groups, *const end = groups + tile.count * kVectors;
  for (; groups != end; groups += kVectors, rounded += sizeof(Rounded)) {
    add_group<kCoding>(
        totals, [&](int row) -> const Rounded& { return *reinterpret_cast<const Rounded*>(rounded + row * pitch); },
        [&](int vector, int word) { return groups[vector].codes[word]; },
        [&](int vector) { return groups[vector].first; }, [&](int vector) { return groups[vector].second; });
  }
  HOLDALL_UNROLL
  for (int at = 0; at < kHeight * kVectors; ++at) store(place(at), totals[at / kVectors][at % kVectors]);
}

using TileRoutine = void (*)(const Tile&);

void multiply_narrow_tile(TileRoutine routine, Tile tile, int64_t rows, int64_t columns) {
  float edge[kRows][kColumns] = {};
  float* const totals = std::exchange(tile.totals, edge[0]);
  const int64_t pitch = std::exchange(tile.pitch, kColumns);
  for (int64_t row = 0; tile.resume && row < rows; ++row) std::copy_n(totals + row * pitch, columns, edge[row]);
  routine(tile);
  for (int64_t row = 0; row < rows; ++row) std::copy_n(edge[row], columns, totals + row * pitch);
}

// What the loops need of an encoding.
struct Routines {
  int groups;
  void (*thin[kThinBands])(const Call&, int64_t, Range);
  void (*unpack)(Rows, int64_t, Group*, int64_t);
  TileRoutine tiles[kRows];
};

template <class Encoding, int... kIndex>
constexpr Routines routines_of(Encoding, std::integer_sequence<int, kIndex...>) {
  return {
      Encoding::kGroups,
      {multiply_thin<Encoding, 1>, multiply_thin<Encoding, 2>, multiply_thin<Encoding, 4>},
      unpack_blocks<Encoding>,
      {multiply_tile<Encoding::kCoding, kIndex + 1>...}};
}

// Unpacks some blocks of a vector's worth of the weight's rows, for one half of a tile.
void unpack_vector(const Call& call, const Routines& routines, int64_t row, Range blocks, Group* groups) {
  const Rows own = rows_of(call.inputs[1], row, blocks.begin);
  routines.unpack(own, blocks.count, groups, kVectors);
  for (int64_t at = 0; is_onnx(call) && at < blocks.count; ++at) {
    Group& group = groups[at * kVectors];
    OnnxNibbles::read_factors(call, row, own.count, blocks.begin + at, group.first, group.second);
  }
}

// Passes all the rows over one tile's width of unpacked blocks, and fetches `ahead` on the way.
void multiply_panel(const Call& call, const Routines& routines, Range rows, Range columns, Range blocks,
                    const Group* groups, Prefetcher ahead) {
  const Operand& rounded = call.inputs[0];
  const int64_t share = ceil_div(ahead.left(), ceil_div(rows.count, kRows)), pitch = call.outputs[0].strides[0];
  const bool resume = blocks.begin > 0 || !call.first;
  Tile tile{nullptr, rounded.strides[0], groups, blocks.count * routines.groups, nullptr, pitch, resume};
  for (int64_t row = rows.begin; row < rows.end(); row += kRows) {
    const int64_t height = std::min<int64_t>(kRows, rows.end() - row);
    tile.rounded = rounded.data + row * rounded.strides[0] + blocks.begin * rounded.shape[2];
    tile.totals = output_at(call, row, columns.begin);
    ahead.fetch(share);
    for (int next = kRows; next < 2 * kRows; ++next) {
      const Span span = reinterpret_cast<Span>(tile.totals) + next * pitch * sizeof(float);
      if (row + next < rows.end()) prefetch<kColumns * sizeof(float)>(span, Use::write);
    }
    if (columns.count == kColumns) {
      routines.tiles[height - 1](tile);
    } else {
      multiply_narrow_tile(routines.tiles[height - 1], tile, height, columns.count);
    }
  }
}

void multiply_rows(const Call& call, const Routines& routines, Range rows, Range columns, Group* groups) {
  const Operand& weight = call.inputs[1];
  const int64_t depth = weight.shape[1], most = kChunkGroups / routines.groups;
  const int64_t step = depth > 0 ? ceil_div(depth, ceil_div(depth, most)) : 1;
  for (int64_t block = 0; block == 0 || block < depth; block += step) {
    const Range blocks{block, std::min(step, depth - block)};
    for (int64_t column = columns.begin; column < columns.end(); column += kColumns) {
      const Range panel{column, std::min<int64_t>(kColumns, columns.end() - column)};
      for (int vector = 0; vector < kVectors; ++vector) {
        unpack_vector(call, routines, std::min(column + vector * kGroupRows, panel.end() - 1), blocks, groups + vector);
      }
      const bool wraps = panel.end() == columns.end();
      const bool goes_deeper = wraps && blocks.end() < depth;
      const int64_t next = goes_deeper ? columns.begin : std::min(panel.end(), weight.shape[0] - 1);
      const std::byte* start = rows_of(weight, next, goes_deeper ? blocks.end() : wraps ? 0 : block).start;
      const Prefetcher ahead({start, kColumns, step * weight.shape[2], weight.strides[0]});
      multiply_panel(call, routines, rows, panel, blocks, groups, ahead);
    }
  }
}

// Some rows by whole panels. The groups stay in the first-level cache, and the next panel's bytes are fetched between
// any two pieces of work.
void multiply_few(const Call& call, const Routines& routines, Range rows, Range columns, Group* groups) {
  const Operand &rounded = call.inputs[0], &weight = call.inputs[1];
  const int64_t depth = weight.shape[1], step = kFewGroups / routines.groups, pitch = call.outputs[0].strides[0];
  const int64_t pieces = kVectors + ceil_div(rows.count, kRows);
  const int64_t share = ceil_div(kColumns * step * weight.shape[2], pieces * kLineBytes);
  for (int64_t column = columns.begin; column < columns.end(); column += kColumns) {
    Span ahead = reinterpret_cast<Span>(rows_of(weight, column, 0).start) + kColumns * weight.strides[0];
    const auto fetch = [&] {
      for (int64_t line = 0; line < share; ++line) prefetch<kLineBytes>(std::exchange(ahead, ahead + kLineBytes));
    };
    for (int64_t block = 0; block == 0 || block < depth; block += step) {
      const int64_t count = std::min(step, depth - block);
      for (int vector = 0; vector < kVectors; ++vector) {
        fetch();
        unpack_vector(call, routines, column + vector * kGroupRows, {block, count}, groups + vector);
      }
      for (int64_t row = rows.begin; row < rows.end(); row += kRows) {
        fetch();
        routines.tiles[std::min<int64_t>(kRows, rows.end() - row) - 1](
            {rounded.data + row * rounded.strides[0] + block * rounded.shape[2], rounded.strides[0], groups,
             count * routines.groups, output_at(call, row, column), pitch, block > 0 || !call.first});
      }
    }
  }
}

size_t quantized_matmul_scratch(const Call&) { return kChunkGroups * kVectors * sizeof(Group); }

void quantized_matmul(const Call& call, Team& team) {
  const Operand& weight = call.inputs[1];
  const int64_t rows = call.outputs[0].shape[0], columns = call.outputs[0].shape[1];
  if (rows == 0 || columns == 0) return;
  const Routines routines = with_encoding_of(
      call, [](auto encoding) { return routines_of(encoding, std::make_integer_sequence<int, kRows>{}); });
  const int64_t height = round_up(ceil_div(rows, ceil_div(rows, kMostTaskRows)), kRows);
  const int64_t row_bytes = std::max<int64_t>(weight.shape[1] * weight.shape[2], 1);
  const int64_t wanted = rows <= kMostThinRows ? ceil_div(kThinTaskBytes, row_bytes) : kTaskColumns;
  const int64_t width = round_up(std::min(wanted, ceil_div(columns, 4 * team.workers())), kColumns);
  const int64_t across = ceil_div(columns, width);
  team.for_each(ceil_div(rows, height) * across, [&](int64_t task, Worker worker) {
    const int64_t top = task / across * height, begin = task % across * width;
    const Range own{top, std::min(height, rows - top)}, strip{begin, std::min(width, columns - begin)};
    Group* const groups = reinterpret_cast<Group*>(worker.scratch);
    const int64_t whole = rows <= kMostFewRows ? strip.count / kColumns * kColumns : 0;
    if (rows > kMostThinRows) {
      multiply_few(call, routines, own, {begin, whole}, groups);
    } else {
      for (int64_t row = own.begin, power = kThinBands - 1; power >= 0; --power) {
        for (; row + (1 << power) <= own.end(); row += 1 << power) routines.thin[power](call, row, {begin, whole});
      }
    }
    if (whole < strip.count) multiply_rows(call, routines, own, {begin + whole, strip.count - whole}, groups);
    finish(call, own, strip);
  });
}

}  // namespace

const Kernel round_groups_kernel{[](const Call&) { return size_t{0}; }, round_groups};
const Kernel quantized_matmul_kernel{quantized_matmul_scratch, quantized_matmul};

}  // namespace holdall::HOLDALL_ISA
