// A plan as the step loop and the verifier read it. `holdall/compiler/encoding.py` writes the words.
#pragma once

#include <algorithm>
#include <vector>

#include "runtime/call.h"
#include "runtime/isa.h"
#include "runtime/words.h"

namespace holdall {

constexpr int kMaxLoopDepth = 4;
constexpr int64_t kNone = -1;

// What the graph means by one operand: these elements of this value. A dimension that may be cut has a label.
struct Meaning {
  int64_t value;
  int64_t offset;
  int64_t labels[kMaxRank];
};

// One kernel call of the graph, whole and not yet given memory.
struct Reference {
  int64_t kernel;  // With kNone it is another library's: the plan can be verified, but not run here.
  int64_t period;
  bool checks_data;
  size_t input_count;
  Words attrs;
  Words overwrites;  // Pairs of an output and an input, counted among the operands, that may share their bytes.
  std::vector<Operand> operands;
  std::vector<Meaning> meanings;

  Call call(bool first = true, bool last = true) const {
    const std::span<const Operand> all = operands;
    return {all.first(input_count), all.subspan(input_count), attrs, first, last};
  }
};

// The graph's calls. They stay as words, which are far smaller, and are decoded one at a time.
class CallTable {
 public:
  explicit CallTable(Words words);

  int64_t size() const { return std::ssize(starts_); }
  void decode(int64_t index, Reference& into) const;

 private:
  std::vector<int64_t> words_;
  std::vector<size_t> starts_;
};

// An array or a file that the caller supplies for a run. What a run writes to a `lasting` one outlives it.
struct Space {
  int64_t bytes;
  bool is_file;
  bool writable;
  bool lasting;
};

struct Buffer {
  int64_t space;
  int64_t offset;
  int64_t bytes;
};

struct Placed {
  int64_t buffer;
  int64_t value;
};

// How one loop cuts one operand. A value is rows of `span` elements, and an iteration covers the same part of each row.
// With a span, the buffer is a tile with only this iteration's parts. With 0 it holds all, and the operand advances.
struct Cut {
  int64_t axis;
  int64_t span;
};

// One end of a stream. With `panel_bytes`, the file holds that many bytes of every row, then the next so many.
struct StreamEnd {
  int64_t buffer;
  int64_t panel_bytes;

  bool operator==(const StreamEnd&) const = default;
};

// A tile that the I/O thread fills before each iteration, or writes back after it. Two slots are used alternately.
struct Stream {
  int64_t tile;
  int64_t slots;
  int64_t span_bytes;
  int64_t rows;
  StreamEnd source;
  StreamEnd target;
};

// An axis of `units` equal parts, taken `piece` at a time. The last iteration takes what is left.
struct Tiling {
  int64_t units;
  int64_t piece;

  int64_t iterations() const { return (units + piece - 1) / piece; }
  int64_t count_at(int64_t iteration) const { return std::min(piece, units - iteration * piece); }
};

enum class StepKind : int64_t { call, loop, transfer, wait, commit };

struct Step {
  StepKind kind;
  int64_t index = kNone;         // The call; or the transfer to wait for, counted with each body once.
  std::vector<int64_t> buffers;  // A call's operands and then its scratch; a transfer's source and target.
  std::vector<Cut> cuts;         // For each loop around a call, one for each operand.
  Tiling tiling{};
  std::vector<Stream> streams;
  std::vector<Step> body;

  size_t operand_count() const { return buffers.size() - 1; }
  Cut cut(size_t depth, size_t operand) const { return cuts[depth * operand_count() + operand]; }
};

struct Program {
  // Checks the form of the words, and that each index and range lies inside its table or space.
  Program(Words calls, Words plan, Words buffers, Words spaces, int workers, const Isa& isa = selected_isa());

  CallTable calls;
  std::vector<Space> spaces;
  std::vector<Buffer> buffers;
  std::vector<Placed> before, after;
  std::vector<Step> steps;
  int workers;     // The most that may run it.
  const Isa* isa;  // Its kernels, for whose scratch it is verified.
};

// Makes an operand, whose first element is at `offset` in its buffer, that of one iteration.
void narrow(Operand& operand, int64_t& offset, Cut cut, Tiling tiling, int64_t iteration);

}  // namespace holdall
