// Device memory, pinned host memory, and copies between them. All of it is this process's own memory.
#include <sys/mman.h>

#include <cstring>
#include <fstream>
#include <map>
#include <mutex>

#include "rig.h"

// The bytes that are pinned now. library.py reads it.
size_t rig_pinned_bytes = 0;

namespace {

constexpr size_t CAPACITY = size_t(60.96 * (1 << 30));  // What torch_npu reports of a 910B with 64 GB.
constexpr int OUT_OF_MEMORY = 207001;  // ACL_ERROR_RT_MEMORY_ALLOCATION
constexpr int TO_DEVICE = 1, TO_HOST = 2;  // aclrtMemcpyKind
constexpr int PINNED_MEMORY = 0, DEVICE_MEMORY = 1, OTHER_MEMORY = 2;  // aclrtMemLocationType
// torch_npu may read a few values to decide what to launch. It never reads this many for that.
constexpr size_t MANY_BYTES = 1 << 20;

using Sizes = std::map<const void*, size_t>;

std::mutex mutex;
// These are never destroyed, since torch_npu calls in while the process exits.
auto& addresses = *new Sizes;  // Of the device.
auto& physical = *new Sizes;  // What counts against the capacity, by address or by handle.
auto& pinned = *new Sizes;
size_t physical_bytes = 0;

void* map_pages(void* at, size_t bytes, bool usable) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
  void* start = mmap(at, bytes, usable ? PROT_READ | PROT_WRITE : PROT_NONE, flags, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  // These bytes are NaN in every float type, so that reading what was never written shows.
  if (usable && !sizes_only()) memset(start, 0xff, bytes);
  return start;
}

size_t remove(Sizes& sizes, const void* key) {
  size_t bytes = sizes[key];
  sizes.erase(key);
  return bytes;
}

void unmap(Sizes& sizes, void* start) {
  size_t bytes = remove(sizes, start);
  forget(start, bytes);
  munmap(start, bytes);
}

bool contains(const Sizes& sizes, const void* address) {
  std::lock_guard lock(mutex);
  auto after = sizes.upper_bound(address);
  if (after == sizes.begin()) return false;
  auto [start, bytes] = *std::prev(after);
  return uintptr_t(address) < uintptr_t(start) + bytes;
}

// Some drivers are reported to hang for ever in a copy to the device from such memory.
bool is_in_a_mapped_file(const void* address) {
  std::ifstream mappings("/proc/self/maps");
  for (std::string line; getline(mappings, line);) {
    uintptr_t start, end;
    unsigned long inode;
    sscanf(line.c_str(), "%lx-%lx %*s %*s %*s %lu", &start, &end, &inode);
    if (uintptr_t(address) < start || uintptr_t(address) >= end) continue;
    return inode && line.find(".safetensors") != std::string::npos;
  }
  return false;
}

int copy(void* target, const void* source, size_t bytes, int kind, Stream stream) {
  std::string what = place();
  // The runtime stages ordinary host memory before the call returns, so the stream never uses it.
  if (kind != TO_DEVICE || contains(pinned, source)) access(stream, source, bytes, Access::read, what);
  if (kind != TO_HOST || contains(pinned, target)) access(stream, target, bytes, Access::write, what);
  if (kind == TO_DEVICE && bytes >= 4096 && is_in_a_mapped_file(source)) report("copy from a file", what);
  // If values follow, the operator's inputs must stay as they are until then.
  if (!values_follow() || (kind == TO_HOST && bytes < MANY_BYTES)) memmove(target, source, bytes);
  return OK;
}

}  // namespace

extern "C" {

int aclrtGetMemInfo(int, size_t* free, size_t* total) {
  std::lock_guard lock(mutex);
  *free = CAPACITY - physical_bytes;
  *total = CAPACITY;
  return OK;
}

// The caching allocator's ordinary segments.

int aclrtMalloc(void** start, size_t bytes, int) {
  std::lock_guard lock(mutex);
  if (physical_bytes + bytes > CAPACITY || !(*start = map_pages(nullptr, bytes, true))) return OUT_OF_MEMORY;
  physical_bytes += physical[*start] = addresses[*start] = bytes;
  return OK;
}

int aclrtMallocAlign32(void** start, size_t bytes, int policy) { return aclrtMalloc(start, bytes, policy); }

int aclrtFree(void* start) {
  std::lock_guard lock(mutex);
  physical_bytes -= remove(physical, start);
  unmap(addresses, start);
  return OK;
}

// Its expandable segments: a range of addresses, into which it maps physical blocks as it grows.

int aclrtReserveMemAddress(void** start, size_t bytes, size_t, void*, uint64_t) {
  std::lock_guard lock(mutex);
  if (!(*start = map_pages(nullptr, bytes, false))) return OUT_OF_MEMORY;
  addresses[*start] = bytes;
  return OK;
}

int aclrtReleaseMemAddress(void* start) {
  std::lock_guard lock(mutex);
  unmap(addresses, start);
  return OK;
}

int aclrtMallocPhysical(void** block, size_t bytes, const void*, uint64_t) {
  std::lock_guard lock(mutex);
  if (physical_bytes + bytes > CAPACITY) return OUT_OF_MEMORY;
  physical_bytes += physical[*block = new_handle()] = bytes;
  return OK;
}

int aclrtFreePhysical(void* block) {
  std::lock_guard lock(mutex);
  physical_bytes -= remove(physical, block);
  return OK;
}

int aclrtMapMem(void* start, size_t bytes, size_t, void*, uint64_t) {
  return map_pages(start, bytes, true) ? OK : OUT_OF_MEMORY;
}

// Pinned host memory.

int aclrtMallocHost(void** start, size_t bytes) {
  std::lock_guard lock(mutex);
  if (!(*start = map_pages(nullptr, bytes, true))) return OUT_OF_MEMORY;
  rig_pinned_bytes += pinned[*start] = bytes;
  return OK;
}

int aclrtMallocHostWithCfg(void** start, size_t bytes, void*) { return aclrtMallocHost(start, bytes); }

int aclrtFreeHost(void* start) {
  std::lock_guard lock(mutex);
  rig_pinned_bytes -= pinned[start];
  unmap(pinned, start);
  return OK;
}

struct PointerAttributes {
  uint32_t device;
  int location;
};

int aclrtPointerGetAttributes(const void* address, PointerAttributes* attributes) {
  int unpinned = contains(addresses, address) ? DEVICE_MEMORY : OTHER_MEMORY;
  attributes->location = contains(pinned, address) ? PINNED_MEMORY : unpinned;
  return OK;
}

// Copies.

int aclrtMemcpy(void* target, size_t, const void* source, size_t bytes, int kind) {
  return copy(target, source, bytes, kind, HOST);
}

int aclrtMemcpyAsync(void* target, size_t, const void* source, size_t bytes, int kind, Stream stream) {
  return copy(target, source, bytes, kind, stream);
}

// This one returns only once the copy has ended, if its target is ordinary host memory.
int aclrtMemcpyAsyncWithCondition(void* target, size_t, const void* source, size_t bytes, int kind, Stream stream) {
  copy(target, source, bytes, kind, stream);
  if (kind == TO_HOST && !contains(pinned, target)) {
    report_sync();
    host_waits_for_stream(stream);
  }
  return OK;
}

int aclrtMemsetAsync(void* target, size_t, int value, size_t bytes, Stream stream) {
  access(stream, target, bytes, Access::write, place());
  if (!values_follow()) memset(target, value, bytes);
  return OK;
}

int aclrtMemset(void* target, size_t most, int value, size_t bytes) {
  return aclrtMemsetAsync(target, most, value, bytes, HOST);
}
}
