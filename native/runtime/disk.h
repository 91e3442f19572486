// The thread that moves bytes between memory and files while the kernels run.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "runtime/pages.h"

namespace holdall {

// `rows` runs of `bytes` each, a pitch apart on either side.
struct Transfer {
  bool writes;
  int descriptor;
  int64_t offset;
  std::byte* memory;
  int64_t bytes;
  int64_t rows = 1;
  int64_t file_pitch = 0;
  int64_t memory_pitch = 0;
};

// The error of a file that ends before the bytes asked for. Every other error is an errno.
constexpr int kEndOfFile = -1;

struct DiskError {
  int code = 0;
  int descriptor = -1;
};

// Moves up to `bytes`, and fails if the file ends before `needed` of them. Returns 0 or an error.
int move_bytes(bool writes, int descriptor, int64_t offset, std::byte* memory, int64_t bytes, int64_t needed);

// Reads and writes at once, on the calling thread. It outlives runs, because so do the pages that they dirty.
class Disk {
 public:
  static constexpr int64_t kSectorBytes = 512;
  static constexpr int64_t kBlockBytes = 4096;
  static constexpr int64_t kChunkBytes = kHugePageBytes - 2 * kBlockBytes;  // With its margins, one huge page.

  // With `direct`, descriptors are opened with O_DIRECT, and what is not aligned to sectors passes through one chunk.
  Disk(bool direct, int64_t dirty_limit);

  // Returns 0 or an error. Gives up between chunks once `cancelled` is set.
  int move(const Transfer& transfer, const std::atomic<bool>& cancelled);

 private:
  int move_in_place(const Transfer& part);
  int move_staged(const Transfer& part);
  int flush_behind(int descriptor, int64_t bytes);

  struct Chunk {
    static void* operator new(size_t bytes);
    static void operator delete(void* start, size_t bytes);

    std::byte bytes[kChunkBytes + 2 * kBlockBytes];
  };
  std::unique_ptr<Chunk> chunk_;
  bool in_place_ = true;
  const int64_t dirty_limit_;
  int64_t unflushed_bytes_ = 0;
};

// One run's transfers, done in the order of their tickets. After an error, the rest are skipped.
class TransferQueue {
 public:
  explicit TransferQueue(Disk& disk) : disk_(disk) {}
  ~TransferQueue();

  int64_t start(const Transfer& transfer);
  bool wait(int64_t ticket, std::chrono::milliseconds patience);
  DiskError error();

 private:
  void serve();

  Disk& disk_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Transfer> queue_;
  int64_t started_ = 0, finished_ = 0;
  std::atomic<bool> cancelled_{false};
  DiskError error_;
  std::thread thread_;
};

}  // namespace holdall
