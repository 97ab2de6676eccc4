// The two 16-bit floats. They are computed in fp32, and rounded to the nearest, with ties to even.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

struct BFloat16 {
  uint16_t bits;

  BFloat16(float value) {
    uint32_t wide;
    memcpy(&wide, &value, sizeof wide);
    bits = std::isnan(value) ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }

  operator float() const {
    uint32_t wide = uint32_t(bits) << 16;
    float value;
    memcpy(&value, &wide, sizeof value);
    return value;
  }
};

struct Float16 {
  uint16_t bits;

  Float16(float value) {
    float size = std::fabs(value);
    if (size < 65520) {
      int exponent = std::max(std::ilogb(size), -14);
      bits = ((exponent + 14) << 10) + std::lrint(std::ldexp(size, 10 - exponent));
    } else {
      bits = std::isnan(value) ? 0x7e00 : 0x7c00;
    }
    bits |= std::signbit(value) << 15;
  }

  operator float() const {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = exponent ? std::ldexp(float(1024 + fraction), exponent - 25) : std::ldexp(float(fraction), -24);
    if (exponent == 31) size = fraction ? NAN : INFINITY;
    return bits >> 15 ? -size : size;
  }
};
