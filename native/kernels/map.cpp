// A chain of elementwise instructions, interpreted over chunks that stay in the first-level cache.
#include <array>
#include <numeric>

#include "kernels/copy.h"
#include "kernels/dtypes.h"
#include "kernels/kernels.h"
#include "kernels/map_routines.h"

namespace holdall::HOLDALL_ISA {
namespace {

constexpr int64_t kChunk = 512;
constexpr int64_t kTransposedRows = 16;
constexpr int kInstructionWords = 5;
constexpr int kMaxValues = kMaxMapOperands + kMaxMapInstructions;

using ValueSet = uint64_t;
static_assert(kMaxValues <= 64);
constexpr ValueSet only(int value) { return ValueSet{1} << value; }

// The attributes of a call, by name.
struct Chain {
  const Call& call;
  const int inputs = call.inputs.size(), outputs = call.outputs.size(), instructions = call.attrs[0];

  int values() const { return inputs + instructions; }
  const int64_t* words(int instruction) const { return call.attrs.data() + 1 + instruction * kInstructionWords; }
  int output_value(int output) const { return words(instructions)[output]; }
  DType dtype(int value) const { return value < inputs ? call.inputs[value].dtype : DType(words(value - inputs)[1]); }
  MapOp op(int value) const { return MapOp(words(value - inputs)[0]); }
  bool is_made_from_floats(int value) const { return dtype(words(value - inputs)[2]) == DType::f32; }
  // Whether a value is `a < b` on float32.
  bool is_float_less(int value) const {
    return value >= inputs && op(value) == MapOp::less && is_made_from_floats(value);
  }
  // Whether a value is a sum, a difference or a product of float32 numbers.
  bool is_float_arithmetic(int value) const {
    return value >= inputs && is_pairable(op(value)) && dtype(value) == DType::f32 && is_made_from_floats(value);
  }

  // Those that just one operand of one instruction reads, and no output takes.
  ValueSet read_once() const {
    ValueSet once = 0, again = 0;
    for (int index = 0; index < instructions; ++index) {
      for (int position = 0; position < operand_count(MapOp(words(index)[0])); ++position) {
        again |= once & only(words(index)[2 + position]);
        once |= only(words(index)[2 + position]);
      }
    }
    for (int output = 0; output < outputs; ++output) again |= only(output_value(output));
    return once & ~again;
  }

  bool is_copy() const { return instructions == 0 && outputs == 1; }

  // Room for one value of one chunk.
  int64_t slot_bytes() const {
    int64_t widest = 1;
    for (int value = 0; value < values(); ++value) widest = std::max(widest, item_bytes(dtype(value)));
    return std::min(kChunk, round_up(call.outputs[0].count(), kMapGroup)) * widest;
  }
};

using MapLoops = Loops<kMaxMapOperands>;
using MapTiles = Tiles<kMaxMapOperands>;

// The outputs come first, so that the first output's layout orders the loops.
MapLoops loops_of(const Call& call) {
  AxesOf axes[kMaxMapOperands];
  int operands = 0;
  for (const Operand& output : call.outputs) axes[operands++] = {&output};
  for (const Operand& input : call.inputs) axes[operands++] = {&input};
  return MapLoops(axes, call.outputs[0].rank, Order::by_stride, operands);
}

// A chunk is part of one long row, or several short rows.
MapTiles cut_into_chunks(MapLoops& loops) {
  const bool transposed = loops.choose_rows();
  const int64_t widest = transposed ? kChunk / std::min(loops.rows(), kTransposedRows) : kChunk;
  const int64_t width = std::min(loops.columns(), widest), height = kChunk / width;
  // Only a whole number of groups can be used where it lies.
  const int64_t multiple = kMapGroup / std::gcd(width, kMapGroup);
  return {loops, std::min(loops.rows(), height >= multiple ? height - height % multiple : height), width};
}

// How a chain runs on the chunks of one call.
class Program {
 public:
  Program(const Chain& chain, const MapTiles& chunks)
      : chain_(chain), chunks_(chunks), loops_(chunks.loops), slot_bytes_(chain.slot_bytes()) {
    classify_inputs();
    decode();
    place_outputs();
    assign_slots();
    find_unread();
    find_streams();
  }

  void run(int64_t begin, int64_t end, std::byte* scratch) const {
    Frame frame;
    frame.scratch = scratch;
    for (int value = 0; value < chain_.values(); ++value) frame.places[value] = slot(frame, value);
    chunks_.visit(begin, end, [&](const auto& offset, int64_t rows, int64_t columns) {
      for (int operand = 0; operand < loops_.operands; ++operand)
        frame.corners[operand] = data(operand) + offset(operand);
      run_chunk(frame, rows, columns);
    });
  }

 private:
  // What one task remembers from chunk to chunk.
  struct Frame {
    std::byte* scratch;
    std::byte* places[kMaxValues];
    std::byte* corners[kMaxMapOperands];
    std::byte* loaded_from[kMaxMapOperands];
    int64_t rows = 0, columns = 0;
  };

  std::byte* data(int operand) const {
    const Call& call = chain_.call;
    return operand < chain_.outputs ? call.outputs[operand].data : call.inputs[operand - chain_.outputs].data;
  }

  std::byte* slot(const Frame& frame, int value) const { return frame.scratch + slots_[value] * slot_bytes_; }

  bool is_dense(int operand, int64_t item) const {
    return loops_.column_stride(operand) == item &&
           (chunks_.height == 1 || loops_.row_stride(operand) == chunks_.width * item);
  }

  void classify_inputs() {
    for (int input = 0; input < chain_.inputs; ++input) {
      const int operand = chain_.outputs + input;
      const bool same_rows = loops_.row_stride(operand) == 0;
      items_[input] = item_bytes(chain_.dtype(input));
      last_reads_[input] = -1;
      if (loops_.column_stride(operand) == 0 && (same_rows || chunks_.height == 1)) uniform_ |= only(input);
      if (same_rows && chunks_.across == 1) steady_ |= only(input);
      if (is_dense(operand, items_[input])) direct_ |= only(input);
    }
    steady_ |= uniform_;
  }

  // Simple arithmetic is bound by loads and stores, so a step takes over one that only it reads, if there is one.
  bool pair_up(MapStep& step, ValueSet candidates) const {
    for (int position = 0; position < 2 && chain_.is_float_arithmetic(step.result); ++position) {
      const int inner = step.operands[position];
      if (!(candidates & only(inner)) || !chain_.is_float_arithmetic(inner)) continue;
      const uint8_t* taken = steps_[inner - chain_.inputs].operands;
      step.routine = pair_routine(chain_.op(step.result), chain_.op(inner), position);
      std::ranges::copy(std::array{taken[0], taken[1], step.operands[1 - position]}, step.operands);
      return true;
    }
    return false;
  }

  void decode() {
    ValueSet alone = chain_.call.outputs[0].count() < kChunk ? 0 : chain_.read_once();
    for (int index = 0; index < chain_.instructions; ++index) {
      const int64_t* words = chain_.words(index);
      const MapOp op = MapOp(words[0]);
      const int result = chain_.inputs + index;
      MapStep& step = steps_[index];
      step = {.routine = find_map_routine(op, DType(words[1]), chain_.dtype(op == MapOp::constant ? result : words[2])),
              .constant = words[2],
              .result = uint8_t(result),
              .operands = {},
              .advances = {}};
      int operands = operand_count(op);
      std::copy_n(words + 2, operands, step.operands);
      if (op == MapOp::where && DType(words[1]) == DType::f32 && chain_.is_float_less(words[2])) {
        const uint8_t* compared = steps_[words[2] - chain_.inputs].operands;
        step.routine = select_less_routine();
        operands = kMaxStepOperands;
        std::ranges::copy(std::array{compared[0], compared[1], step.operands[1], step.operands[2]}, step.operands);
      } else if (alone != 0 && pair_up(step, alone & ~steady_)) {
        operands = 3;
        alone &= ~only(result);
      }
      reads_[index] = 0;
      for (int position = 0; position < operands; ++position) {
        const int value = step.operands[position];
        step.advances[position] = uniform_ & only(value) ? 0 : kMapGroup;
        reads_[index] |= only(value);
        last_reads_[value] = index;
      }
      items_[result] = item_bytes(DType(words[1]));
      last_reads_[result] = index;
      if (!(reads_[index] & ~uniform_)) uniform_ |= only(result);
      if (!(reads_[index] & ~steady_)) steady_ |= only(result);
    }
  }

  // A result is computed straight into its output, unless that would destroy an input that is still to be read.
  void place_outputs() {
    for (int output = 0; output < chain_.outputs; ++output) {
      const int value = chain_.output_value(output);
      last_reads_[value] = chain_.instructions;
      // An input that is passed through is copied first, because another output may overwrite it.
      if (value < chain_.inputs) direct_ &= ~only(value);
    }
    for (int output = 0; output < chain_.outputs; ++output) {
      const int value = chain_.output_value(output), writer = value - chain_.inputs;
      bool direct = writer >= 0 && !((steady_ | direct_) & only(value)) && is_dense(output, items_[value]);
      for (int input = 0; input < chain_.inputs; ++input) {
        direct = direct && (chain_.call.inputs[input].data != data(output) || last_reads_[input] <= writer);
      }
      direct_outputs_[output] = direct;
      if (direct) direct_ |= only(value);
    }
  }

  // Slots are reused to keep the working set small. A steady value outlives its chunk, so it shares with none.
  void assign_slots() {
    ValueSet vacant = 0;
    int used = 0;
    for (int value = 0; value < chain_.values(); ++value) {
      if (vacant && !(steady_ & only(value))) {
        slots_[value] = std::countr_zero(vacant);
        vacant &= vacant - 1;
      } else {
        slots_[value] = used++;
      }
      const int index = value - chain_.inputs;
      for (ValueSet reads = index < 0 ? 0 : reads_[index] & ~steady_; reads; reads &= reads - 1) {
        const int operand = std::countr_zero(reads);
        if (last_reads_[operand] == index) vacant |= only(slots_[operand]);
      }
    }
  }

  void find_unread() {
    for (int index = 0; index < chain_.instructions; ++index) {
      if (last_reads_[chain_.inputs + index] == index) unread_ |= only(chain_.inputs + index);
    }
  }

  void find_streams() {
    if (loops_.count < kTaskElements) return;
    for (int operand = 0; operand < loops_.operands; ++operand) {
      const int input = operand - chain_.outputs;
      const int64_t item = items_[input < 0 ? chain_.output_value(operand) : input];
      bool wanted = is_dense(operand, item) && (input < 0 || !(steady_ & only(input)));
      for (int other = 0; other < operand; ++other) wanted = wanted && data(other) != data(operand);
      if (wanted) streams_[stream_count_++] = operand;
    }
    const int busy = chain_.values() - std::popcount(steady_ | unread_ | (only(chain_.inputs) - 1));
    prefetch_share_ = round_up(ceil_div(kChunk, std::max(busy, 1)), kAlignment / sizeof(float));
  }

  // Only a chain's first instructions touch memory, which would then idle. So each instruction asks for a share of
  // the next chunk, taken to follow this one.
  HOLDALL_INLINE void prefetch(const Frame& frame, int64_t begin, int64_t end) const {
    for (int stream = 0; stream < stream_count_; ++stream) {
      const int operand = streams_[stream];
      const int64_t item = loops_.column_stride(operand);
      for (int64_t at = begin * item; at < end * item; at += kAlignment) {
        const std::byte* line = frame.corners[operand] + at;
        operand < chain_.outputs ? __builtin_prefetch(line, 1, 3) : __builtin_prefetch(line, 0, 3);
      }
    }
  }

  TileAt tile_of(const Frame& frame, int operand) const {
    return {frame.corners[operand], loops_.row_stride(operand), loops_.column_stride(operand)};
  }

  // Returns the inputs that differ from the last chunk's.
  ValueSet load_inputs(Frame& frame, int64_t rows, int64_t columns, bool whole_groups) const {
    const bool first = frame.rows == 0, reshaped = rows != frame.rows || columns != frame.columns;
    ValueSet changed = 0;
    for (int input = 0; input < chain_.inputs; ++input) {
      const TileAt from = tile_of(frame, chain_.outputs + input);
      const bool uniform = uniform_ & only(input);
      if (steady_ & only(input) && !(uniform ? first : reshaped) && frame.loaded_from[input] == from.data) continue;
      changed |= only(input);
      frame.loaded_from[input] = from.data;
      if (whole_groups && direct_ & only(input)) {
        frame.places[input] = from.data;
      } else {
        const int64_t item = items_[input];
        frame.places[input] = slot(frame, input);
        copy_tile({frame.places[input], columns * item, item}, from, uniform ? 1 : rows, uniform ? kMapGroup : columns,
                  item);
      }
    }
    return changed;
  }

  void run_chunk(Frame& frame, int64_t rows, int64_t columns) const {
    const int64_t count = rows * columns;
    const bool first = frame.rows == 0, whole_groups = count % kMapGroup == 0;
    ValueSet changed = load_inputs(frame, rows, columns, whole_groups);
    for (int operand = 0; transposed_ && operand < loops_.operands; ++operand) {
      prefetch_next_tile(tile_of(frame, operand), rows, columns);
    }
    frame.rows = rows;
    frame.columns = columns;
    for (int output = 0; output < chain_.outputs; ++output) {
      const int value = chain_.output_value(output);
      if (direct_outputs_[output]) frame.places[value] = whole_groups ? frame.corners[output] : slot(frame, value);
    }
    int64_t fetched = count;
    for (int index = 0; index < chain_.instructions; ++index) {
      const MapStep& step = steps_[index];
      if (unread_ & only(step.result) || (!first && !(changed & reads_[index]))) continue;
      if (!(steady_ & only(step.result)) && fetched < count + kChunk) {
        prefetch(frame, fetched, fetched + prefetch_share_);
        fetched += prefetch_share_;
      }
      step.routine(step, frame.places, uniform_ & only(step.result) ? 1 : count);
      changed |= only(step.result);
    }
    for (int output = 0; output < chain_.outputs; ++output) {
      if (whole_groups && direct_outputs_[output]) continue;
      const int value = chain_.output_value(output);
      const int64_t item = items_[value], stride = uniform_ & only(value) ? 0 : item;
      copy_tile(tile_of(frame, output), {frame.places[value], columns * stride, stride}, rows, columns, item);
    }
  }

  const Chain& chain_;
  const MapTiles& chunks_;
  const MapLoops& loops_;
  const int64_t slot_bytes_;
  const bool transposed_ = chunks_.height > 1 && chunks_.across > 1;

  ValueSet uniform_ = 0;  // The same throughout a chunk.
  ValueSet steady_ = 0;   // Often the same as in the chunk before, and then not computed again.
  ValueSet unread_ = 0;   // Not computed, because its readers have absorbed it.
  ValueSet direct_ = 0;   // Used where it lies in its operand, when the chunk is a whole number of groups.
  bool direct_outputs_[kMaxMapOperands];
  uint8_t items_[kMaxValues], slots_[kMaxValues];
  int last_reads_[kMaxValues];
  int streams_[kMaxMapOperands], stream_count_ = 0;  // The operands worth prefetching.
  int64_t prefetch_share_ = kChunk;
  MapStep steps_[kMaxMapInstructions];
  ValueSet reads_[kMaxMapInstructions];
};

size_t map_scratch(const Call& call) {
  const Chain chain{call};
  return chain.is_copy() ? 0 : chain.values() * chain.slot_bytes();
}

void run_map(const Call& call, Team& team) {
  const Chain chain{call};
  if (chain.is_copy()) return copy_operand(team, call.outputs[0], call.inputs[chain.output_value(0)]);
  MapLoops loops = loops_of(call);
  if (loops.count == 0) return;
  const MapTiles chunks = cut_into_chunks(loops);
  const Program program(chain, chunks);
  for_ranges(team, chunks.count(), chunks.height * chunks.width,
             [&](int64_t begin, int64_t end, Worker worker) { program.run(begin, end, worker.scratch); });
}

}  // namespace

// inputs and outputs: all of one shape. An output may be the very same memory as an input.
// attrs: n, then n instructions (op, result dtype, a, b, c), then the value that each output takes. The inputs are the
// first values, and each instruction adds one. A constant's `a` is its integer, or the bits of a double.
const Kernel map_kernel{map_scratch, run_map};

}  // namespace holdall::HOLDALL_ISA
