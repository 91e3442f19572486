// Depthwise and narrowly grouped convolutions, where a product would have too few columns to fill a vector. These put
// the channels of neighbouring groups in one.
#include "kernels/conv_window.h"

namespace holdall::HOLDALL_ISA {
namespace {

constexpr int kWideVectors = 4, kPixelsTogether = 3, kPixelsAhead = 16;
constexpr int64_t kTaskTerms = 1 << 19, kLeastTaskTerms = 1 << 16;

// Left to itself, GCC loads a shared factor again for each product.
template <class V>
HOLDALL_INLINE V in_register(V vector) {
#if defined(__AVX2__)
  asm("" : "+v"(vector));
#endif
  return vector;
}

// A pass reads a few channels of each pixel, a walk that the hardware does not foresee. So a visit to some pixels asks
// for the same channels of later ones.
template <int Vectors, class T>
HOLDALL_INLINE void fetch_ahead(const T* values, int64_t column_stride, int64_t pixels, Use use = Use::read) {
  const Span step = column_stride * sizeof(T);
  Span span = reinterpret_cast<Span>(values) + kPixelsAhead * step;
  for (; pixels > 0; --pixels, span += step) prefetch<Vectors * kVectorBytes>(span, use);
}

// The taps of one position that lie inside a source of `size` positions.
HOLDALL_INLINE Range taps_inside(const WindowAxis& axis, int64_t position, int64_t size) {
  int64_t begin = 0, end = axis.taps;
  while (begin < end && !within(axis.source(position, begin), size)) ++begin;
  while (begin < end && !within(axis.source(position, end - 1), size)) --end;
  return {begin, end - begin};
}

// The windows of one segment, for some channels.
template <class T>
class WindowRow {
 public:
  WindowRow(const Patches<T>& patches, const Segment& segment, int64_t channel)
      : across_(patches.window.across),
        rows_(taps_inside(patches.window.down, segment.row, patches.source.height)),
        width_(patches.source.width),
        column_stride_(patches.source.column_stride),
        row_step_(patches.window.down.dilation * patches.source.row_stride),
        top_(patches.source.at(segment.image, channel, patches.window.down.source(segment.row, rows_.begin), 0)),
        fresh_count_(std::min(patches.window.down.stride, rows_.count)),
        fresh_(top_ + (patches.window.down.dilation > 0 ? rows_.count - fresh_count_ : 0) * row_step_) {}

  template <int Vectors>
  HOLDALL_INLINE void fetch_beyond(int64_t column, int64_t pixels) const {
    const T* first = fresh_ + column * across_.stride * column_stride_;
    const int64_t count = pixels * std::min(across_.stride, across_.taps);
    for (int64_t row = 0; row < fresh_count_; ++row)
      fetch_ahead<Vectors>(first + row * row_step_, column_stride_, count);
  }

  bool is_whole(int64_t column) const {
    return within(across_.source(column, 0), width_) && within(across_.source(column, across_.taps - 1), width_);
  }

  // Calls visit(tap, source) for the taps of a pixel's window that lie inside the source.
  template <class Visit>
  HOLDALL_INLINE void for_each_tap(int64_t column, Visit visit) const {
    const Range columns = taps_inside(across_, column, width_);
    const T* first = top_ + across_.source(column, columns.begin) * column_stride_;
    const int64_t step = across_.dilation * column_stride_;
    for (int64_t row = rows_.begin; row < rows_.end(); ++row, first += row_step_) {
      const int64_t tap = row * across_.taps + columns.begin;
      if (columns.count == kCommonTaps) {
        HOLDALL_UNROLL
        for (int index = 0; index < kCommonTaps; ++index) visit(tap + index, first + index * step);
      } else {
        for (int64_t index = 0; index < columns.count; ++index) visit(tap + index, first + index * step);
      }
    }
  }

 private:
  static constexpr int kCommonTaps = 3;

  const WindowAxis across_;
  const Range rows_;
  const int64_t width_, column_stride_, row_step_;
  const T* const top_;
  const int64_t fresh_count_;  // Of the rows that the windows above did not reach.
  const T* const fresh_;
};

// The inputs of some output channels, where each reads its own. More than one vector needs whole, dense ones.
template <class T, int Vectors>
struct OwnInputs {
  static constexpr int kVectors = Vectors, kPixels = Vectors > 1 ? kPixelsTogether : 1;
  static constexpr int64_t per_output = 1;
  int64_t first, count, stride;

  OwnInputs(const Images<T>& source, const Filters<T>&, Range outputs)
      : first(outputs.begin), count(outputs.count), stride(source.channel_stride) {}

  HOLDALL_INLINE Vec<T> at(const T* values, int64_t) const {
    return Vectors > 1 ? load(values) : load_strided(values, stride, count);
  }

  static void pack_weights(const Filters<T>& filters, const Window& window, Range outputs, T* weights) {
    constexpr int64_t pitch = Vectors * kLanes<T>;
    for (int64_t row = 0; row < window.down.taps; ++row) {
      const Matrix<T> taps{filters.data + row * filters.row_stride, filters.column_stride, filters.group_stride};
      copy_matrix(weights + row * window.across.taps * pitch, pitch, taps.from(0, outputs.begin), window.across.taps,
                  outputs.count);
    }
  }
};

// Puts an output channel in each lane, with a row of `pitch` for each input at each tap.
template <class T>
void pack_group_weights(const Filters<T>& filters, const Window& window, Range outputs, T* weights, int64_t pitch) {
  const int64_t inputs = filters.inputs, input_stride = filters.input_stride;
  for (int64_t lane = 0; lane < outputs.count; ++lane) {
    const int64_t output = outputs.begin + lane;
    const Matrix<T> taps{filters.at(output / filters.outputs, output % filters.outputs, 0), filters.row_stride,
                         filters.column_stride};
    T* to = weights + lane;
    for (int64_t row = 0; row < window.down.taps; ++row) {
      for (int64_t column = 0; column < window.across.taps; ++column) {
        const T* from = taps.from(row, column).data;
        for (int64_t input = 0; input < inputs; ++input, to += pitch) *to = read(from + input * input_stride);
      }
    }
  }
}

// The inputs of some groups that each have one vector of inputs and one of outputs. Several need dense ones.
template <class T, int Vectors>
struct VectorInputs {
  static constexpr int kVectors = Vectors, kPixels = kPixelsTogether;
  static constexpr int64_t per_output = kLanes<T>;
  int64_t first, stride;

  VectorInputs(const Images<T>& source, const Filters<T>&, Range outputs)
      : first(outputs.begin), stride(source.channel_stride) {}

  HOLDALL_INLINE Vec<T> at(const T* values, int64_t input) const {
    return splat(read(values + input * (Vectors > 1 ? 1 : stride)));
  }

  static void pack_weights(const Filters<T>& filters, const Window& window, Range outputs, T* weights) {
    pack_group_weights(filters, window, outputs, weights, Vectors * kLanes<T>);
  }
};

// The inputs of one vector of output channels, where each reads those of a narrow group. If `Whole`, they are adjacent
// and fill a vector too.
template <class T, bool Whole>
struct GroupInputs {
  static constexpr int kVectors = 1, kPixels = 2 * kPixelsTogether;
  using Picks = decltype(Vec<T>{} < Vec<T>{});
  int64_t per_output, first, groups, stride;
  bool one_output;
  Picks group_starts{};

  GroupInputs(const Images<T>& source, const Filters<T>& filters, Range outputs)
      : per_output(filters.inputs),
        first(outputs.begin / filters.outputs * filters.inputs),
        groups(outputs.count / filters.outputs),
        stride(source.channel_stride),
        one_output(filters.outputs == 1) {
    for (int lane = 0; lane < kLanes<T>; ++lane) group_starts[lane] = lane / filters.outputs * filters.inputs;
  }

  HOLDALL_INLINE Vec<T> at(const T* values, int64_t input) const {
    if (!Whole && one_output) return load_strided(values + input * stride, per_output * stride, groups);
    const Vec<T> all = Whole ? load(values) : load_strided(values, stride, groups * per_output);
    return permute(all, group_starts + static_cast<int32_t>(input));
  }

  static void pack_weights(const Filters<T>& filters, const Window& window, Range outputs, T* weights) {
    pack_group_weights(filters, window, outputs, weights, kLanes<T>);
  }
};

// Neighbouring pixels, which share each load of a weight. The windows of several lie inside the source from side to
// side.
template <int Pixels, class T, class Inputs>
HOLDALL_INLINE void correlate_pixels(const Correlation<T>& correlation, const Inputs& inputs,
                                     const WindowRow<T>& windows, const T* weights, const Segment& segment,
                                     int64_t column, Range channels) {
  constexpr int lanes = kLanes<T>, Vectors = Inputs::kVectors;
  const Patches<T>& patches = correlation.patches;
  const int64_t count = Vectors > 1 ? lanes : channels.count;
  const int64_t step = patches.window.across.stride * patches.source.column_stride;
  Vec<T> sums[Pixels][Vectors];
  const auto for_sums = [&](auto visit) __attribute__((always_inline)) {
    HOLDALL_UNROLL
    for (int part = 0; part < Vectors; ++part) {
      HOLDALL_UNROLL
      for (int pixel = 0; pixel < Pixels; ++pixel) visit(sums[pixel][part], pixel, part * lanes);
    }
  };
  for_sums([](Vec<T>& sum, int, int) { sum = Vec<T>{}; });
  windows.template fetch_beyond<Vectors>(column, Pixels);
  windows.for_each_tap(column, [&](int64_t tap, const T* values) __attribute__((always_inline)) {
#pragma GCC unroll 1
    for (int64_t input = 0; input < inputs.per_output; ++input) {
      const T* own = weights + (tap * inputs.per_output + input) * Vectors * lanes;
      Vec<T> weight{};
      for_sums([&](Vec<T>& sum, int pixel, int lane) {
        if (pixel == 0) weight = in_register(load(own + lane));
        sum = fma(inputs.at(values + pixel * step + lane, input), weight, sum);
      });
    }
  });
  for (int index = 0; index < correlation.addend_count; ++index) {
    const Images<T>& addend = correlation.addends[index];
    const T* values = addend.at(segment.image, channels.begin, segment.row, column);
    fetch_ahead<Vectors>(values, addend.column_stride, Pixels);
    for_sums([&](Vec<T>& sum, int pixel, int lane) {
      sum += load_strided(values + pixel * addend.column_stride + lane, Vectors > 1 ? 1 : addend.channel_stride, count);
    });
  }
  if (correlation.relu) for_sums([&](Vec<T>& sum, int, int) { sum = rectify(sum, correlation.ceiling); });
  T* result = patches.grid.at(segment.image, channels.begin, segment.row, column);
  fetch_ahead<Vectors>(result, patches.grid.column_stride, Pixels, Use::write);
  for_sums([&](Vec<T>& sum, int pixel, int lane) {
    store_up_to(result + pixel * patches.grid.column_stride + lane, sum, count);
  });
}

template <class Inputs, class T>
__attribute__((flatten)) void correlate_channels(const Correlation<T> correlation, Range pixels, Range channels,
                                                 T* weights) {
  constexpr int together = Inputs::kPixels;
  const Patches<T>& patches = correlation.patches;
  const Inputs inputs(patches.source, correlation.filters, channels);
  Inputs::pack_weights(correlation.filters, patches.window, channels, weights);
  for_each_segment(patches.grid, pixels, [&](const Segment& segment) {
    const WindowRow<T> windows(patches, segment, inputs.first);
    for (int64_t column = segment.column, end = column + segment.count; column < end;) {
      if (together > 1 && column + together <= end && windows.is_whole(column) &&
          windows.is_whole(column + together - 1)) {
        correlate_pixels<together>(correlation, inputs, windows, weights, segment, column, channels);
        column += together;
      } else {
        correlate_pixels<1>(correlation, inputs, windows, weights, segment, column++, channels);
      }
    }
  });
}

// Each weight has a block's sum and a total in scratch.
template <class Inputs, class T>
void weight_grad_of_channels(const Patches<T> patches, const Images<T>& result, const Filters<T>& filters, bool resume,
                             Range channels, T* scratch) {
  constexpr int Vectors = Inputs::kVectors, lanes = kLanes<T>, pitch = Vectors * lanes;
  const Images<T>& gradient = patches.grid;
  const Inputs inputs(patches.source, filters, channels);
  const int64_t count = Vectors > 1 ? lanes : channels.count;
  const int64_t terms = patches.window.taps() * inputs.per_output, period = gradient.height * gradient.width;
  T *sums = scratch, *totals = scratch + terms * pitch, *first = result.at(channels.begin, 0, 0, 0);
  std::fill_n(totals, terms * pitch, T{0});
  if (resume) copy_matrix<T>(totals, pitch, {first, 1, result.image_stride}, terms, channels.count);
  for (Range block{0, 0}; (block.begin = block.end()) < gradient.pixels();) {
    block.count = std::min(kSumBlock, period - block.begin % period);
    std::fill_n(sums, terms * pitch, T{0});
    for_each_segment(gradient, block, [&](const Segment& segment) {
      const WindowRow<T> windows(patches, segment, inputs.first);
      for (int64_t column = segment.column; column < segment.column + segment.count; ++column) {
        const T* slopes = gradient.at(segment.image, channels.begin, segment.row, column);
        fetch_ahead<Vectors>(slopes, gradient.column_stride, 1);
        windows.template fetch_beyond<Vectors>(column, 1);
        Vec<T> factors[Vectors];
        HOLDALL_UNROLL
        for (int part = 0; part < Vectors; ++part) {
          factors[part] = load_strided(slopes + part * lanes, Vectors > 1 ? 1 : gradient.channel_stride, count);
        }
        windows.for_each_tap(column, [&](int64_t tap, const T* values) {
#pragma GCC unroll 1
          for (int64_t input = 0; input < inputs.per_output; ++input) {
            HOLDALL_UNROLL
            for (int part = 0; part < Vectors; ++part) {
              T* sum = sums + (tap * inputs.per_output + input) * pitch + part * lanes;
              store(sum, fma(factors[part], inputs.at(values + part * lanes, input), load(sum)));
            }
          }
        });
      }
    });
    for (int64_t at = 0; at < terms * pitch; at += lanes) store(totals + at, load(totals + at) + load(sums + at));
  }
  for (int64_t channel = 0; channel < channels.count; ++channel) {
    for (int64_t at = 0; at < terms; ++at) first[channel * result.image_stride + at] = totals[at * pitch + channel];
  }
}

// Calls body<Inputs>(channels) on parts that cover the channels. Only dense float32 goes several vectors at a time.
template <class T, int Vectors = sizeof(T) == 4 ? kWideVectors : 1, class Body>
void for_vectors(Range channels, const Filters<T>& filters, bool dense, const Body& body) {
  constexpr int64_t width = Vectors * kLanes<T>;
  const bool depthwise = filters.inputs == 1 && filters.outputs == 1;
  const bool fills_vector = filters.outputs == kLanes<T>;
  while (Vectors == 1 ? channels.count > 0 : (depthwise || fills_vector) && dense && channels.count >= width) {
    const Range part{channels.begin, std::min(width, channels.count)};
    if (depthwise) {
      body.template operator()<OwnInputs<T, Vectors>>(part);
    } else if (fills_vector) {
      body.template operator()<VectorInputs<T, Vectors>>(part);
    } else if (dense && part.count == width && filters.inputs == filters.outputs) {
      body.template operator()<GroupInputs<T, true>>(part);
    } else {
      body.template operator()<GroupInputs<T, false>>(part);
    }
    channels = {channels.begin + width, channels.count - width};
  }
  if constexpr (Vectors > 1) for_vectors<T, Vectors / 2>(channels, filters, dense, body);
}

}  // namespace

size_t depthwise_scratch_bytes(const Operand& weight, int64_t groups) {
  // In an input's gradient, a group's inputs and outputs change places.
  const auto [fewer, more] = std::minmax({weight.shape[0] / groups, weight.shape[1]});
  if (groups < 2 || (fewer >= kLanes<float> && more > kLanes<float>)) return 0;
  const int64_t terms = std::min(more * weight.shape[2] * weight.shape[3], kMaxChunkDepth);
  return 2 * terms * (more == 1 || fewer == kLanes<float> ? kWideVectors : 1) * kVectorBytes;
}

template <class T>
void correlate_depthwise(const Correlation<T>& correlation, Team& team) {
  const Filters<T>& filters = correlation.filters;
  const int64_t pixels = correlation.patches.grid.pixels(), channels = filters.groups * filters.outputs;
  const int64_t terms = pixels * channels * (correlation.patches.window.taps() * filters.inputs + 1);
  const int64_t sharers = std::clamp<int64_t>(terms / kLeastTaskTerms, 1, team.workers());
  const int64_t tasks = round_up(ceil_div(terms, kTaskTerms), sharers);
  // The longer side is cut, as in the products before and after, so that each part stays with its core.
  const bool by_pixels = pixels >= channels;
  const int64_t unit = by_pixels ? 1 : kWideVectors * kLanes<T>, length = by_pixels ? pixels : channels;
  const auto start = [&](int64_t task) { return std::min(ceil_div(length, unit) * task / tasks * unit, length); };
  bool dense = correlation.patches.source.channel_stride == 1;
  for (int index = 0; index < correlation.addend_count; ++index)
    dense &= correlation.addends[index].channel_stride == 1;
  team.for_each(tasks, [&](int64_t task, Worker worker) {
    const Range own{start(task), start(task + 1) - start(task)};
    const Range own_pixels = by_pixels ? own : Range{0, pixels}, own_channels = by_pixels ? Range{0, channels} : own;
    for_vectors<T>(own_channels, filters, dense, [&]<class Inputs>(Range part) {
      correlate_channels<Inputs>(correlation, own_pixels, part, reinterpret_cast<T*>(worker.scratch));
    });
  });
}

template <class T>
void depthwise_weight_grad(const Patches<T>& patches, const Images<T>& result, const Filters<T>& filters, bool resume,
                           Team& team) {
  const int64_t channels = result.count;
  int64_t shared = kWideVectors * kLanes<T>;
  while (shared > kLanes<T> && channels < shared * team.workers()) shared /= 2;
  const int64_t task_channels =
      round_up(ceil_div(kTaskTerms, patches.grid.pixels() * patches.window.taps() * filters.inputs + 1), shared);
  const bool dense = patches.source.channel_stride == 1 && patches.grid.channel_stride == 1;
  team.for_each(ceil_div(channels, task_channels), [&](int64_t task, Worker worker) {
    const Range own{task * task_channels, std::min(task_channels, channels - task * task_channels)};
    for_vectors<T>(own, filters, dense, [&]<class Inputs>(Range part) {
      weight_grad_of_channels<Inputs>(patches, result, filters, resume, part, reinterpret_cast<T*>(worker.scratch));
    });
  });
}

template void correlate_depthwise(const Correlation<float>&, Team&);
template void correlate_depthwise(const Correlation<double>&, Team&);
template void depthwise_weight_grad(const Patches<float>&, const Images<float>&, const Filters<float>&, bool, Team&);
template void depthwise_weight_grad(const Patches<double>&, const Images<double>&, const Filters<double>&, bool, Team&);

}  // namespace holdall::HOLDALL_ISA
