// Depthwise convolutions, where a product would have one column. These put neighbouring channels in a vector.
#include "kernels/conv_window.h"

namespace holdall::HOLDALL_ISA {
namespace {

constexpr int kWideVectors = 4;
constexpr int64_t kTaskTerms = 1 << 19;

// Calls visit(tap, source) for the taps of a pixel's window that lie inside the source.
template <class T, class Visit>
HOLDALL_INLINE void for_each_tap(const Patches<T>& patches, const T* image, int64_t row, int64_t column, Visit visit) {
  const auto& [down, across] = patches.window;
  const Images<T>& source = patches.source;
  for (int64_t tap_row = 0; tap_row < down.taps; ++tap_row) {
    const int64_t y = down.source(row, tap_row);
    if (!within(y, source.height)) continue;
    for (int64_t tap_column = 0; tap_column < across.taps; ++tap_column) {
      const int64_t x = across.source(column, tap_column);
      if (!within(x, source.width)) continue;
      visit(tap_row * across.taps + tap_column, image + y * source.row_stride + x * source.column_stride);
    }
  }
}

// More than one vector needs whole vectors of dense channels.
template <class T, int Vectors>
void correlate_channels(const Correlation<T> correlation, Range pixels, Range channels, T* weights) {
  constexpr int lanes = kLanes<T>;
  const Patches<T>& patches = correlation.patches;
  const Filters<T>& filters = correlation.filters;
  for (int64_t row = 0; row < patches.window.down.taps; ++row) {
    const int64_t width = patches.window.across.taps;
    const Matrix<T> taps{filters.data + row * filters.row_stride, filters.column_stride, filters.group_stride};
    copy_matrix(weights + row * width * Vectors * lanes, Vectors * lanes, taps.from(0, channels.begin), width,
                channels.count);
  }
  const int64_t count = Vectors > 1 ? lanes : channels.count, stride = Vectors > 1 ? 1 : patches.source.channel_stride;
  for_each_segment(patches.grid, pixels, [&](const Segment& segment) {
    const T* image = patches.source.at(segment.image, channels.begin, 0, 0);
    for (int64_t column = segment.column; column < segment.column + segment.count; ++column) {
      Vec<T> sums[Vectors] = {};
      for_each_tap(patches, image, segment.row, column, [&](int64_t tap, const T* values) {
        HOLDALL_UNROLL
        for (int part = 0; part < Vectors; ++part) {
          const Vec<T> weight = load(weights + (tap * Vectors + part) * lanes);
          sums[part] = fma(load_strided(values + part * lanes, stride, count), weight, sums[part]);
        }
      });
      for (int index = 0; index < correlation.addend_count; ++index) {
        const Images<T>& addend = correlation.addends[index];
        const T* values = addend.at(segment.image, channels.begin, segment.row, column);
        HOLDALL_UNROLL
        for (int part = 0; part < Vectors; ++part) {
          sums[part] += load_strided(values + part * lanes, Vectors > 1 ? 1 : addend.channel_stride, count);
        }
      }
      T* result = patches.grid.at(segment.image, channels.begin, segment.row, column);
      HOLDALL_UNROLL
      for (int part = 0; part < Vectors; ++part) {
        store_up_to(result + part * lanes, correlation.relu ? rectify(sums[part]) : sums[part], count);
      }
    }
  });
}

// At most one vector of channels. Each tap has a block's sum and a total in scratch.
template <class T>
void weight_grad_of_channels(const Patches<T> patches, const Images<T>& result, bool resume, Range channels,
                             T* scratch) {
  constexpr int lanes = kLanes<T>;
  const Images<T>& gradient = patches.grid;
  const int64_t taps = patches.window.taps(), period = gradient.height * gradient.width;
  T *sums = scratch, *totals = scratch + taps * lanes, *first = result.at(channels.begin, 0, 0, 0);
  std::fill_n(totals, taps * lanes, T{0});
  if (resume) copy_matrix<T>(totals, lanes, {first, 1, result.image_stride}, taps, channels.count);
  for (Range block{0, 0}; (block.begin = block.end()) < gradient.pixels();) {
    block.count = std::min(kSumBlock, period - block.begin % period);
    std::fill_n(sums, taps * lanes, T{0});
    for_each_segment(gradient, block, [&](const Segment& segment) {
      const T* image = patches.source.at(segment.image, channels.begin, 0, 0);
      for (int64_t column = segment.column; column < segment.column + segment.count; ++column) {
        const Vec<T> factor = load_strided<T>(gradient.at(segment.image, channels.begin, segment.row, column),
                                              gradient.channel_stride, channels.count);
        for_each_tap(patches, image, segment.row, column, [&](int64_t tap, const T* values) {
          const Vec<T> value = load_strided(values, patches.source.channel_stride, channels.count);
          store(sums + tap * lanes, fma(factor, value, load(sums + tap * lanes)));
        });
      }
    });
    for (int64_t at = 0; at < taps * lanes; at += lanes) store(totals + at, load(totals + at) + load(sums + at));
  }
  for (int64_t channel = 0; channel < channels.count; ++channel) {
    for (int64_t tap = 0; tap < taps; ++tap) first[channel * result.image_stride + tap] = totals[tap * lanes + channel];
  }
}

}  // namespace

size_t depthwise_scratch_bytes(const Operand& weight, int64_t groups) {
  return is_depthwise(weight, groups) ? weight.shape[2] * weight.shape[3] * kWideVectors * kVectorBytes : 0;
}

template <class T>
void correlate_depthwise(const Correlation<T>& correlation, Team& team) {
  constexpr int64_t wide = kWideVectors * kLanes<T>;
  const int64_t pixels = correlation.patches.grid.pixels(), channels = correlation.filters.groups;
  const int64_t task_pixels = ceil_div(kTaskTerms, channels * (correlation.patches.window.taps() + 1));
  bool dense = correlation.patches.source.channel_stride == 1;
  for (int index = 0; index < correlation.addend_count; ++index)
    dense &= correlation.addends[index].channel_stride == 1;
  team.for_each(ceil_div(pixels, task_pixels), [&](int64_t task, Worker worker) {
    const Range own{task * task_pixels, std::min(task_pixels, pixels - task * task_pixels)};
    T* weights = reinterpret_cast<T*>(worker.scratch);
    int64_t channel = 0;
    for (; dense && channel + wide <= channels; channel += wide) {
      correlate_channels<T, kWideVectors>(correlation, own, {channel, wide}, weights);
    }
    for (; dense && channel + wide / 2 <= channels; channel += wide / 2) {
      correlate_channels<T, kWideVectors / 2>(correlation, own, {channel, wide / 2}, weights);
    }
    for (; channel < channels; channel += kLanes<T>) {
      correlate_channels<T, 1>(correlation, own, {channel, std::min<int64_t>(kLanes<T>, channels - channel)}, weights);
    }
  });
}

template <class T>
void depthwise_weight_grad(const Patches<T>& patches, const Images<T>& result, bool resume, Team& team) {
  const int64_t channels = result.count;
  const int64_t task_channels =
      round_up(ceil_div(kTaskTerms, patches.grid.pixels() * patches.window.taps() + 1), kLanes<T>);
  team.for_each(ceil_div(channels, task_channels), [&](int64_t task, Worker worker) {
    const int64_t end = std::min(channels, (task + 1) * task_channels);
    for (int64_t channel = task * task_channels; channel < end; channel += kLanes<T>) {
      weight_grad_of_channels(patches, result, resume, {channel, std::min<int64_t>(kLanes<T>, end - channel)},
                              reinterpret_cast<T*>(worker.scratch));
    }
  });
}

template void correlate_depthwise(const Correlation<float>&, Team&);
template void correlate_depthwise(const Correlation<double>&, Team&);
template void depthwise_weight_grad(const Patches<float>&, const Images<float>&, bool, Team&);
template void depthwise_weight_grad(const Patches<double>&, const Images<double>&, bool, Team&);

}  // namespace holdall::HOLDALL_ISA
