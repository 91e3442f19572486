// What tells an exported folder that is whole, and made for this library, from one that is not.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace holdall {

// A hash of the sources that give a plan's words their meaning.
extern const char kBuildId[];

constexpr int64_t kChecksumBlockBytes = 128 << 10;

// The checksum of the bytes at `offset` in a file, which is a multiple of a block. Those of a file's parts add up to
// that of the whole, so threads can share the work. It finds accidents and not forgeries, at the speed of memory.
uint64_t checksum(std::span<const std::byte> bytes, int64_t offset);

}  // namespace holdall
