#include "runtime/checksum.h"

#include <algorithm>
#include <cstring>

namespace holdall {
namespace {

using Lanes = uint64_t __attribute__((vector_size(16)));
constexpr size_t kChains = 8, kRowBytes = kChains * sizeof(Lanes);

// Each step of both functions can be undone, so a change to one word always changes the result.
uint64_t scrambled(uint64_t word) {
  word = (word ^ word >> 32) * 0x9e3779b97f4a7c15;
  return word ^ word >> 29;
}

void absorb(Lanes (&chains)[kChains], const std::byte* row) {
#pragma GCC unroll 8
  for (size_t index = 0; index < kChains; ++index) {
    Lanes words;
    std::memcpy(&words, row + index * sizeof words, sizeof words);
    words += chains[index];
    words ^= words >> 29;
    chains[index] = words + (words << 17);
  }
}

uint64_t of_block(std::span<const std::byte> block, int64_t offset) {
  Lanes chains[kChains] = {};
  const size_t whole = block.size() / kRowBytes * kRowBytes;
  for (size_t at = 0; at < whole; at += kRowBytes) absorb(chains, block.data() + at);
  std::byte rest[kRowBytes] = {};
  std::ranges::copy(block.subspan(whole), rest);
  absorb(chains, rest);
  uint64_t total = scrambled(offset + block.size());
  for (const Lanes& chain : chains) total = scrambled(scrambled(total + chain[0]) + chain[1]);
  return total;
}

}  // namespace

const char kBuildId[] = HOLDALL_BUILD_ID;

uint64_t checksum(std::span<const std::byte> bytes, int64_t offset) {
  uint64_t total = 0;
  for (size_t at = 0; at < bytes.size(); at += kChecksumBlockBytes) {
    total += of_block(bytes.subspan(at, std::min<size_t>(kChecksumBlockBytes, bytes.size() - at)), offset + at);
  }
  return total;
}

}  // namespace holdall
