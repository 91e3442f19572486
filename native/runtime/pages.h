// Pages straight from the system: zeros, in huge pages where it has them, and those of files.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <new>

namespace holdall {

inline constexpr size_t kHugePageBytes = 2 << 20;

inline size_t page_bytes() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

// Zeros, which become resident as they are touched. `munmap` frees them. A huge page needs an aligned address, which
// the system picks only for some sizes, so a little more is mapped and both ends are given back.
inline void* map_zeros(size_t bytes) {
  const size_t slack = bytes < kHugePageBytes ? 0 : kHugePageBytes;
  if (bytes > SIZE_MAX - slack) throw std::bad_alloc();
  void* mapped = mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  const size_t lead = slack ? -reinterpret_cast<uintptr_t>(mapped) % slack : 0;
  std::byte* start = static_cast<std::byte*>(mapped) + lead;
  if (lead) munmap(mapped, lead);
  if (slack) munmap(start + bytes + -bytes % page_bytes(), slack - lead);
#if defined(MADV_HUGEPAGE)
  madvise(start, bytes, MADV_HUGEPAGE);
#endif
  return start;
}

// Starts the disk on just these bytes of a file. A fault on a mapping would read those around them too, by megabytes.
inline void expect_bytes([[maybe_unused]] int descriptor, [[maybe_unused]] int64_t offset,
                         [[maybe_unused]] int64_t bytes) {
#if defined(POSIX_FADV_WILLNEED)
  constexpr int64_t kStepBytes = 1 << 17;  // One request reads no more than the disk's read-ahead, often just this.
  for (int64_t done = 0; done < bytes; done += kStepBytes) {
    posix_fadvise(descriptor, offset + done, std::min(kStepBytes, bytes - done), POSIX_FADV_WILLNEED);
  }
#endif
}

}  // namespace holdall
