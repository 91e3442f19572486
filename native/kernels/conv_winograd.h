// Winograd's F(2 x 2, 3 x 3): four outputs from 16 multiplications in place of 36, at about the same accuracy.
#pragma once

#include "kernels/conv_window.h"

namespace holdall::HOLDALL_ISA {

// For a call of conv or conv_input_grad. It decides the bits, so it looks at nothing that a piece could change.
bool suits_winograd(const Call& call);

size_t winograd_scratch_bytes(const Call& call);

// `direct` is the same correlation as a product of patches, and packs the filters.
void correlate_winograd(const Correlation<float>& correlation, const Product<float>& direct, Team& team);

}  // namespace holdall::HOLDALL_ISA
