#include "runtime/disk.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#if defined(__linux__)
#include <linux/magic.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#endif

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "runtime/pages.h"

namespace holdall {
namespace {

constexpr int64_t kMaxRuns = 1024;  // What one vectored call takes.
constexpr int64_t kLongestCallBytes = 32 << 20;
constexpr int64_t kShortestDirectRunBytes = 32 << 10;  // A device pays for each run of memory, and a copy is cheaper.

bool is_aligned(const Transfer& transfer) {
  const int64_t all = transfer.offset | transfer.bytes | transfer.file_pitch | transfer.memory_pitch;
  return (all | reinterpret_cast<intptr_t>(transfer.memory)) % Disk::kSectorBytes == 0;
}

// Kernels keep every core busy, so a thread that has the usual time slice waits for one each time that it wakes.
void ask_for_prompt_wakeups() {
#if defined(__linux__)
  struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t slice_nanoseconds, deadline, period;
  } settings{};
  if (syscall(SYS_sched_getattr, 0, &settings, sizeof settings, 0) != 0) return;
  settings.slice_nanoseconds = 100'000;
  syscall(SYS_sched_setattr, 0, &settings, 0);
#endif
}

#if defined(__linux__)
// On a file system that is stacked on another, such as overlayfs, sync_file_range succeeds and does nothing. Where it
// is known to work it is several times as fast as a sync, which also empties the device's own cache.
bool writes_ranges(int descriptor) {
  struct statfs status;
  if (fstatfs(descriptor, &status) != 0) return false;
  const auto kind = static_cast<uint32_t>(status.f_type);
  return kind == EXT4_SUPER_MAGIC || kind == XFS_SUPER_MAGIC || kind == BTRFS_SUPER_MAGIC || kind == F2FS_SUPER_MAGIC;
}
#endif

}  // namespace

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

// To a device, each small page would be a run of its own.
void* Disk::Chunk::operator new(size_t bytes) { return map_zeros(bytes); }

void Disk::Chunk::operator delete(void* start, size_t bytes) { munmap(start, bytes); }

Disk::Disk(bool direct, int64_t dirty_limit) : chunk_(direct ? new Chunk : nullptr), dirty_limit_(dirty_limit) {}

// Each part is one stretch of the file, of at most a chunk.
int Disk::move(const Transfer& transfer, const std::atomic<bool>& cancelled) {
  if (transfer.bytes == 0) return 0;
  const bool joins = transfer.file_pitch == transfer.bytes;
  if (joins && transfer.rows > 1 && transfer.memory_pitch == transfer.bytes) {
    return move({transfer.writes, transfer.descriptor, transfer.offset, transfer.memory, transfer.rows * transfer.bytes},
                cancelled);
  }
  const bool scattered = joins && transfer.rows > 1 && transfer.bytes < kShortestDirectRunBytes;
  const bool spares_copy = chunk_ && in_place_ && !scattered && is_aligned(transfer);
  const int64_t chunk_bytes = spares_copy ? kLongestCallBytes : kChunkBytes;
  const int64_t group = joins ? std::clamp<int64_t>(chunk_bytes / transfer.bytes, 1, kMaxRuns) : 1;
  for (int64_t row = 0; row < transfer.rows; row += group) {
    for (int64_t done = 0; done < transfer.bytes && !cancelled; done += chunk_bytes) {
      Transfer part = transfer;
      part.offset += row * transfer.file_pitch + done;
      part.memory += row * transfer.memory_pitch + done;
      part.bytes = std::min(chunk_bytes, transfer.bytes - done);
      part.rows = std::min(group, transfer.rows - row);
      const int error = chunk_ && chunk_bytes == kChunkBytes ? move_staged(part) : move_in_place(part);
      if (error == EINVAL && chunk_bytes == kLongestCallBytes) {
        in_place_ = false;  // This disk has larger sectors.
        return move(transfer, cancelled);
      }
      if (error != 0) return error;
    }
  }
  return 0;
}

int Disk::move_in_place(const Transfer& part) {
  iovec runs[kMaxRuns];
  for (int64_t row = 0; row < part.rows; ++row) runs[row] = {part.memory + row * part.memory_pitch, size_t(part.bytes)};
  const int64_t done = (part.writes ? pwritev : preadv)(part.descriptor, runs, int(part.rows), part.offset);
  // After a short or failed call, the rest goes row by row, which finds the error if there is one.
  for (int64_t row = std::max<int64_t>(done, 0) / part.bytes; row < part.rows; ++row) {
    const int error = move_bytes(part.writes, part.descriptor, part.offset + row * part.bytes,
                                 part.memory + row * part.memory_pitch, part.bytes, part.bytes);
    if (error != 0) return error;
  }
  return part.writes && !chunk_ ? flush_behind(part.descriptor, part.rows * part.bytes) : 0;
}

// Direct transfers cover whole blocks, so a write first reads the blocks that it covers only in part.
int Disk::move_staged(const Transfer& part) {
  const int64_t lead = part.offset % kBlockBytes, end = lead + part.rows * part.bytes;
  const int64_t length = (end + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
  const auto move_blocks = [&](bool writes, int64_t at, int64_t bytes, int64_t needed) {
    return move_bytes(writes, part.descriptor, part.offset - lead + at, chunk_->bytes + at, bytes, needed);
  };
  int error = part.writes ? 0 : move_blocks(false, 0, length, end);
  if (part.writes && lead != 0) error = move_blocks(false, 0, kBlockBytes, kBlockBytes);
  if (part.writes && end != length && error == 0) error = move_blocks(false, length - kBlockBytes, kBlockBytes, kBlockBytes);
  if (error != 0) return error;
  for (int64_t row = 0; row < part.rows; ++row) {
    std::byte *staged = chunk_->bytes + lead + row * part.bytes, *memory = part.memory + row * part.memory_pitch;
    std::memcpy(part.writes ? staged : memory, part.writes ? memory : staged, part.bytes);
  }
  return part.writes ? move_blocks(true, 0, length, length) : 0;
}

// At each half of the limit, waits for the half before to reach the disk and sends this one after it, or else syncs.
int Disk::flush_behind(int descriptor, int64_t bytes) {
  unflushed_bytes_ += bytes;
  if (unflushed_bytes_ < dirty_limit_ / 2) return 0;
  unflushed_bytes_ = 0;
  struct stat status;
  if (fstat(descriptor, &status) == 0 && status.st_size <= dirty_limit_) return 0;  // All of it may be dirty.
#if defined(__linux__)
  if (writes_ranges(descriptor)) {
    if (sync_file_range(descriptor, 0, 0, SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE) == 0) return 0;
    if (errno == EIO || errno == ENOSPC) return errno;  // It is reported once only. Other errors mean no support.
  }
  return fdatasync(descriptor) == 0 ? 0 : errno;
#else
  return fsync(descriptor) == 0 ? 0 : errno;
#endif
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
  try {
    if (!thread_.joinable()) thread_ = std::thread([this] { serve(); });
  } catch (const std::system_error&) {
    // The system allows no more threads, so the caller waits for the disk.
    if (error_.code == 0) error_ = {disk_.move(transfer, cancelled_), transfer.descriptor};
    ++finished_;
    return started_++;
  }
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
  ask_for_prompt_wakeups();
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
