// inputs:  x[N, C, H, W], g[N, O, OH, OW].
// outputs: dw[O, C / groups, KH, KW], dense in OHWI order.
//
// conv_window.h lists the attributes. The sum runs over pixels, in blocks that restart at each image, so the batch
// may come in pieces.
#include "kernels/conv_window.h"
#include "kernels/kernels.h"

namespace holdall::HOLDALL_ISA {
namespace {

// Rows are output channels, columns are (tap, input channel), and the batch runs over groups.
template <class T>
class WeightProduct final : public Product<T> {
 public:
  WeightProduct(const Patches<T>& patches, const Images<T>& result, int64_t groups, bool resume)
      : patches_(patches), gradient_(patches.grid), result_(result), inputs_(result.channels) {
    this->batch = groups;
    this->rows = result.count / groups;
    this->columns = inputs_ * patches.window.taps();
    this->depth = gradient_.pixels();
    this->resume = resume;
  }

  Chunk chunk_at(int64_t begin) const override {
    return periodic_chunk(begin, this->depth, gradient_.height * gradient_.width);
  }

  Matrix<T> left(int64_t group, Range outputs, Chunk chunk, T* spare, int64_t pitch) const override {
    const int64_t channel = group * this->rows + outputs.begin;
    if (gradient_.is_flat()) {
      const Matrix<T> values = gradient_.matrix().from(chunk.begin, channel).transposed();
      return this->as_chosen(values, outputs.count, chunk.depth, spare, pitch);
    }
    for_each_segment(gradient_, {chunk.begin, chunk.depth}, [&](const Segment& segment) {
      const Matrix<T> values{gradient_.at(segment.image, channel, segment.row, segment.column),
                             gradient_.channel_stride, gradient_.column_stride};
      copy_matrix(spare + segment.index, pitch, values, outputs.count, segment.count);
    });
    return {spare, pitch, 1};
  }

  void pack_right(int64_t group, Chunk chunk, Range columns, Panels<T> panels, Prefetcher* ahead) const override {
    if (!patches_.is_source()) {
      return for_each_panel(columns, panels, [&](Range part, T* panel) { pack_patches(group, chunk, part, panel); });
    }
    panels.pack(patches_.source.matrix().from(chunk.begin, group * inputs_ + columns.begin), columns.count, ahead);
  }

  Region left_region(int64_t group, Range outputs, Chunk chunk) const override {
    if (!gradient_.is_flat()) return {};
    return region_of(gradient_.matrix().from(chunk.begin, group * this->rows + outputs.begin), chunk.depth,
                     outputs.count);
  }

  Region right_region(int64_t group, Chunk chunk, Range columns) const override {
    const int64_t input = columns.begin % inputs_;
    return patches_.region({chunk.begin, chunk.depth},
                           {group * inputs_ + input, std::min(columns.count, inputs_ - input)});
  }

  void locate(int, int64_t group, Range outputs, RowPlaces<T>& places) const override {
    for (int64_t row = 0; row < outputs.count; ++row) {
      places.starts[row] = result_.at(group * this->rows + outputs.begin + row, 0, 0, 0);
    }
    places.column_stride = 1;
  }

 private:
  void pack_patches(int64_t group, Chunk chunk, Range columns, T* panel) const {
    // Runs that end inside a vector need slack at the end of a row, which is squeezed out afterwards.
    const int64_t pitch = kTileColumns<T> + (inputs_ % kLanes<T> == 0 ? 0 : kLanes<T>);
    const int64_t width = patches_.window.across.taps;
    for (int64_t column = columns.begin; column < columns.end();) {
      const int64_t tap = column / inputs_, input = column % inputs_;
      const Run run{column - columns.begin,
                    group * inputs_ + input,
                    tap / width,
                    tap % width,
                    std::min(inputs_ - input, columns.end() - column),
                    false};
      for_each_segment(gradient_, {chunk.begin, chunk.depth},
                       [&](const Segment& segment) { patches_.copy_run(panel, pitch, segment, run); });
      column += run.length;
    }
    if (pitch != kTileColumns<T>)
      copy_matrix<T>(panel, kTileColumns<T>, {panel, pitch, 1}, chunk.depth, kTileColumns<T>);
  }

  const Patches<T>& patches_;
  const Images<T>& gradient_;
  const Images<T>& result_;
  const int64_t inputs_;
};

template <class T>
void weight_grad(const Call& call, Team& team) {
  const Operand& weight = call.outputs[0];
  const Patches<T> patches{Images<T>::of(call.inputs[0]), Images<T>::of(call.inputs[1]), Window::of(call, weight)};
  const Images<T> result = Images<T>::of(weight);
  const int64_t groups = call.attrs[kGroupsAttr];
  const Filters<T> filters = Filters<T>::of(weight, groups);
  if (suits_depthwise(filters, patches.window))
    return depthwise_weight_grad(patches, result, filters, !call.first, team);
  multiply(WeightProduct<T>(patches, result, groups, !call.first), team);
}

size_t conv_weight_grad_scratch(const Call& call) {
  const Operand &gradient = call.inputs[1], &weight = call.outputs[0];
  const int64_t groups = call.attrs[kGroupsAttr], pixels = gradient.shape[0] * gradient.shape[2] * gradient.shape[3];
  return std::max(product_scratch_bytes(weight.dtype, weight.shape[0] / groups, pixels,
                                        weight.shape[1] * weight.shape[2] * weight.shape[3]),
                  depthwise_scratch_bytes(weight, groups));
}

void conv_weight_grad(const Call& call, Team& team) {
  if (call.outputs[0].dtype == DType::f32) return weight_grad<float>(call, team);
  weight_grad<double>(call, team);
}

}  // namespace

const Kernel conv_weight_grad_kernel{conv_weight_grad_scratch, conv_weight_grad};

}  // namespace holdall::HOLDALL_ISA
