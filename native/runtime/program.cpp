#include "runtime/program.h"

#include <algorithm>
#include <string>

#include "runtime/isa.h"

namespace holdall {
namespace {

// No size, stride or count comes near this, so sums of a few of them cannot overflow.
constexpr int64_t kLargest = int64_t{1} << 56;

class Reader {
 public:
  explicit Reader(Words words, size_t start = 0) : words_(words), at_(start) {}

  bool done() const { return at_ == words_.size(); }
  size_t position() const { return at_; }

  Words take(int64_t count) {
    if (count < 0 || static_cast<size_t>(count) > words_.size() - at_) throw PlanBug("the plan ends too soon");
    at_ += count;
    return words_.subspan(at_ - count, count);
  }

  // The next word, which must lie in [low, end).
  int64_t next(int64_t low = 0, int64_t end = kLargest) {
    const int64_t word = take(1)[0];
    if (word < low || word >= end) {
      throw PlanBug("word " + std::to_string(at_ - 1) + " is " + std::to_string(word) + ", which is out of range");
    }
    return word;
  }

  bool flag() { return next(0, 2) != 0; }

 private:
  Words words_;
  size_t at_;
};

void read_reference(Reader& reader, Reference& into) {
  into.kernel = reader.next(kNone);
  into.period = reader.next();
  into.checks_data = reader.flag();
  into.attrs = reader.take(reader.next());
  into.overwrites = reader.take(2 * reader.next());
  into.input_count = reader.next(0, 1 << 20);
  const size_t count = into.input_count + reader.next(1, 1 << 20);
  into.operands.resize(count);
  into.meanings.resize(count);
  for (size_t index = 0; index < count; ++index) {
    Operand& operand = into.operands[index];
    Meaning& meaning = into.meanings[index];
    meaning.value = reader.next();
    meaning.offset = reader.next(-kLargest);
    operand.data = nullptr;
    operand.dtype = static_cast<DType>(reader.next(0, std::ssize(kDTypeNames)));
    operand.rank = static_cast<int>(reader.next(0, kMaxRank + 1));
    for (int axis = 0; axis < operand.rank; ++axis) {
      operand.shape[axis] = reader.next();
      operand.strides[axis] = reader.next(-kLargest);
      meaning.labels[axis] = reader.next(kNone);
    }
  }
}

std::vector<Step> read_steps(Reader& reader, const Program& program, int depth) {
  const int64_t buffer_count = std::ssize(program.buffers);
  const auto stream_end = [&] { return StreamEnd{reader.next(kNone, buffer_count), reader.next()}; };
  std::vector<Step> steps;
  for (int64_t left = reader.next(); left > 0; --left) {
    Step& step = steps.emplace_back();
    step.kind = static_cast<StepKind>(reader.next(0, static_cast<int64_t>(StepKind::commit) + 1));
    switch (step.kind) {
      case StepKind::call: {
        step.index = reader.next(0, program.calls.size());
        const int64_t operands = reader.next(1, 1 << 21);
        for (int64_t index = 0; index <= operands; ++index) step.buffers.push_back(reader.next(0, buffer_count));
        for (int64_t index = 0; index < operands * depth; ++index) {
          step.cuts.push_back({reader.next(kNone, kMaxRank), reader.next()});
        }
        break;
      }
      case StepKind::loop:
        if (depth == kMaxLoopDepth) throw PlanBug("loops are nested too deeply");
        step.tiling.units = reader.next(1);
        step.tiling.piece = reader.next(1, step.tiling.units + 1);
        for (int64_t streams = reader.next(); streams > 0; --streams) {
          step.streams.push_back({reader.next(0, buffer_count), reader.next(1, 3), reader.next(1), reader.next(1),
                                  stream_end(), stream_end()});
        }
        step.body = read_steps(reader, program, depth + 1);
        break;
      case StepKind::transfer: step.buffers = {reader.next(0, buffer_count), reader.next(0, buffer_count)}; break;
      case StepKind::wait: step.index = reader.next(); break;
      case StepKind::commit: break;
    }
  }
  steps.shrink_to_fit();
  return steps;
}

std::vector<Placed> read_placements(Reader& reader, const Program& program) {
  std::vector<Placed> placements;
  for (int64_t left = reader.next(); left > 0; --left) {
    placements.push_back({reader.next(0, std::ssize(program.buffers)), reader.next()});
  }
  return placements;
}

}  // namespace

CallTable::CallTable(Words words) : words_(words.begin(), words.end()) {
  Reference reference;
  for (Reader reader(words_); !reader.done();) {
    starts_.push_back(reader.position());
    read_reference(reader, reference);
    if (reference.kernel != kNone) kernel_at(reference.kernel);
  }
}

void CallTable::decode(int64_t index, Reference& into) const {
  Reader reader(words_, starts_[index]);
  read_reference(reader, into);
}

Program::Program(Words call_words, Words plan, Words buffer_words, Words space_words, int worker_count)
    : calls(call_words), workers(worker_count) {
  for (Reader reader(space_words); !reader.done();) {
    spaces.push_back({reader.next(), reader.flag(), reader.flag(), reader.flag()});
  }
  for (Reader reader(buffer_words); !reader.done();) {
    const Buffer buffer{reader.next(0, std::ssize(spaces)), reader.next(), reader.next()};
    if (buffer.offset + buffer.bytes > spaces[buffer.space].bytes) {
      throw PlanBug("buffer " + std::to_string(buffers.size()) + " runs past the end of its space");
    }
    buffers.push_back(buffer);
  }
  Reader reader(plan);
  before = read_placements(reader, *this);
  after = read_placements(reader, *this);
  steps = read_steps(reader, *this, 0);
  if (!reader.done()) throw PlanBug("words follow the last step");
}

void narrow(Operand& operand, int64_t& offset, Cut cut, Tiling tiling, int64_t iteration) {
  if (cut.axis == kNone) return;
  const int64_t per_unit = operand.shape[cut.axis] / tiling.units;
  operand.shape[cut.axis] = tiling.count_at(iteration) * per_unit;
  if (cut.span == 0) {
    offset += iteration * tiling.piece * per_unit * operand.strides[cut.axis];
    return;
  }
  const int64_t tile_span = cut.span / tiling.units * tiling.piece;
  for (int axis = 0; axis < operand.rank; ++axis) {
    if (operand.strides[axis] % cut.span == 0) operand.strides[axis] = operand.strides[axis] / cut.span * tile_span;
  }
  offset = offset / cut.span * tile_span + offset % cut.span;
}

}  // namespace holdall
