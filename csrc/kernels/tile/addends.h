// Floats in a form that a product can add to its own columns, as one more step of its depth.
#pragma once

#include "tile/convert.h"

namespace flash_ck {

// Two floats, each as bf16 terms whose sum it is. Three terms hold all of its bits.
struct alignas(16) Addends {
  Words<2> terms[2];

  static DEVICE Addends of(float first, float second) { return {{split(first), split(second)}}; }

 private:
  static DEVICE Words<2> split(float x) {
    auto leading = [](float y) { return bit_cast<float>(bit_cast<u32>(y) & 0xffff0000); };
    const float high = leading(x), middle = leading(x - high);
    return Words<2>{pack<bf16>(high, middle), pack<bf16>(x - high - middle, 0)};
  }
};

}  // namespace flash_ck
