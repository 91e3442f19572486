#include "runtime/program.h"

#include <algorithm>
#include <string>

namespace holdall {
namespace {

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
    meaning.offset = reader.next(-kLargestWord);
    operand.data = nullptr;
    operand.dtype = static_cast<DType>(reader.next(0, std::ssize(kDTypeNames)));
    operand.rank = static_cast<int>(reader.next(0, kMaxRank + 1));
    for (int axis = 0; axis < operand.rank; ++axis) {
      operand.shape[axis] = reader.next();
      operand.strides[axis] = reader.next(-kLargestWord);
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

Program::Program(Words call_words, Words plan, Words buffer_words, Words space_words, int worker_count,
                 const Isa& kernels)
    : calls(call_words), workers(worker_count), isa(&kernels) {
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
