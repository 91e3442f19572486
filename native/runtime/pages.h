// Memory straight from the system, in huge pages where it has them.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <new>

namespace holdall {

// Zeros, which become resident as they are touched. `munmap` frees them.
inline void* map_zeros(size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
#if defined(MADV_HUGEPAGE)
  madvise(start, bytes, MADV_HUGEPAGE);
#endif
  return start;
}

}  // namespace holdall
