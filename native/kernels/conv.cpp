// conv             inputs: x[N, C, H, W], w[O, C / groups, KH, KW], addends.  outputs: y[N, O, OH, OW].
// conv_input_grad  inputs: g[N, O, OH, OW], w, addends.                       outputs: dx[N, C, H, W].
//
// The output's channels are dense. Up to two addends of its shape and `relu` make the same epilogue as in matmul.
// conv_window.h lists the attributes. Both are products of patches and filters, in blocks that follow from the
// weight's shape and the attributes alone. conv_winograd.h has a shorter way for most 3 x 3 windows.
#include <numeric>

#include "kernels/conv_winograd.h"
#include "kernels/kernels.h"

namespace holdall::HOLDALL_ISA {
namespace {

// The order of the terms. A block takes some taps of some channels. Inside it the channel varies fastest, as it does
// in memory, unless channels are few, as in a photograph.
class TermOrder {
 public:
  struct Block {
    Range channels;
    Range taps;
  };

  TermOrder(int64_t channels, const Window& window)
      : channels_(channels), taps_(window.taps()), over_taps_(channels < 8 && channels < window.across.taps) {
    if (channels == 0 || taps_ == 0) return;
    const int64_t fitting = kMaxChunkDepth / taps_;
    const int64_t wanted = over_taps_
                               ? std::max<int64_t>(fitting, 1)
                               : std::clamp<int64_t>(fitting / kChannelUnit * kChannelUnit, kChannelUnit, kSumBlock);
    block_channels_ = std::min(wanted, channels);
    block_taps_ = kMaxChunkDepth / block_channels_;
  }

  bool over_taps() const { return over_taps_; }

  Block block_at(int64_t term) const {
    const int64_t channel = term / (block_channels_ * taps_) * block_channels_;
    const int64_t channels = std::min(block_channels_, channels_ - channel), tap = (term - channel * taps_) / channels;
    return {{channel, channels}, {tap, std::min(block_taps_, taps_ - tap)}};
  }

  // How far apart the terms of neighbouring channels, and of neighbouring taps, lie in a block.
  int64_t channel_step(const Block& block) const { return over_taps_ ? block.taps.count : 1; }
  int64_t tap_step(const Block& block) const { return over_taps_ ? 1 : block.channels.count; }

 private:
  static constexpr int64_t kChannelUnit = 16;

  int64_t channels_;
  int64_t taps_;
  bool over_taps_;
  int64_t block_channels_ = 1;
  int64_t block_taps_ = 1;
};

// Rows are pixels, columns are output channels, and the batch runs over groups.
template <class T>
class PatchProduct final : public Product<T> {
 public:
  explicit PatchProduct(const Correlation<T>& correlation)
      : correlation_(correlation),
        patches_(correlation.patches),
        filters_(correlation.filters),
        order_(filters_.inputs, patches_.window) {
    this->batch = filters_.groups;
    this->rows = patches_.grid.pixels();
    this->columns = filters_.outputs;
    this->depth = filters_.inputs * patches_.window.taps();
    this->addend_count = correlation.addend_count;
    this->relu = correlation.relu;
    this->ceiling = correlation.ceiling;
    if (patches_.is_source()) this->choose_left(patches_.source.column_stride, patches_.source.channel_stride);
  }

  Chunk chunk_at(int64_t begin) const override {
    const Block block = order_.block_at(begin);
    const int64_t terms = block.channels.count * block.taps.count;
    return {begin, terms, terms};
  }

  Matrix<T> left(int64_t group, Range pixels, Chunk chunk, T* spare, int64_t pitch) const override {
    const Block block = order_.block_at(chunk.begin);
    const int64_t channel = group * filters_.inputs + block.channels.begin;
    if (patches_.is_source()) {
      const Matrix<T> values = patches_.source.matrix().from(pixels.begin, channel);
      return this->as_chosen(values, pixels.count, chunk.depth, spare, pitch);
    }
    const int64_t width = patches_.window.across.taps;
    const int64_t first_row = block.taps.begin / width, first_column = block.taps.begin % width;
    const bool over_taps = order_.over_taps();
    for_each_segment(patches_.grid, pixels, [&](const Segment& segment) {
      for (Run run{0, channel, 0, 0, 0, over_taps}; run.place < chunk.depth; ++run.channel) {
        run.tap_row = first_row;
        run.tap_column = first_column;
        for (int64_t tap = 0; tap < block.taps.count;) {
          const int64_t taps = over_taps ? std::min(width - run.tap_column, block.taps.count - tap) : 1;
          run.length = over_taps ? taps : block.channels.count;
          patches_.copy_run(spare, pitch, segment, run);
          run.place += run.length;
          tap += taps;
          if ((run.tap_column += taps) == width) {
            run.tap_column = 0;
            ++run.tap_row;
          }
        }
      }
    });
    return {spare, pitch, 1};
  }

  void pack_right(int64_t group, Chunk chunk, Range outputs, Panels<T> panels, Prefetcher* ahead) const override {
    const Block block = order_.block_at(chunk.begin);
    const auto weights_of = [&](int64_t output, int64_t tap) {
      return Matrix<T>{filters_.at(group, output, block.channels.begin) + tap_offset(block.taps.begin + tap),
                       filters_.input_stride, filters_.output_stride};
    };
    if (block.taps.count == 1) return panels.pack(weights_of(outputs.begin, 0), outputs.count, ahead);
    for_each_panel(outputs, panels, [&](Range part, T* panel) {
      if (pack_by_transposing(block, filters_.at(group, part.begin, block.channels.begin), part.count, panel, ahead))
        return;
      for (int64_t tap = 0; tap < block.taps.count; ++tap) {
        copy_matrix(panel + tap * order_.tap_step(block) * kPitch, order_.channel_step(block) * kPitch,
                    weights_of(part.begin, tap), block.channels.count, part.count, ahead);
      }
    });
  }

  Region left_region(int64_t group, Range pixels, Chunk chunk) const override {
    const Range channels = order_.block_at(chunk.begin).channels;
    return patches_.region(pixels, {group * filters_.inputs + channels.begin, channels.count});
  }

  Region right_region(int64_t group, Chunk chunk, Range outputs) const override {
    return filters_.region(patches_.window, group, order_.block_at(chunk.begin).channels, outputs);
  }

  void locate(int operand, int64_t group, Range pixels, RowPlaces<T>& places) const override {
    const Images<T> images = operand == 0 ? patches_.grid : correlation_.addends[operand - 1];
    const T** starts = places.starts;
    for_each_segment(patches_.grid, pixels, [&](const Segment& segment) {
      const T* first = images.at(segment.image, group * filters_.outputs, segment.row, segment.column);
      for (int64_t pixel = 0; pixel < segment.count; ++pixel) *starts++ = first + pixel * images.column_stride;
    });
    places.column_stride = images.channel_stride;
  }

 private:
  using Block = TermOrder::Block;
  static constexpr int64_t kPitch = kTileColumns<T>;

  int64_t tap_offset(int64_t tap) const {
    const int64_t width = patches_.window.across.taps;
    return tap / width * filters_.row_stride + tap % width * filters_.column_stride;
  }

  // For weights whose taps lie close together, as in OIHW. It reads whole stretches and drops what is not wanted.
  bool pack_by_transposing(const Block& block, const T* corner, int64_t outputs, T* panel, Prefetcher* ahead) const {
    if (filters_.input_stride == 1 || filters_.output_stride == 1) return false;
    const int64_t first = tap_offset(block.taps.begin), stretch = tap_offset(block.taps.end() - 1) - first + 1;
    if (!within(stretch - 1, kMaxChunkDepth)) return false;
    int16_t places[kMaxChunkDepth];
    std::fill_n(places, stretch, -1);
    for (int64_t tap = 0; tap < block.taps.count; ++tap) {
      const int64_t offset = tap_offset(block.taps.begin + tap) - first;
      if (!within(offset, stretch) || places[offset] >= 0) return false;
      places[offset] = static_cast<int16_t>(tap * order_.tap_step(block));
    }
    const int64_t channels = block.channels.count, channel_step = order_.channel_step(block);
    if (stretch == block.taps.count && stretch == filters_.input_stride) {
      for (int64_t term = stretch; term < channels * stretch; ++term)
        places[term] = places[term - stretch] + channel_step;
      copy_rows_to_places(panel, kPitch, places, corner + first, filters_.output_stride, channels * stretch, outputs,
                          ahead);
      return true;
    }
    for (int64_t channel = 0; channel < channels; ++channel) {
      copy_rows_to_places(panel + channel * channel_step * kPitch, kPitch, places,
                          corner + first + channel * filters_.input_stride, filters_.output_stride, stretch, outputs,
                          ahead);
    }
    return true;
  }

  const Correlation<T>& correlation_;
  const Patches<T>& patches_;
  const Filters<T>& filters_;
  const TermOrder order_;
};

template <class T>
Correlation<T> correlation_of(const Call& call) {
  const Operand& weight = call.inputs[1];
  Correlation<T> correlation{{Images<T>::of(call.inputs[0]), Images<T>::of(call.outputs[0]), Window::of(call, weight)},
                             Filters<T>::of(weight, call.attrs[kGroupsAttr]),
                             static_cast<int>(call.inputs.size()) - 2,
                             {},
                             call.attrs[kReluAttr] != 0};
  if (call.attrs.size() > kCeilingAttr) correlation.ceiling = call.real(kCeilingAttr);
  for (int addend = 0; addend < correlation.addend_count; ++addend) {
    correlation.addends[addend] = Images<T>::of(call.inputs[2 + addend]);
  }
  return correlation;
}

template <class T>
void correlate(const Call& call, const Correlation<T>& correlation, Team& team) {
  if (suits_depthwise(correlation.filters, correlation.patches.window)) return correlate_depthwise(correlation, team);
  const PatchProduct<T> product(correlation);
  if constexpr (std::is_same_v<T, float>) {
    if (suits_winograd(call)) return correlate_winograd(correlation, product, team);
  }
  multiply(product, team);
}

// Input positions that are equal modulo the stride are reached by the same taps, so each such phase is a correlation
// with stride 1 over the gradient, and no term is a zero that the stride made.
struct Phase {
  WindowAxis axis;
  int64_t first_tap;
  int64_t tap_step;

  Phase(const WindowAxis& forward, int64_t phase) {
    tap_step = forward.stride / std::gcd(forward.stride, forward.dilation);
    const auto distance = [&](int64_t tap) { return phase - forward.source(0, tap); };
    for (first_tap = 0; first_tap < forward.taps && distance(first_tap) % forward.stride != 0;) ++first_tap;
    axis = {ceil_div(forward.taps - first_tap, tap_step), 1, -tap_step * forward.dilation / forward.stride,
            distance(first_tap) / forward.stride};
  }
};

template <class T>
Images<T> phase_of(Images<T> images, const Window& window, int64_t row, int64_t column) {
  images.data = images.at(0, 0, row, column);
  images.height = ceil_div(images.height - row, window.down.stride);
  images.width = ceil_div(images.width - column, window.across.stride);
  images.row_stride *= window.down.stride;
  images.column_stride *= window.across.stride;
  return images;
}

template <class T>
void input_grad(const Call& call, Team& team) {
  const Correlation<T> whole = correlation_of<T>(call);
  const Window& window = whole.patches.window;
  for (int64_t row = 0; row < std::min(window.down.stride, whole.patches.grid.height); ++row) {
    for (int64_t column = 0; column < std::min(window.across.stride, whole.patches.grid.width); ++column) {
      const Phase down(window.down, row), across(window.across, column);
      Correlation<T> part = whole;
      part.patches.window = {down.axis, across.axis};
      part.patches.grid = phase_of(whole.patches.grid, window, row, column);
      for (int addend = 0; addend < whole.addend_count; ++addend) {
        part.addends[addend] = phase_of(whole.addends[addend], window, row, column);
      }
      Filters<T>& filters = part.filters;
      std::swap(filters.inputs, filters.outputs);
      std::swap(filters.input_stride, filters.output_stride);
      filters.data += down.first_tap * filters.row_stride + across.first_tap * filters.column_stride;
      filters.row_stride *= down.tap_step;
      filters.column_stride *= across.tap_step;
      correlate(call, part, team);
    }
  }
}

size_t conv_scratch(const Call& call) {
  if (suits_winograd(call)) return winograd_scratch_bytes(call);
  const Operand &weight = call.inputs[1], &result = call.outputs[0];
  const int64_t groups = call.attrs[kGroupsAttr];
  const int64_t depth = call.inputs[0].shape[1] / groups * weight.shape[2] * weight.shape[3];
  return std::max(product_scratch_bytes(result.dtype, result.shape[0] * result.shape[2] * result.shape[3], depth,
                                        result.shape[1] / groups),
                  depthwise_scratch_bytes(weight, groups));
}

void conv(const Call& call, Team& team) {
  if (call.outputs[0].dtype == DType::f32) return correlate(call, correlation_of<float>(call), team);
  correlate(call, correlation_of<double>(call), team);
}

void conv_input_grad(const Call& call, Team& team) {
  if (call.outputs[0].dtype == DType::f32) return input_grad<float>(call, team);
  input_grad<double>(call, team);
}

}  // namespace

const Kernel conv_kernel{conv_scratch, conv};
const Kernel conv_input_grad_kernel{conv_scratch, conv_input_grad};

}  // namespace holdall::HOLDALL_ISA
