// Has the system map pages on a thread of its own, while the caller does other work.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <span>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "runtime/pages.h"

#if defined(__linux__) && !defined(MADV_POPULATE_READ)
#define MADV_POPULATE_READ 22  // A wheel is built with older headers than the systems that it runs on.
#endif

namespace holdall {

// It only advises, and never reads: a file that has been cut short then does no harm, nor does an older system.
class Pager {
 public:
  explicit Pager(std::vector<std::span<const uint8_t>> ranges) : ranges_(std::move(ranges)) {
    try {
      thread_ = std::thread([this] { work(); });
    } catch (const std::system_error&) {
      // The system allows no more threads, so each page is mapped when it is first read.
    }
  }

  // What has not been reached by now is left.
  ~Pager() {
    stopped_ = true;
    if (thread_.joinable()) thread_.join();
  }

 private:
  static constexpr uintptr_t kStepBytes = 1 << 20;

  void work() const {
#if defined(MADV_POPULATE_READ)
    const uintptr_t page = page_bytes();
    for (const auto range : ranges_) {
      const uintptr_t start = reinterpret_cast<uintptr_t>(range.data()), end = start + range.size();
      for (uintptr_t at = start / page * page; at < end; at += kStepBytes) {
        if (stopped_ || madvise(reinterpret_cast<void*>(at), std::min(kStepBytes, end - at), MADV_POPULATE_READ))
          return;
      }
    }
#endif
  }

  const std::vector<std::span<const uint8_t>> ranges_;
  std::atomic<bool> stopped_{false};
  std::thread thread_;
};

}  // namespace holdall
