// A quad is 2 x 2 outputs. Its 4 x 4 inputs and each 3 x 3 filter are transformed to 16 points, the points are
// multiplied as 16 independent products over a block of channels, and the sums are transformed back and added to the
// outputs. Quads start at even rows and columns of each image.
#include "kernels/conv_winograd.h"

#include <array>

#include "kernels/product_division.h"

namespace holdall::HOLDALL_ISA {
namespace {

using V = Vec<float>;
template <size_t Count>
using Line = std::array<V, Count>;

constexpr int kWidth = kLanes<float>;
constexpr int kTaps = 9, kPoints = 16;
constexpr int64_t kLeastChannels = 16, kLeastSide = 4;

// The block of the sum, so changing it changes the bits. The direct product packs filters in halves of it.
constexpr int64_t kBlockChannels = 64;

// The transformed inputs of a task and the transformed filters of a group stay near the second-level cache.
constexpr int64_t kMaxTaskQuads = 16 * kTileRows;
constexpr int64_t kGroupOutputs = std::max(32, kTileColumns<float>);

// In floats. The odd line keeps the rows of a tile in different sets of the cache.
constexpr int64_t kQuadPitch = kPoints * kBlockChannels + kLineBytes / sizeof(float);
constexpr int64_t kPointPitch = Panels<float>::elements(kBlockChannels, kGroupOutputs);

struct Scratch {
  float taps[Panels<float>::elements(kMaxChunkDepth, kTileColumns<float> + kWidth)];
  float filters[kPoints][kPointPitch];
  float sums[kTileRows][kPoints][kGroupOutputs];
  float inputs[kMaxTaskQuads][kQuadPitch];  // Only as many as the call has quads.
};

HOLDALL_INLINE Line<4> transform_inputs(const Line<4>& x) {
  return {x[0] - x[2], x[1] + x[2], x[2] - x[1], x[1] - x[3]};
}

HOLDALL_INLINE Line<4> transform_taps(const Line<3>& w) {
  const V ends = w[0] + w[2];
  return {w[0], (ends + w[1]) * 0.5f, (ends - w[1]) * 0.5f, w[2]};
}

HOLDALL_INLINE Line<2> transform_sums(const Line<4>& m) { return {m[0] + m[1] + m[2], m[1] - m[2] - m[3]}; }

// Transforms the square get(row, column) along both axes, and gives the result to put(row, column, value).
template <size_t From, size_t To, class Get, class Put>
HOLDALL_INLINE void transform_square(Line<To> (&transform)(const Line<From>&), Get get, Put put) {
  Line<From> columns[To];
  HOLDALL_UNROLL
  for (size_t row = 0; row < From; ++row) {
    Line<From> line;
    HOLDALL_UNROLL
    for (size_t column = 0; column < From; ++column) line[column] = get(row, column);
    const Line<To> half_done = transform(line);
    HOLDALL_UNROLL
    for (size_t column = 0; column < To; ++column) columns[column][row] = half_done[column];
  }
  HOLDALL_UNROLL
  for (size_t column = 0; column < To; ++column) {
    const Line<To> done = transform(columns[column]);
    HOLDALL_UNROLL
    for (size_t row = 0; row < To; ++row) put(row, column, done[row]);
  }
}

// The first output of a quad.
struct Quad {
  int64_t image, row, column;
};

// What follows a block's sums: the total so far, and after the last block the epilogue.
struct Ending {
  Images<float> addends[1 + kMaxAddends] = {};
  int count = 0;
  bool relu;
  bool dense;  // Whole vectors of neighbouring channels.
};

int64_t count_quads(const Images<float>& grid) {
  return grid.count * ceil_div(grid.height, 2) * ceil_div(grid.width, 2);
}

class WinogradTask {
 public:
  WinogradTask(const Correlation<float>& correlation, const Product<float>& direct, Scratch& scratch, Range quads)
      : correlation_(correlation),
        patches_(correlation.patches),
        direct_(direct),
        scratch_(scratch),
        count_(quads.count) {
    Images<float> halved = patches_.grid;
    halved.height = ceil_div(halved.height, 2);
    halved.width = ceil_div(halved.width, 2);
    for_each_segment(halved, quads, [&](const Segment& segment) {
      for (int64_t at = 0; at < segment.count; ++at) {
        quads_[segment.index + at] = {segment.image, 2 * segment.row, 2 * (segment.column + at)};
      }
    });
  }

  void add_block(Range channels, Range outputs) {
    for (int64_t index = 0; index < count_; ++index) transform_quad(quads_[index], channels, scratch_.inputs[index]);
    for (int64_t begin = outputs.begin; begin < outputs.end(); begin += kGroupOutputs) {
      const Range group{begin, std::min(kGroupOutputs, outputs.end() - begin)};
      transform_filters(channels, group);
      const Ending ending = ending_of(channels, group);
      const auto write = ending.dense ? &WinogradTask::write_quad<true> : &WinogradTask::write_quad<false>;
      Prefetcher next = group.end() < outputs.end()
                            ? filters_of(channels.begin, {group.end(), outputs.end() - group.end()})
                            : filters_of(channels.end(), outputs);
      const int64_t share = ceil_div(next.left(), ceil_div(count_, kTileRows) * kPoints);
      for (int64_t top = 0, height; top < count_; top += height) {
        height = next_band_rows(count_ - top);
        multiply_points({top, height}, channels.count, group, next, share);
        for (int64_t row = 0; row < height; ++row) {
          (this->*write)(quads_[top + row], scratch_.sums[row], ending, group);
        }
      }
    }
  }

 private:
  // The first group of `outputs`, for the block that starts at `channel`.
  Prefetcher filters_of(int64_t channel, Range outputs) const {
    const Filters<float>& filters = correlation_.filters;
    return Prefetcher(filters.region(patches_.window, 0, {channel, std::min(kBlockChannels, filters.inputs - channel)},
                                     {outputs.begin, std::min(kGroupOutputs, outputs.count)}));
  }

  __attribute__((flatten, noinline)) void transform_quad(const Quad& quad, Range channels, float* points) const {
    const Images<float> source = patches_.source;
    // The gradient's window runs backwards.
    const auto lowest = [](const WindowAxis& axis, int64_t position) {
      return std::min(axis.source(position, 0), axis.source(position, 2));
    };
    const int64_t top = lowest(patches_.window.down, quad.row), left = lowest(patches_.window.across, quad.column);
    const bool dense = source.channel_stride == 1 && channels.count % kWidth == 0;
    alignas(kAlignment) static constexpr float kZeros[kBlockChannels] = {};
    alignas(kAlignment) float gathered[4][4][kBlockChannels];
    const float* pixels[4][4];
    for (int row = 0; row < 4; ++row) {
      for (int column = 0; column < 4; ++column) {
        const bool inside = within(top + row, source.height) && within(left + column, source.width);
        const float*& pixel = pixels[row][column] =
            inside ? source.at(quad.image, channels.begin, top + row, left + column) : kZeros;
        // The next quad adds two columns.
        if (inside && column >= 2) prefetch(reinterpret_cast<Span>(pixel) + 2 * source.column_stride * sizeof(float));
        if (dense || !inside) continue;
        for (int64_t at = 0; at < channels.count; at += kWidth) {
          store(gathered[row][column] + at,
                load_strided(pixel + at * source.channel_stride, source.channel_stride, channels.count - at));
        }
        pixel = gathered[row][column];
      }
    }
    for (int64_t at = 0; at < channels.count; at += kWidth) {
      transform_square(
          transform_inputs, [&](int row, int column) { return load(pixels[row][column] + at); },
          [&](int row, int column, V point) { store(points + (row * 4 + column) * kBlockChannels + at, point); });
    }
  }

  __attribute__((flatten, noinline)) void transform_filters(Range channels, Range outputs) const {
    constexpr int64_t width = kTileColumns<float>;
    const bool backwards = patches_.window.down.dilation < 0;
    for_each_panel(outputs, Panels<float>{scratch_.filters[0], kBlockChannels}, [&](Range part, float* panel) {
      for (int64_t done = 0, count; done < channels.count; done += count) {
        const Chunk chunk = direct_.chunk_at((channels.begin + done) * kTaps);
        direct_.pack_right(0, chunk, part, {scratch_.taps, chunk.depth}, nullptr);
        count = chunk.depth / kTaps;
        const int64_t step = backwards ? -count * width : count * width;
        const float* first = scratch_.taps - (backwards ? (kTaps - 1) * step : 0);
        for (int64_t at = 0; at < count * width; at += kWidth) {
          float* points = panel + done * width + at;
          transform_square(
              transform_taps, [&](int row, int column) { return load(first + (row * 3 + column) * step + at); },
              [&](int row, int column, V point) { store(points + (row * 4 + column) * kPointPitch, point); });
        }
      }
    });
  }

  HOLDALL_INLINE void fetch_results(const Quad& quad, int64_t output) const {
    const Images<float>& grid = patches_.grid;
    const Span corner = reinterpret_cast<Span>(grid.at(quad.image, output, quad.row, quad.column));
    for (int pixel = 0; pixel < 4; ++pixel) {
      const int64_t offset = pixel / 2 * grid.row_stride + pixel % 2 * grid.column_stride;
      prefetch<kGroupOutputs * sizeof(float)>(corner + offset * sizeof(float), Use::write);
    }
  }

  void multiply_points(Range quads, int64_t channels, Range outputs, Prefetcher& next, int64_t share) {
    band_.depth = band_.block = channels;
    for (int point = 0; point < kPoints; ++point) {
      band_.left = {scratch_.inputs[quads.begin] + point * kBlockChannels, kQuadPitch, 1};
      band_.right = {scratch_.filters[point], kBlockChannels};
      for (int row = 0; row < kTileRows; ++row) band_.totals[row] = scratch_.sums[row][point];
      if (point < quads.count) fetch_results(quads_[quads.begin + point], outputs.begin);
      band_.ahead.clear();
      band_.ahead.add(next, share);
      multiply_band(band_, static_cast<int>(quads.count), 0, round_up(outputs.count, kWidth));
    }
  }

  Ending ending_of(Range channels, Range outputs) const {
    const bool last = channels.end() == correlation_.filters.inputs;
    Ending ending{.relu = last && correlation_.relu, .dense = outputs.count % kWidth == 0};
    if (channels.begin > 0) ending.addends[ending.count++] = patches_.grid;
    for (int index = 0; last && index < correlation_.addend_count; ++index) {
      ending.addends[ending.count++] = correlation_.addends[index];
      ending.dense &= correlation_.addends[index].channel_stride == 1;
    }
    return ending;
  }

  template <bool Dense>
  __attribute__((flatten, noinline)) void write_quad(Quad quad, const float (&sums)[kPoints][kGroupOutputs],
                                                     const Ending& ending, Range outputs) const {
    const Images<float> grid = patches_.grid;
    const int64_t rows = grid.height - quad.row, columns = grid.width - quad.column;
    for (int64_t at = 0; at < outputs.count; at += kWidth) {
      const int64_t lanes = Dense ? kWidth : outputs.count - at;
      V values[2][2];
      const auto for_pixels = [&](const Images<float>& images, auto visit) {
        float* const corner = images.at(quad.image, outputs.begin + at, quad.row, quad.column);
        HOLDALL_UNROLL
        for (int pixel = 0; pixel < 4; ++pixel) {
          const int row = pixel / 2, column = pixel % 2;
          if (pixel > 0 && (row >= rows || column >= columns)) continue;
          visit(values[row][column], corner + row * images.row_stride + column * images.column_stride);
        }
      };
      transform_square(
          transform_sums, [&](int row, int column) { return load(sums[row * 4 + column] + at); },
          [&](int row, int column, V sum) { values[row][column] = sum; });
      for (const Images<float>& addend : std::span(ending.addends, ending.count)) {
        for_pixels(addend, [&](V& value, const float* from) {
          value += load_strided(from, Dense ? 1 : addend.channel_stride, lanes);
        });
      }
      for_pixels(grid, [&](V value, float* to) {
        store_up_to(to, ending.relu ? rectify(value, correlation_.ceiling) : value, lanes);
      });
    }
  }

  const Correlation<float>& correlation_;
  const Patches<float>& patches_;
  const Product<float>& direct_;
  Scratch& scratch_;
  const int64_t count_;
  Quad quads_[kMaxTaskQuads];
  Band<float> band_;
};

}  // namespace

bool suits_winograd(const Call& call) {
  const Operand &source = call.inputs[0], &result = call.outputs[0];
  const Window window = Window::of(call, call.inputs[1]);
  const auto is_plain = [](const WindowAxis& axis) { return axis.taps == 3 && axis.stride == 1 && axis.dilation == 1; };
  return result.dtype == DType::f32 && call.attrs[kGroupsAttr] == 1 && is_plain(window.down) &&
         is_plain(window.across) && source.shape[1] >= kLeastChannels &&
         std::min(result.shape[2], result.shape[3]) >= kLeastSide;
}

size_t winograd_scratch_bytes(const Call& call) {
  const int64_t quads = std::min(count_quads(Images<float>::of(call.outputs[0])), kMaxTaskQuads);
  return offsetof(Scratch, inputs) + quads * sizeof Scratch::inputs[0];
}

void correlate_winograd(const Correlation<float>& correlation, const Product<float>& direct, Team& team) {
  const int64_t channels = correlation.filters.inputs;
  const ProductSizes sizes{1, count_quads(correlation.patches.grid), direct.columns, channels * kPoints, false};
  if (sizes.rows == 0 || sizes.columns == 0) return;
  const Division division(sizes, kMaxTaskQuads, kTileColumns<float>, kWidth, team.workers());
  team.for_each(division.tasks(), [&](int64_t index, Worker worker) {
    const Division::Part part = division.part(index);
    WinogradTask task(correlation, direct, *reinterpret_cast<Scratch*>(worker.scratch), part.rows);
    for (int64_t begin = 0; begin < channels && !team.should_stop(worker); begin += kBlockChannels) {
      task.add_block({begin, std::min(kBlockChannels, channels - begin)}, part.columns);
    }
  });
}

}  // namespace holdall::HOLDALL_ISA
