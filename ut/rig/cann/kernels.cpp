// Kernels. build.py gives each one a stub that computes nothing, since values.py computes its operator on the CPU.
//
// The process group launches two kernels directly, where Python sees no operator. Those two are written out here.
#include <cstring>
#include <functional>
#include <vector>

#include "rig.h"

namespace {

struct Tensor {
  std::vector<int64_t> sizes, strides;
  int dtype;
  char* data;
};

// torch_npu first asks a kernel for its workspace, and gets this. It then launches it on a stream.
using Executor = std::function<void(Stream)>;

int64_t item_size(int dtype) {
  switch (dtype) {  // aclDataType
    case 1: case 6: case 7: case 27: return 2;  // float16, int16, uint16, bfloat16
    case 0: case 3: case 8: return 4;  // float32, int32, uint32
    case 9: case 10: case 11: case 16: return 8;  // int64, uint64, float64, complex64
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
    if (target.dtype != source.dtype) return report("no values", "a cast in " + place());
    access_tensor(stream, source, Access::read);
    access_tensor(stream, target, Access::write);
    if (sizes_only()) return;
    int64_t bytes = item_size(target.dtype), copied = count_of(source), count = count_of(target);
    for (int64_t i = 0; i < copied; i++) memcpy(address_of(target, i), address_of(source, i), bytes);
    for (int64_t i = copied; i < count; i++) memset(address_of(target, i), 0, bytes);
  });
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
  if (!values_follow()) report("no values", std::string(name) + " in " + place());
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

int aclnnInplaceCopyGetWorkspaceSize(Tensor* target, Tensor* source, uint64_t*, Executor** executor) {
  *executor = filling(*target, *source);
  return OK;
}

// An all-gather pads its flat input at the end, with zeros.
int aclnnConstantPadNdGetWorkspaceSize(Tensor* source, void*, void*, Tensor* target, uint64_t*, Executor** executor) {
  *executor = filling(*target, *source);
  return OK;
}

int aclnnInplaceCopy(void*, uint64_t, Executor* executor, Stream stream) { return launch(executor, stream); }
int aclnnConstantPadNd(void*, uint64_t, Executor* executor, Stream stream) { return launch(executor, stream); }

// The older way to run an operator. CANN compiles it on the spot for each new shape, which takes seconds.
int aclopCompileAndExecute(const char* name, ...) {
  report("compiled operator", std::string(name) + " in " + place());
  return rig_kernel(name);
}

int aclopCompileAndExecuteV2(const char* name, ...) { return aclopCompileAndExecute(name); }
}
