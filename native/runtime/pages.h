// Memory straight from the system, in huge pages where it has them.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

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

}  // namespace holdall
