// The step loop.
#pragma once

#include "runtime/disk.h"
#include "runtime/program.h"
#include "runtime/team.h"
#include "runtime/window_cache.h"

namespace holdall {

// Where a space is in this run: at an address, at an offset in a file, or in the parts of a stack of experts.
struct Location {
  std::byte* address = nullptr;
  int descriptor = -1;
  int64_t offset = 0;
  WindowCache::Stack* stack = nullptr;
};

// What a profiled run writes, in nanoseconds. A position is a call's place in the plan; a loop's body counts once.
struct Recording {
  struct Total {
    int64_t call, waits;
  };
  struct Event {
    int64_t position, is_wait, start, end;
  };

  std::span<Total> totals;  // For each position and for the end. Empty unless the run is profiled.
  std::span<Event> events;
  size_t event_count = 0;  // Those that did not fit count too.
};

struct Outcome {
  bool finished = false;
  bool committed = false;  // A weight may have changed. The watcher reads this while the run goes on.
  Fault fault;
  int64_t call = kNone;  // The last that started.
  DiskError disk_error;
  double wait_seconds = 0;
  Recording recording;
};

// Runs a verified program until it ends, a kernel or the disk fails, or the watcher says to stop.
void execute(const Program& program, std::span<const Location> locations, Team& team, Disk& disk, Watcher* watcher,
             Outcome& outcome);

}  // namespace holdall
