#include "runtime/disk.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

namespace holdall {
namespace {

// Moves up to `bytes`, and fails if the file ends before `needed` of them.
int move_bytes(bool writes, int descriptor, int64_t offset, std::byte* memory, int64_t bytes, int64_t needed) {
  for (int64_t done = 0; done < needed;) {
    const ssize_t count = writes ? pwrite(descriptor, memory + done, bytes - done, offset + done)
                                 : pread(descriptor, memory + done, bytes - done, offset + done);
    if (count == 0) return kEndOfFile;
    if (count < 0 && errno != EINTR) return errno;
    done += std::max<ssize_t>(count, 0);
  }
  return 0;
}

}  // namespace

Disk::Disk(bool direct, int64_t dirty_limit) : chunk_(direct ? new Chunk : nullptr), dirty_limit_(dirty_limit) {}

int Disk::move(const Transfer& transfer, const std::atomic<bool>& cancelled) {
  for (int64_t row = 0; row < transfer.rows; ++row) {
    for (int64_t done = 0; done < transfer.bytes && !cancelled; done += kChunkBytes) {
      const int64_t bytes = std::min(kChunkBytes, transfer.bytes - done);
      const int64_t offset = transfer.offset + row * transfer.file_pitch + done;
      std::byte* memory = transfer.memory + row * transfer.memory_pitch + done;
      int error = chunk_ ? move_direct(transfer.writes, transfer.descriptor, offset, memory, bytes)
                         : move_bytes(transfer.writes, transfer.descriptor, offset, memory, bytes, bytes);
      if (error == 0 && transfer.writes && !chunk_) error = flush_behind(transfer.descriptor, bytes);
      if (error != 0) return error;
    }
  }
  return 0;
}

// Direct transfers cover whole blocks, so a write first reads the blocks that it covers only in part.
int Disk::move_direct(bool writes, int descriptor, int64_t offset, std::byte* memory, int64_t bytes) {
  const int64_t lead = offset % kBlockBytes, start = offset - lead;
  const int64_t length = (lead + bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
  std::byte* chunk = chunk_->bytes;
  if (!writes) {
    const int error = move_bytes(false, descriptor, start, chunk, length, lead + bytes);
    if (error == 0) std::memcpy(memory, chunk + lead, bytes);
    return error;
  }
  const auto fetch = [&](int64_t at) { return move_bytes(false, descriptor, start + at, chunk + at, kBlockBytes, kBlockBytes); };
  if (const int error = lead != 0 ? fetch(0) : 0) return error;
  if (const int error = lead + bytes != length ? fetch(length - kBlockBytes) : 0) return error;
  std::memcpy(chunk + lead, memory, bytes);
  return move_bytes(true, descriptor, start, chunk, length, length);
}

// At each half of the limit, waits for the half before to reach the disk and sends this one after it.
int Disk::flush_behind(int descriptor, int64_t bytes) {
  unflushed_bytes_ += bytes;
  if (unflushed_bytes_ < dirty_limit_ / 2) return 0;
  unflushed_bytes_ = 0;
#if defined(__linux__)
  if (sync_file_range(descriptor, 0, 0, SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE) == 0) return 0;
#endif
  return fsync(descriptor) == 0 ? 0 : errno;
}

TransferQueue::~TransferQueue() {
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    cancelled_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

int64_t TransferQueue::start(const Transfer& transfer) {
  if (!thread_.joinable()) thread_ = std::thread([this] { serve(); });
  {
    const std::lock_guard lock(mutex_);
    queue_.push_back(transfer);
  }
  changed_.notify_all();
  return started_++;
}

bool TransferQueue::wait(int64_t ticket, std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, patience, [&] { return finished_ > ticket; });
}

DiskError TransferQueue::error() {
  const std::lock_guard lock(mutex_);
  return error_;
}

void TransferQueue::serve() {
  std::unique_lock lock(mutex_);
  for (;;) {
    changed_.wait(lock, [&] { return cancelled_ || !queue_.empty(); });
    if (cancelled_) return;
    const Transfer transfer = queue_.front();
    queue_.pop_front();
    if (error_.code == 0) {
      lock.unlock();
      const int code = disk_.move(transfer, cancelled_);
      lock.lock();
      error_ = {code, transfer.descriptor};
    }
    ++finished_;
    changed_.notify_all();
  }
}

}  // namespace holdall
