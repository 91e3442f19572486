// The geometry that the three convolution kernels share. Their attributes are
//   stride_h, stride_w, pad_top, pad_left, dilation_h, dilation_w, groups, relu, and perhaps a ceiling for relu
// and their operands are in NCHW and OIHW order, with any strides. They are fast when channels lie last in memory.
#pragma once

#include "kernels/product.h"

namespace holdall::HOLDALL_ISA {

constexpr int kGroupsAttr = 6, kReluAttr = 7, kCeilingAttr = 8;

template <class T>
struct Images {
  T* data;
  int64_t count, channels, height, width;
  int64_t image_stride, channel_stride, row_stride, column_stride;

  static Images of(const Operand& operand) {
    const int64_t *shape = operand.shape, *strides = operand.strides;
    return {elements<T>(operand), shape[0],   shape[1],   shape[2],  shape[3],
            strides[0],           strides[1], strides[2], strides[3]};
  }

  int64_t pixels() const { return count * height * width; }

  T* at(int64_t image, int64_t channel, int64_t row, int64_t column) const {
    return data + image * image_stride + channel * channel_stride + row * row_stride + column * column_stride;
  }

  // Whether all pixels lie evenly spaced, so that `matrix` applies.
  bool is_flat() const {
    return (height == 1 || row_stride == width * column_stride) &&
           (count == 1 || image_stride == height * width * column_stride);
  }
  Matrix<T> matrix() const { return {data, column_stride, channel_stride}; }
};

// Position p of the result reads the source at origin + p * stride + tap * dilation, and zero outside it.
struct WindowAxis {
  int64_t taps, stride, dilation, origin;

  int64_t source(int64_t position, int64_t tap) const { return origin + position * stride + tap * dilation; }
  bool is_identity() const { return taps == 1 && stride == 1 && origin == 0; }
};

struct Window {
  WindowAxis down, across;

  static Window of(const Call& call, const Operand& weight) {
    const auto& attrs = call.attrs;
    return {{weight.shape[2], attrs[0], attrs[4], -attrs[2]}, {weight.shape[3], attrs[1], attrs[5], -attrs[3]}};
  }

  int64_t taps() const { return down.taps * across.taps; }
};

inline bool within(int64_t index, int64_t size) { return static_cast<uint64_t>(index) < static_cast<uint64_t>(size); }

// Pixels that are neighbours in one row of one image. `index` counts from the start of the range they came from.
struct Segment {
  int64_t index, image, row, column, count;
};

template <class T, class Visit>
HOLDALL_INLINE void for_each_segment(const Images<T>& grid, Range pixels, Visit visit) {
  const int64_t line = pixels.begin / grid.width;
  Segment segment{0, line / grid.height, line % grid.height, pixels.begin % grid.width, 0};
  for (; segment.index < pixels.count; segment.index += segment.count, segment.column = 0) {
    segment.count = std::min(grid.width - segment.column, pixels.count - segment.index);
    visit(segment);
    if (++segment.row == grid.height) {
      segment.row = 0;
      ++segment.image;
    }
  }
}

// Consecutive terms of a patch: channels at one tap, or else taps in one row of the window for one channel.
struct Run {
  int64_t place, channel, tap_row, tap_column, length;
  bool over_taps;
};

// The matrix, never held whole, that has a row of source values for each pixel of `grid`.
template <class T>
struct Patches {
  Images<T> source;
  Images<T> grid;
  Window window;

  // Whether it is the source's own matrix.
  bool is_source() const {
    return window.down.is_identity() && window.across.is_identity() && source.height == grid.height &&
           source.width == grid.width && source.is_flat();
  }

  // May write up to a vector past the run, so runs are copied in the order of their places.
  void copy_run(T* to, int64_t pitch, const Segment& segment, const Run& run) const {
    to += segment.index * pitch + run.place;
    const WindowAxis& across = window.across;
    const int64_t row = window.down.source(segment.row, run.tap_row), step = run.over_taps ? across.dilation : 0;
    const auto column_of = [&](int64_t pixel) { return across.source(segment.column + pixel, run.tap_column); };
    const bool row_inside = within(row, source.height);
    const auto inside = [&](int64_t pixel) {
      return row_inside && within(column_of(pixel), source.width) &&
             within(column_of(pixel) + (run.length - 1) * step, source.width);
    };
    const auto copy_border = [&](int64_t pixel) {
      for (int64_t term = 0; term < run.length; term += kLanes<T>) store(to + pixel * pitch + term, Vec<T>{});
      for (int64_t term = 0; run.over_taps && row_inside && term < run.length; ++term) {
        const int64_t column = column_of(pixel) + term * step;
        if (!within(column, source.width)) continue;
        to[pixel * pitch + term] = read(source.at(segment.image, run.channel, row, column));
      }
    };
    int64_t begin = 0, end = segment.count;
    while (begin < end && !inside(begin)) copy_border(begin++);
    while (begin < end && !inside(end - 1)) copy_border(--end);
    if (begin == end) return;
    const Matrix<T> values{source.at(segment.image, run.channel, row, column_of(begin)),
                           across.stride * source.column_stride,
                           run.over_taps ? step * source.column_stride : source.channel_stride};
    copy_matrix(to + begin * pitch, pitch, values, end - begin, run.length);
  }

  // The source rows that some pixels read, unless the window skips most of them.
  Region region(Range pixels, Range channels) const {
    if (is_source()) return region_of(source.matrix().from(pixels.begin, channels.begin), pixels.count, channels.count);
    if (!source.is_flat() || source.channel_stride != 1 || window.down.stride > window.down.taps) return {};
    const auto source_line = [&](int64_t pixel, bool lowest) {
      const int64_t line = pixel / grid.width, tap = lowest == (window.down.dilation > 0) ? window.down.taps - 1 : 0;
      const int64_t row = std::min(window.down.source(line % grid.height, tap), source.height - 1);
      return line / grid.height * source.height + std::max<int64_t>(row, 0);
    };
    const int64_t top = source_line(pixels.begin, false), lines = source_line(pixels.end() - 1, true) + 1 - top;
    return region_of(source.matrix().from(top * source.width, channels.begin), lines * source.width, channels.count);
  }
};

// The weights of one group after another. `inputs` and `outputs` count the channels of a group.
template <class T>
struct Filters {
  const T* data;
  int64_t groups, outputs, inputs;
  int64_t group_stride, output_stride, input_stride, row_stride, column_stride;

  static Filters of(const Operand& weight, int64_t groups) {
    const int64_t outputs = weight.shape[0] / groups, *strides = weight.strides;
    return {elements<T>(weight), groups,     outputs,    weight.shape[1], outputs * strides[0],
            strides[0],          strides[1], strides[2], strides[3]};
  }

  const T* at(int64_t group, int64_t output, int64_t input) const {
    return data + group * group_stride + output * output_stride + input * input_stride;
  }

  // All taps of some channels, if the taps lie last in memory.
  Region region(const Window& window, int64_t group, Range of_inputs, Range of_outputs) const {
    constexpr int64_t item = sizeof(T);
    const T* corner = at(group, of_outputs.begin, of_inputs.begin);
    const int64_t last_tap = (window.down.taps - 1) * row_stride + (window.across.taps - 1) * column_stride;
    if (std::min(input_stride, output_stride) <= std::max<int64_t>(last_tap, 0)) return {};
    const int64_t per_input = input_stride * item, per_output = output_stride * item;
    if (per_input < per_output) return {corner, of_outputs.count, of_inputs.count * per_input, per_output};
    return {corner, of_inputs.count, of_outputs.count * per_output, per_input};
  }
};

// A convolution, or one phase of the gradient of its input. The result is `patches.grid`.
template <class T>
struct Correlation {
  Patches<T> patches;
  Filters<T> filters;
  int addend_count;
  Images<T> addends[kMaxAddends];
  bool relu;
  T ceiling = INFINITY;
};

// Whether a vector of outputs holds whole groups, and either each has one output or their inputs fit in a vector too.
template <class T>
bool suits_depthwise(const Filters<T>& filters, const Window& window) {
  const int64_t inputs = filters.inputs, outputs = filters.outputs;
  if (filters.groups < 2 || inputs == 0 || outputs == 0 || inputs * window.taps() > kMaxChunkDepth) return false;
  if (outputs == kLanes<T>) return inputs == outputs;
  return outputs == 1 || (inputs <= outputs && kLanes<T> % outputs == 0);
}

size_t depthwise_scratch_bytes(const Operand& weight, int64_t groups);

template <class T>
void correlate_depthwise(const Correlation<T>& correlation, Team& team);

// `patches.grid` is the gradient of the convolution's result.
template <class T>
void depthwise_weight_grad(const Patches<T>& patches, const Images<T>& result, const Filters<T>& filters, bool resume,
                           Team& team);

}  // namespace holdall::HOLDALL_ISA
