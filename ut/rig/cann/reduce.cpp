#include "reduce.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace {

// The two 16-bit floats are computed in fp32, and rounded to the nearest, with ties to even.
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

template <typename Stored, typename Computed = Stored>
void reduce_as(void* total, const void* part, size_t count, Reduction reduction) {
  auto* totals = static_cast<Stored*>(total);
  auto* parts = static_cast<const Stored*>(part);
  for (size_t i = 0; i < count; i++) {
    Computed a = totals[i], b = parts[i];
    switch (reduction) {
      case SUM: totals[i] = a + b; break;
      case PRODUCT: totals[i] = a * b; break;
      case MAXIMUM: totals[i] = std::max(a, b); break;
      case MINIMUM: totals[i] = std::min(a, b); break;
    }
  }
}

}  // namespace

// From HCCL's reference for HcclAllReduce, HcclReduce and HcclReduceScatter.
bool can_reduce(Dtype dtype, Reduction reduction) {
  if (dtype == INT16 || dtype == BF16) return reduction != PRODUCT;
  return dtype == INT8 || dtype == INT32 || dtype == INT64 || dtype == FP16 || dtype == FP32;
}

void reduce(void* total, const void* part, size_t count, Dtype dtype, Reduction reduction) {
  switch (dtype) {
    case INT8: return reduce_as<int8_t>(total, part, count, reduction);
    case INT16: return reduce_as<int16_t>(total, part, count, reduction);
    case INT32: return reduce_as<int32_t>(total, part, count, reduction);
    case INT64: return reduce_as<int64_t>(total, part, count, reduction);
    case FP16: return reduce_as<Float16, float>(total, part, count, reduction);
    case BF16: return reduce_as<BFloat16, float>(total, part, count, reduction);
    default: return reduce_as<float>(total, part, count, reduction);
  }
}
