// Kernels. build.py gives each one a stub that computes nothing, since values.py computes its operator on the CPU.
//
// A few kernels are also launched where Python sees no operator: by the process group, to make a tensor of the number
// in `x[i] = 1`, and for the masks of SDPA in torch_npu 2.7.1. Those are written out here.
#include <cstring>
#include <functional>
#include <vector>

#include "floats.h"
#include "rig.h"

namespace {

// aclDataType
enum { FP32, FP16, INT8, INT32, UINT8, INT16 = 6, UINT16, UINT32, INT64, UINT64, FP64, BOOL, COMPLEX64 = 16, BF16 = 27 };

struct Tensor {
  std::vector<int64_t> sizes, strides;
  int dtype;
  char* data;
};

using Scalar = long double;  // It holds every int64 and every double.

// torch_npu first asks a kernel for its workspace, and gets this. It then launches it on a stream.
using Executor = std::function<void(Stream)>;

int64_t item_size(int dtype) {
  switch (dtype) {
    case FP16: case BF16: case INT16: case UINT16: return 2;
    case FP32: case INT32: case UINT32: return 4;
    case FP64: case INT64: case UINT64: case COMPLEX64: return 8;
    default: return 1;
  }
}

int64_t count_of(const Tensor& x) {
  int64_t count = 1;
  for (int64_t size : x.sizes) count *= size;
  return count;
}

char* address_of(const Tensor& x, int64_t number) {
  int64_t offset = 0;
  for (int dim = int(x.sizes.size()) - 1; dim >= 0; dim--) {
    offset += number % x.sizes[dim] * x.strides[dim];
    number /= x.sizes[dim];
  }
  return x.data + offset * item_size(x.dtype);
}

void access_tensor(Stream stream, const Tensor& x, Access how) {
  int64_t count = count_of(x);
  if (count) access(stream, x.data, address_of(x, count - 1) + item_size(x.dtype) - x.data, how, place());
}

// Fills `target` with the elements of `source` in order, and then with zeros.
Executor* filling(Tensor target, Tensor source) {
  return new Executor([=](Stream stream) {
    if (values_follow()) return;
    if (target.dtype != source.dtype) return report("not computed", with_place("a cast"));
    access_tensor(stream, source, Access::read);
    access_tensor(stream, target, Access::write);
    if (sizes_only()) return;
    int64_t bytes = item_size(target.dtype), copied = count_of(source), count = count_of(target);
    for (int64_t i = 0; i < copied; i++) memcpy(address_of(target, i), address_of(source, i), bytes);
    for (int64_t i = copied; i < count; i++) memset(address_of(target, i), 0, bytes);
  });
}

// Has `compute` make one boolean mask of another.
Executor* making_a_mask(Tensor target, Tensor source, std::function<void(const Tensor&, const Tensor&)> compute) {
  return new Executor([=](Stream stream) {
    if (values_follow()) return;
    if (target.dtype != BOOL || source.dtype != BOOL) return report("not computed", with_place("a mask of numbers"));
    access_tensor(stream, source, Access::read);
    access_tensor(stream, target, Access::write);
    compute(target, source);
  });
}

template <typename T>
void store_as(char* address, T value) {
  memcpy(address, &value, sizeof value);
}

void store(char* address, int dtype, Scalar value) {
  switch (dtype) {
    case FP32: return store_as<float>(address, value);
    case FP16: return store_as<Float16>(address, float(value));
    case BF16: return store_as<BFloat16>(address, float(value));
    case FP64: return store_as<double>(address, value);
    case BOOL: return store_as<bool>(address, value);
    case INT8: case UINT8: return store_as<int8_t>(address, int64_t(value));
    case INT16: return store_as<int16_t>(address, value);
    case INT32: return store_as<int32_t>(address, value);
    case INT64: return store_as<int64_t>(address, value);
    default: report("not computed", with_place("a number of dtype " + std::to_string(dtype)));
  }
}

int launch(Executor* executor, Stream stream) {
  (*executor)(stream);
  delete executor;
  return OK;
}

}  // namespace

extern "C" {

// Every stub calls this. If no values follow, the kernel's result stays unwritten, which must not pass in silence.
int rig_kernel(const char* name) {
  if (!values_follow()) report("not computed", with_place(name));
  return OK;
}

Tensor* aclCreateTensor(const int64_t* sizes, uint64_t dims, int dtype, const int64_t* strides, int64_t offset, int,
                        const int64_t*, uint64_t, char* storage) {
  return new Tensor{{sizes, sizes + dims}, {strides, strides + dims}, dtype, storage + offset * item_size(dtype)};
}

int aclDestroyTensor(Tensor* x) {
  delete x;
  return OK;
}

// torch keeps a number in one of these three dtypes. Any other is read from a tensor, inside an operator.
Scalar* aclCreateScalar(const void* value, int dtype) {
  if (dtype == FP64) return new Scalar(*static_cast<const double*>(value));
  if (dtype == INT64) return new Scalar(*static_cast<const int64_t*>(value));
  return new Scalar(dtype == BOOL ? *static_cast<const bool*>(value) : NAN);
}

int aclDestroyScalar(Scalar* x) {
  delete x;
  return OK;
}

int aclnnInplaceFillScalarGetWorkspaceSize(Tensor* target, Scalar* value, uint64_t*, Executor** executor) {
  *executor = new Executor([target = *target, value = *value](Stream stream) {
    if (values_follow()) return;
    access_tensor(stream, target, Access::write);
    for (int64_t i = 0; i < count_of(target); i++) store(address_of(target, i), target.dtype, value);
  });
  return OK;
}

int aclnnInplaceCopyGetWorkspaceSize(Tensor* target, Tensor* source, uint64_t*, Executor** executor) {
  *executor = filling(*target, *source);
  return OK;
}

// An all-gather pads its flat input at the end, with zeros.
int aclnnConstantPadNdGetWorkspaceSize(Tensor* source, void*, void*, Tensor* target, uint64_t*, Executor** executor) {
  *executor = filling(*target, *source);
  return OK;
}

int aclnnLogicalNotGetWorkspaceSize(Tensor* source, Tensor* target, uint64_t*, Executor** executor) {
  *executor = making_a_mask(*target, *source, [](const Tensor& to, const Tensor& from) {
    for (int64_t i = 0, count = count_of(to); i < count; i++) *address_of(to, i) = !*address_of(from, i);
  });
  return OK;
}

int aclnnTriuGetWorkspaceSize(Tensor* source, int64_t diagonal, Tensor* target, uint64_t*, Executor** executor) {
  *executor = making_a_mask(*target, *source, [=](const Tensor& to, const Tensor& from) {
    int64_t rows = to.sizes.end()[-2], columns = to.sizes.back();
    for (int64_t start = 0; start < count_of(to); start += columns) {
      char *to_row = address_of(to, start), *from_row = address_of(from, start);
      int64_t first_kept = start / columns % rows + diagonal;
      for (int64_t i = 0; i < columns; i++) {
        to_row[i * to.strides.back()] = i >= first_kept && from_row[i * from.strides.back()];
      }
    }
  });
  return OK;
}

int aclnnLogicalNot(void*, uint64_t, Executor* executor, Stream stream) { return launch(executor, stream); }
int aclnnTriu(void*, uint64_t, Executor* executor, Stream stream) { return launch(executor, stream); }
int aclnnInplaceCopy(void*, uint64_t, Executor* executor, Stream stream) { return launch(executor, stream); }
int aclnnInplaceFillScalar(void*, uint64_t, Executor* executor, Stream stream) { return launch(executor, stream); }
int aclnnConstantPadNd(void*, uint64_t, Executor* executor, Stream stream) { return launch(executor, stream); }

// The older way to run an operator. CANN compiles it on the spot for each new shape, which takes seconds.
int aclopCompileAndExecute(const char* name, ...) {
  report("compiled operator", with_place(name));
  return rig_kernel(name);
}

int aclopCompileAndExecuteV2(const char* name, ...) { return aclopCompileAndExecute(name); }
}
