#include "reduce.h"

#include <algorithm>
#include <cstdint>

#include "floats.h"

namespace {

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
