// Replays a plan without running it, tracking which value each byte range holds. It shares no code with the planner.
//
// Straight-line steps are checked directly: each read must find its value, and nothing may touch bytes that a
// transfer is still using. A loop's body is replayed once, for any iteration. That speaks for all of them because of
// four further checks:
//  - each call is cut along one of its labelled axes, into pieces that cover it once and in order, and a sum only
//    between its blocks;
//  - what an iteration writes is read in that loop only through the same cut, and an unfinished sum not at all;
//  - bytes that must last between iterations are written by nothing else, unless both sides advance together;
//  - a transfer that an iteration starts ends within it, and what it moved is lost to the next.
#include "plan/verify.h"

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <numeric>
#include <optional>
#include <string>

#include "runtime/isa.h"

namespace holdall {
namespace {

// Bytes of all spaces on one line, ordered by space and then offset.
struct Range {
  using Point = std::pair<int64_t, int64_t>;
  Point start, end;

  bool empty() const { return start == end; }
  bool overlaps(const Range& other) const {
    return !empty() && !other.empty() && start < other.end && other.start < end;
  }
};

// How much of a value one iteration of a loop deals with.
struct Share {
  enum { all, advancing, tile, sum } kind = all;
  int64_t span_bytes = 0;

  bool operator==(const Share&) const = default;
};
using Shares = std::array<Share, kMaxLoopDepth>;

// The row length and panel width of a value that a file holds panel by panel, or else zeros.
using Panels = std::pair<int64_t, int64_t>;

Panels panels_of(const Stream& stream, StreamEnd end) {
  return {end.panel_bytes ? stream.span_bytes : 0, end.panel_bytes};
}

struct Holding {
  Range range;
  int64_t value = kNone;
  Shares shares{};
  size_t depth = 0;  // How many of the open loops were open when it was written.
  Panels panels{};
  bool resumed = false;  // A tile fresh from the very place that it will be written back to.
};

// Accesses of equal, positive `stride` and equal start touch the same bytes in one iteration, and none across two.
struct Access {
  Range range;
  int64_t stride;
  bool writes;
  bool lasts;
};

struct OpenLoop {
  const Step* step;
  std::vector<Access> accesses;
};

struct InFlight {
  Range memory;
  bool fills;
};

int64_t times(int64_t a, int64_t b) {
  int64_t result;
  if (__builtin_mul_overflow(a, b, &result) || std::abs(result) >> 58) throw PlanBug("a size overflows");
  return result;
}

// The length of the rows that this axis runs along, if every other axis moves within one of its steps or by whole rows.
int64_t span_of(const Operand& operand, int64_t offset, int64_t axis) {
  const int64_t stride = operand.strides[axis], span = times(stride, operand.shape[axis]);
  if (span <= 0) return 0;
  int64_t low = offset % span, high = low;
  for (int other = 0; other < operand.rank; ++other) {
    if (other == axis || operand.strides[other] % span == 0) continue;
    (operand.strides[other] < 0 ? low : high) += times(operand.shape[other] - 1, operand.strides[other]);
  }
  return low >= 0 && high < stride ? span : 0;
}

class Verifier {
 public:
  explicit Verifier(const Program& program)
      : program_(program), has_run_(program.calls.size()), is_moved_(program.spaces.size()) {
    note_moves(program.steps);
  }

  void run() {
    for (const Placed& placed : program_.before) hold({range_of(placed.buffer), placed.value});
    replay(program_.steps);
    require(in_flight_.empty(), "a transfer is never waited for");
    for (const Placed& placed : program_.after) {
      const Holding* holding = find(placed.buffer);
      require(
          range_of(placed.buffer).empty() || (holding && holding->value == placed.value && holding->panels == Panels{}),
          "a result is not in its place at the end");
    }
  }

 private:
  void require(bool condition, const char* problem) const {
    if (condition) return;
    throw PlanBug("step " + std::to_string(step_count_) + " (after call " + std::to_string(last_call_) +
                  "): " + problem);
  }

  void note_moves(const std::vector<Step>& steps) {
    for (const Step& step : steps) {
      std::vector<int64_t> ends = step.kind == StepKind::transfer ? step.buffers : std::vector<int64_t>{};
      for (const Stream& stream : step.streams) {
        if (stream.target.buffer != kNone) ends.push_back(stream.target.buffer);
        if (stream.source.buffer != kNone) ends.push_back(stream.source.buffer);
      }
      for (const int64_t end : ends) is_moved_[program_.buffers[end].space] = space_of(end).writable;
      note_moves(step.body);
    }
  }

  const Space& space_of(int64_t buffer) const { return program_.spaces[program_.buffers[buffer].space]; }

  Range range_of(int64_t index) const {
    const Buffer& buffer = program_.buffers[index];
    return {{buffer.space, buffer.offset}, {buffer.space, buffer.offset + buffer.bytes}};
  }

  const Holding* find(int64_t buffer) const {
    const Range range = range_of(buffer);
    const auto found = holdings_.find(range.start);
    return found != holdings_.end() && found->second.range.end == range.end ? &found->second : nullptr;
  }

  void hold(const Holding& holding) {
    if (holding.range.empty()) return;
    auto at = holdings_.lower_bound(holding.range.start);
    if (at != holdings_.begin() && std::prev(at)->second.range.overlaps(holding.range)) --at;
    while (at != holdings_.end() && at->second.range.overlaps(holding.range)) at = holdings_.erase(at);
    holdings_.emplace(holding.range.start, holding);
  }

  void require_settled(const Range& range, bool writes) const {
    for (const InFlight& transfer : in_flight_) {
      require(!(writes || transfer.fills) || !transfer.memory.overlaps(range), "bytes are used while in flight");
    }
  }

  const Stream* stream_of(int64_t buffer, size_t depth) const {
    const auto& streams = loops_[depth].step->streams;
    const auto found = std::ranges::find(streams, buffer, &Stream::tile);
    return found == streams.end() ? nullptr : &*found;
  }

  // The bytes that one iteration may use: a stream's other slot belongs to the I/O thread.
  int64_t room_in(int64_t buffer) const {
    for (size_t depth = 0; depth < loops_.size(); ++depth) {
      if (const Stream* stream = stream_of(buffer, depth)) return program_.buffers[buffer].bytes / stream->slots;
    }
    return program_.buffers[buffer].bytes;
  }

  void read(int64_t buffer, const Holding& holding, const Shares& shares) {
    require_settled(holding.range, false);
    for (size_t depth = 0; depth < loops_.size(); ++depth) {
      const Share held = holding.shares[depth], wanted = shares[depth];
      require(held.kind != Share::sum, "a sum is read before its last piece");
      require(held == wanted || (held.kind == Share::all && wanted.kind != Share::tile), "a read finds another piece");
      if (holding.depth <= depth) {
        loops_[depth].accesses.push_back(
            {range_of(buffer), holding.panels.second ? 0 : wanted.span_bytes, false, true});
      }
    }
  }

  void write(int64_t buffer, int64_t value, const Shares& shares, Panels panels = {}, bool is_copy = false) {
    const Range range = range_of(buffer);
    require(space_of(buffer).writable, "a read-only space is written");
    require(committed_ || !space_of(buffer).lasting, "a weight changes before the commit");
    require_settled(range, true);
    bool in_tile = value == kNone || is_copy;
    for (size_t depth = loops_.size(); depth-- > 0;) {
      const Share share = shares[depth];
      if (in_tile && share.kind == Share::sum) {
        require(find(buffer) && find(buffer)->resumed, "a sum's total is lost between iterations");
      }
      in_tile |= share.kind == Share::tile;
      const int64_t stride = in_tile || panels.second ? 0 : share.span_bytes;
      if (!stream_of(buffer, depth)) loops_[depth].accesses.push_back({range, stride, true, !in_tile});
    }
    hold({range, value, shares, loops_.size(), panels});
  }

  void replay(const std::vector<Step>& steps) {
    for (const Step& step : steps) {
      ++step_count_;
      require(loops_.empty() || step.kind != StepKind::commit, "a loop holds the commit");
      switch (step.kind) {
        case StepKind::call: call(step); break;
        case StepKind::loop: loop(step); break;
        case StepKind::transfer: transfer(step.buffers[0], step.buffers[1]); break;
        case StepKind::wait: wait(step.index); break;
        case StepKind::commit: committed_ = true; break;
      }
    }
  }

  // Transfers run in the order in which they start, so the files are as the replay sees them.
  void transfer(int64_t source, int64_t target) {
    const bool fills = space_of(source).is_file;
    require(fills != space_of(target).is_file, "a transfer is not between memory and a file");
    require(program_.buffers[source].bytes == program_.buffers[target].bytes, "a transfer's two ends differ in size");
    const Holding* holding = find(source);
    require(holding || range_of(source).empty(), "a transfer finds nothing to move");
    require(!holding || holding->panels == Panels{}, "a transfer finds panels in place of rows");
    const Shares shares = holding ? holding->shares : Shares{};
    for (size_t depth = 0; depth < loops_.size(); ++depth) {
      require(shares[depth].kind == Share::all || shares[depth].kind == Share::tile, "a transfer moves a part");
      require(!stream_of(source, depth) && !stream_of(target, depth), "a transfer uses a stream's tile");
    }
    if (holding) read(source, *holding, shares);
    write(target, holding ? holding->value : kNone, shares, {}, true);
    in_flight_.push_back({range_of(fills ? target : source), fills});
  }

  void wait(int64_t index) {
    require(index < finished_ + std::ssize(in_flight_), "a transfer is waited for before it starts");
    for (; finished_ <= index; ++finished_) in_flight_.pop_front();
  }

  void call(const Step& step) {
    Reference& reference = reference_;
    program_.calls.decode(last_call_ = step.index, reference);
    require(step.operand_count() == reference.operands.size(), "a call has the wrong number of operands");
    require(!reference.checks_data || !committed_ || has_run_[step.index], "data is checked after the commit");
    has_run_[step.index] = true;

    const int64_t scratch = step.buffers.back();
    const int64_t scratch_bytes =
        reference.kernel == kNone
            ? 0
            : scratch_per_worker(kernel_at(reference.kernel), reference.call()) * program_.workers;
    require(!space_of(scratch).is_file && room_in(scratch) >= scratch_bytes, "the scratch is too small");
    require(program_.buffers[scratch].offset % kAlignment == 0, "the scratch is not aligned");

    shares_.assign(step.operand_count(), {});
    pieces_ = reference.operands;
    for (size_t depth = 0; depth < loops_.size(); ++depth) cut(step, depth);
    for (size_t index = 0; index < step.operand_count(); ++index) require_inside(step.buffers[index], index);
    require_apart(step);
    for (size_t index = 0; index < step.operand_count(); ++index) {
      const int64_t buffer = step.buffers[index], value = reference.meanings[index].value;
      if (reference.operands[index].count() == 0) continue;
      if (index >= reference.input_count) {
        write(buffer, value, shares_[index]);
        continue;
      }
      const Holding* holding = find(buffer);
      require(holding && holding->value == value, "a read does not find its value");
      read(buffer, *holding, shares_[index]);
    }
    if (!range_of(scratch).empty()) write(scratch, kNone, {});
  }

  // Finds each operand's share of one loop, and moves those in tiles to their tile's coordinates. An axis that is cut
  // into equal pieces may be cut again by an inner loop.
  void cut(const Step& step, size_t depth) {
    const Tiling tiling = loops_[depth].step->tiling;
    std::optional<int64_t> label;
    for (size_t index = 0; index < step.operand_count() && !label; ++index) {
      const int64_t axis = step.cut(depth, index).axis;
      if (axis != kNone && axis < reference_.operands[index].rank) label = reference_.meanings[index].labels[axis];
    }
    require(label && *label != kNone, "a call in a loop is not cut along a labelled axis");

    int64_t extent = 0, terms = 1;
    size_t summed_outputs = 0;
    for (size_t index = 0; index < step.operand_count(); ++index) {
      Operand& operand = reference_.operands[index];
      Meaning& meaning = reference_.meanings[index];
      auto& shape = pieces_[index].shape;
      const Cut cut = step.cut(depth, index);
      const bool is_output = index >= reference_.input_count;
      // Dimensions of one label form one axis, which is cut at the outermost that is longer than 1.
      int64_t axis = kNone, inner = 1;
      for (int each = 0; each < operand.rank; ++each) {
        if (meaning.labels[each] != *label) continue;
        if (axis != kNone) inner = times(inner, shape[each]);
        if (axis == kNone && shape[each] > 1) axis = each;
        if (tiling.units % tiling.piece != 0) meaning.labels[each] = kNone;
      }
      require(cut.axis == axis, "operands are cut along different axes");
      if (axis == kNone) {
        if (is_output) shares_[index][depth].kind = Share::sum, ++summed_outputs;
        continue;
      }
      require(extent == 0 || extent == shape[axis], "operands disagree on the length of the axis");
      extent = shape[axis];
      terms = inner;
      require(extent % tiling.units == 0, "the pieces do not cover the axis");
      shape[axis] = extent / tiling.units * tiling.piece;
      const int64_t span = span_of(operand, meaning.offset, axis) ? times(operand.strides[axis], extent) : 0;
      require(span != 0 || (cut.span == 0 && !is_output), "a piece is not a part of each row");
      shares_[index][depth] = {cut.span ? Share::tile : Share::advancing, times(span, item_bytes(operand.dtype))};
      if (cut.span == 0) continue;
      require(cut.span == span, "a tile has the wrong span");
      for (size_t outer = 0; outer < depth; ++outer) {
        const bool advances =
            shares_[index][outer].kind == Share::advancing && operand.strides[step.cut(outer, index).axis] != 0;
        require(!advances, "a tile is cut from an operand that advances");
      }
      narrow(operand, meaning.offset, cut, tiling, 0);
    }
    if (summed_outputs == 0) return;
    const int64_t period = reference_.period, piece_terms = times(extent / tiling.units * tiling.piece, terms);
    const bool even_blocks = period % kSumBlock == 0 || period >= times(extent, terms);
    require(piece_terms % (even_blocks ? kSumBlock : period) == 0, "a sum is cut inside a block");
  }

  void require_inside(int64_t buffer, size_t index) const {
    const Operand& operand = reference_.operands[index];
    // A file's bytes are mapped for the call, out of turn with the transfers, so none that change are reached both ways.
    require(!space_of(buffer).is_file || !is_moved_[program_.buffers[buffer].space],
            "an operand lies in a file that transfers use");
    if (operand.count() == 0) return;
    int64_t low = reference_.meanings[index].offset, high = low;
    for (int axis = 0; axis < operand.rank; ++axis) {
      (operand.strides[axis] < 0 ? low : high) += times(operand.shape[axis] - 1, operand.strides[axis]);
    }
    const int64_t item = item_bytes(operand.dtype);
    require(low >= 0 && times(high + 1, item) <= room_in(buffer), "an operand runs outside its buffer");
    require(program_.buffers[buffer].offset % item == 0, "an operand is not aligned");
  }

  // What a call writes overlaps nothing else of that call, except exactly and where its kernel allows it.
  void require_apart(const Step& step) const {
    for (size_t written = reference_.input_count; written < step.buffers.size(); ++written) {
      for (size_t other = 0; other < written; ++other) {
        if (!range_of(step.buffers[written]).overlaps(range_of(step.buffers[other]))) continue;
        bool allowed = false;
        for (size_t pair = 0; pair < reference_.overwrites.size(); pair += 2) {
          allowed |=
              reference_.overwrites[pair] == int64_t(written) && reference_.overwrites[pair + 1] == int64_t(other);
        }
        require(allowed && step.buffers[written] == step.buffers[other] && shares_[written] == shares_[other],
                "a call writes over its own operand");
      }
    }
  }

  void loop(const Step& step) {
    const size_t depth = loops_.size();
    loops_.push_back({&step, {}});
    for (const Stream& stream : step.streams) open(stream, depth);
    const int64_t earlier_transfers = finished_ + std::ssize(in_flight_);
    replay(step.body);
    require(in_flight_.empty() || finished_ + std::ssize(in_flight_) == earlier_transfers,
            "a transfer outlasts its iteration");
    for (const Stream& stream : step.streams) {
      if (stream.target.buffer == kNone) continue;
      const Holding* holding = find(stream.tile);
      require(holding && holding->shares[depth] == Share{Share::tile, stream.span_bytes},
              "a stream writes another piece");
      Shares shares = holding->shares;
      shares[depth].kind = Share::advancing;
      for (size_t outer = 0; outer < depth; ++outer) {
        require(shares[outer].kind == Share::sum || shares[outer].kind == Share::tile, "iterations write one place");
      }
      write(stream.target.buffer, holding->value, shares, panels_of(stream, stream.target));
    }
    require_iterations_apart(loops_.back().accesses);
    for (const Access& access : loops_.back().accesses) {
      const auto found = holdings_.find(access.range.start);
      if (found == holdings_.end() || found->second.depth <= depth) continue;
      if (!access.lasts || found->second.shares[depth].kind == Share::tile) {
        holdings_.erase(found);
      } else {
        found->second.shares[depth] = {};
        found->second.depth = depth;
      }
    }
    loops_.pop_back();
  }

  void open(const Stream& stream, size_t depth) {
    const Tiling tiling = loops_[depth].step->tiling;
    require(!space_of(stream.tile).is_file && stream_of(stream.tile, depth) == &stream,
            "a stream has no tile of its own");
    require(stream.span_bytes % tiling.units == 0, "a stream's pieces do not cover its rows");
    require(times(stream.span_bytes / tiling.units * tiling.piece, stream.rows) <= room_in(stream.tile) &&
                room_in(stream.tile) % kAlignment == 0,
            "a stream's piece does not fit its slot");
    for (const auto [file, panel_bytes] : {stream.source, stream.target}) {
      if (file == kNone) continue;
      require(space_of(file).is_file && program_.buffers[file].bytes == times(stream.span_bytes, stream.rows),
              "a stream does not cover its place in the file");
      require(panel_bytes == 0 || stream.span_bytes / tiling.units * tiling.piece % panel_bytes == 0,
              "a piece splits a panel");
    }
    const bool resumed = stream.source.buffer != kNone && stream.source == stream.target;
    const Holding* source = stream.source.buffer == kNone ? nullptr : find(stream.source.buffer);
    if (source && source->panels != panels_of(stream, stream.source)) source = nullptr;
    Shares shares{};
    for (size_t outer = 0; source && outer < depth; ++outer) {
      if (source->shares[outer].kind == Share::tile) shares[outer] = source->shares[outer];
    }
    shares[depth] = {Share::advancing, stream.span_bytes};
    if (source && !resumed) read(stream.source.buffer, *source, shares);
    shares[depth].kind = Share::tile;
    write(stream.tile, source ? source->value : kNone, shares);
    holdings_.at(range_of(stream.tile).start).resumed = resumed;
    loops_[depth].accesses.push_back({range_of(stream.tile), 0, true, true});
  }

  void require_iterations_apart(std::vector<Access>& accesses) const {
    std::ranges::sort(accesses, {}, [](const Access& access) { return access.range.start; });
    std::vector<const Access*> lasting;
    Range::Point passing_end{kNone, 0};
    for (const Access& access : accesses) {
      const auto behind = [&](const Access* other) { return other->range.end <= access.range.start; };
      std::erase_if(lasting, behind);
      require(!access.lasts || passing_end <= access.range.start, "an iteration writes over bytes that another needs");
      for (const Access* other : lasting) {
        const bool together =
            access.stride > 0 && access.stride == other->stride && access.range.start == other->range.start;
        require(together || !(access.writes || other->writes), "an iteration writes over bytes that another needs");
      }
      if (access.lasts) {
        lasting.push_back(&access);
      } else {
        passing_end = std::max(passing_end, access.range.end);
      }
    }
  }

  const Program& program_;
  std::map<Range::Point, Holding> holdings_;
  std::deque<InFlight> in_flight_;
  int64_t finished_ = 0;
  std::vector<OpenLoop> loops_;
  std::vector<bool> has_run_;
  std::vector<bool> is_moved_;  // For each space, whether it may change and transfers use it.
  bool committed_ = false;
  int64_t step_count_ = 0, last_call_ = kNone;
  Reference reference_;
  std::vector<Shares> shares_;
  std::vector<Operand> pieces_;  // Their shapes are those of one iteration, also where the operand advances.
};

}  // namespace

void verify(const Program& program) {
  const IsaScope kernels(*program.isa);
  Verifier(program).run();
}

}  // namespace holdall
