#include "runtime/execute.h"

#include <algorithm>

#include "runtime/experts.h"
#include "runtime/rows.h"
#include "runtime/isa.h"
#include "runtime/windows.h"

namespace holdall {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kPatience = std::chrono::milliseconds(50);

// Each member that returns a bool says whether the run goes on.
class Execution {
 public:
  Execution(const Program& program, std::span<const Location> locations, Team& team, Disk& disk, Watcher* watcher,
            Outcome& outcome)
      : program_(program), locations_(locations), team_(team), queue_(disk), watcher_(watcher), outcome_(outcome) {
    addresses_.reserve(program.buffers.size());
    for (const Buffer& buffer : program.buffers) {
      addresses_.push_back(program.spaces[buffer.space].is_file ? nullptr
                                                                : locations[buffer.space].address + buffer.offset);
    }
  }

  bool run(const std::vector<Step>& steps) {
    return std::ranges::all_of(steps, [this](const Step& step) { return run(step); });
  }

 private:
  struct Iteration {
    Tiling tiling;
    int64_t index;
  };

  bool run(const Step& step) {
    switch (step.kind) {
      case StepKind::call: return is_profiled() ? timed_call(step) : call(step);
      case StepKind::loop: return loop(step);
      case StepKind::transfer: return transfer(step.buffers[0], step.buffers[1]);
      case StepKind::wait: return wait(tickets_[step.index]);
      case StepKind::commit: return outcome_.committed = !interrupted();
    }
    return false;
  }

  bool interrupted() { return watcher_ != nullptr && watcher_->should_stop(); }

  bool is_profiled() const { return position_ < outcome_.recording.totals.size(); }

  void record(Clock::time_point start, bool is_wait) {
    const auto since_began = [this](Clock::time_point time) { return std::chrono::nanoseconds(time - began_).count(); };
    const Recording::Event event{int64_t(position_), is_wait, since_began(start), since_began(Clock::now())};
    auto& [totals, events, count] = outcome_.recording;
    (is_wait ? totals[position_].waits : totals[position_].call) += event.end - event.start;
    if (count < events.size()) events[count] = event;
    ++count;
  }

  bool timed_call(const Step& step) {
    const auto start = Clock::now();
    const bool goes_on = call(step);
    record(start, false);
    ++position_;
    return goes_on;
  }

  bool call(const Step& step) {
    program_.calls.decode(outcome_.call = step.index, reference_);
    const Kernel& kernel = kernel_at(reference_.kernel);
    team_.set_scratch(addresses_[step.buffers.back()], scratch_per_worker(kernel, reference_.call()));
    bool first = true, last = true;
    for (size_t depth = 0; depth < iterations_.size(); ++depth) {
      const auto [tiling, iteration] = iterations_[depth];
      for (size_t index = 0; index < step.operand_count(); ++index) {
        narrow(reference_.operands[index], reference_.meanings[index].offset, step.cut(depth, index), tiling,
               iteration);
      }
      if (step.cut(depth, reference_.input_count).axis != kNone) continue;
      first &= iteration == 0;
      last &= iteration == tiling.iterations() - 1;
    }
    WindowCache::Stack* const stack =
        &kernel == &expert_matmul_kernel ? locations_[program_.buffers[step.buffers[1]].space].stack : nullptr;
    const bool reads_rows = &kernel == &read_rows_kernel && addresses_[step.buffers[0]] == nullptr;
    for (size_t index = 0; index < step.operand_count(); ++index) {
      Operand& operand = reference_.operands[index];
      if ((stack != nullptr && index == 1) || (reads_rows && index == 0)) continue;
      if (std::byte* address = addresses_[step.buffers[index]]) {
        operand.data = address + reference_.meanings[index].offset * item_bytes(operand.dtype);
      } else if (operand.data == nullptr && !map(step, step.buffers[index])) {
        return false;
      }
    }
    if (stack != nullptr) {
      outcome_.disk_error = expert_matmul_on_demand(reference_.call(first, last), team_, *stack);
    } else if (reads_rows) {
      const Transfer table = between(step.buffers[0], nullptr, false);
      outcome_.disk_error = read_rows(reference_.call(first, last), team_, table.descriptor, table.offset);
    } else {
      kernel.run(reference_.call(first, last), team_);
    }
    windows_.close();
    outcome_.fault = team_.fault();
    return !team_.stopped() && outcome_.disk_error.code == 0;
  }

  // Maps the stretch of a file's buffer that the call's operands cover, and points those to it.
  bool map(const Step& step, int64_t buffer) {
    const auto each_operand = [&](auto visit) {
      for (size_t index = 0; index < step.operand_count(); ++index) {
        Operand& operand = reference_.operands[index];
        if (step.buffers[index] != buffer || operand.count() == 0) continue;
        visit(operand, reference_.meanings[index].offset * item_bytes(operand.dtype), index >= reference_.input_count);
      }
    };
    int64_t begin = INT64_MAX, end = 0;
    bool writes = false;
    each_operand([&](const Operand& operand, int64_t offset, bool is_output) {
      const int64_t item = item_bytes(operand.dtype);
      int64_t low = offset, high = offset + item;
      for (int axis = 0; axis < operand.rank; ++axis) {
        (operand.strides[axis] < 0 ? low : high) += (operand.shape[axis] - 1) * operand.strides[axis] * item;
      }
      begin = std::min(begin, low), end = std::max(end, high), writes |= is_output;
    });
    if (end == 0) return true;
    const Transfer whole = between(buffer, nullptr, writes);
    std::byte* address = windows_.open(whole.descriptor, whole.offset + begin, end - begin, writes);
    if (address == nullptr) {
      outcome_.disk_error = {errno, whole.descriptor};
      return false;
    }
    each_operand([&](Operand& operand, int64_t offset, bool) { operand.data = address + (offset - begin); });
    return true;
  }

  Transfer between(int64_t file, std::byte* memory, bool writes) const {
    const Buffer& buffer = program_.buffers[file];
    const Location& location = locations_[buffer.space];
    return {writes, location.descriptor, location.offset + buffer.offset, memory, buffer.bytes};
  }

  bool transfer(int64_t source, int64_t target) {
    const bool writes = program_.spaces[program_.buffers[target].space].is_file;
    tickets_.push_back(queue_.start(between(writes ? target : source, addresses_[writes ? source : target], writes)));
    return true;
  }

  bool wait(int64_t ticket) {
    if (ticket == kNone) return true;
    const auto start = Clock::now();
    while (!queue_.wait(ticket, kPatience)) {
      if (interrupted()) return false;
    }
    outcome_.wait_seconds += std::chrono::duration<double>(Clock::now() - start).count();
    if (is_profiled()) record(start, true);
    outcome_.disk_error = queue_.error();
    return outcome_.disk_error.code == 0;
  }

  std::byte* slot_of(const Stream& stream, int64_t iteration) const {
    const Buffer& tile = program_.buffers[stream.tile];
    return locations_[tile.space].address + tile.offset + iteration % stream.slots * (tile.bytes / stream.slots);
  }

  int64_t start_piece(const Stream& stream, Tiling tiling, int64_t iteration, bool writes) {
    const auto [file, panel_bytes] = writes ? stream.target : stream.source;
    const int64_t unit_bytes = stream.span_bytes / tiling.units, pitch = tiling.piece * unit_bytes;
    const int64_t bytes = tiling.count_at(iteration) * unit_bytes, step = panel_bytes != 0 ? panel_bytes : bytes;
    int64_t ticket = kNone;
    for (int64_t done = 0; done < bytes; done += step) {
      Transfer part = between(file, slot_of(stream, iteration) + done, writes);
      part.offset += (iteration * pitch + done) * (panel_bytes != 0 ? stream.rows : 1);
      part.bytes = std::min(step, bytes - done);
      part.rows = stream.rows;
      part.file_pitch = panel_bytes != 0 ? part.bytes : stream.span_bytes;
      part.memory_pitch = pitch;
      ticket = queue_.start(part);
    }
    return ticket;
  }

  // A slot is refilled as soon as its iteration is over. The queue's order puts that behind the slot's write-back.
  bool loop(const Step& step) {
    const int64_t iterations = step.tiling.iterations();
    int64_t awaited[2] = {kNone, kNone};  // The last transfer that the next even and the next odd iteration wait for.
    const auto fill = [&](const Stream& stream, int64_t iteration) {
      if (stream.source.buffer != kNone && iteration < iterations) {
        awaited[iteration % 2] = start_piece(stream, step.tiling, iteration, false);
      }
    };
    for (const int64_t iteration : {0, 1}) {
      for (const Stream& stream : step.streams) {
        if (iteration < stream.slots) fill(stream, iteration);
      }
    }
    iterations_.push_back({step.tiling, 0});
    const size_t first_position = position_, earlier_transfers = tickets_.size();
    for (int64_t iteration = 0; iteration < iterations; ++iteration) {
      iterations_.back().index = iteration;
      position_ = first_position;
      tickets_.resize(earlier_transfers);
      for (const Stream& stream : step.streams) addresses_[stream.tile] = slot_of(stream, iteration);
      if (!wait(awaited[iteration % 2]) || !run(step.body)) return false;
      for (const Stream& stream : step.streams) {
        const int64_t next = iteration + stream.slots;
        if (stream.target.buffer != kNone) awaited[next % 2] = start_piece(stream, step.tiling, iteration, true);
        fill(stream, next);
      }
    }
    iterations_.pop_back();
    for (const Stream& stream : step.streams) addresses_[stream.tile] = slot_of(stream, 0);
    return wait(std::max(awaited[0], awaited[1]));
  }

  const Program& program_;
  std::span<const Location> locations_;
  Team& team_;
  TransferQueue queue_;
  Watcher* watcher_;
  Outcome& outcome_;
  std::vector<std::byte*> addresses_;
  std::vector<int64_t> tickets_;
  std::vector<Iteration> iterations_;
  Reference reference_;
  Windows windows_;
  size_t position_ = 0;
  const Clock::time_point began_ = is_profiled() ? Clock::now() : Clock::time_point();
};

}  // namespace

void execute(const Program& program, std::span<const Location> locations, Team& team, Disk& disk, Watcher* watcher,
             Outcome& outcome) {
  const Team::Session session(team, watcher);
  const IsaScope kernels(*program.isa);
  outcome.finished = Execution(program, locations, team, disk, watcher, outcome).run(program.steps);
}

}  // namespace holdall
