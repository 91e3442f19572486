// Turns float32 numbers into GGUF's blocks.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace holdall {

class Team;

// Fills `blocks` with those of an encoding such as "q4_k". A block's bytes follow from its own numbers alone, and are
// the same on every machine. Returns false if a number is not finite, or beyond float16's range.
//
// With a `key`, number i goes to one of its two neighbouring codes at random, as `key + i` decides, and is right on
// average. That keeps a small change to numbers that lay on a grid, which rounding to the nearest would undo.
bool quantize(Team& team, std::string_view encoding, std::span<const float> numbers, std::span<uint8_t> blocks,
              std::optional<uint64_t> key);

}  // namespace holdall
