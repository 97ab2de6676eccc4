// A node of eight Ascend 910B cards, and the versions of its software.
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>

#include "rig.h"

namespace {

constexpr int NO_CONTEXT = 107002;  // ACL_ERROR_RT_CONTEXT_NULL
constexpr int INVALID_DEVICE = 107001;  // ACL_ERROR_RT_INVALID_DEVICEID
constexpr int DRIVER_PACKAGE = 7;  // ACL_PKG_NAME_DRIVER
constexpr int CORES = 24;
constexpr char DRIVER_VERSION[] = "25.5.0";

thread_local int current_device = -1;
std::atomic<uint64_t> opened_devices{0};  // A bit for each.

int device_count() {
  const char* visible = getenv("ASCEND_RT_VISIBLE_DEVICES");
  return visible ? std::count(visible, visible + strlen(visible), ',') + (*visible != '\0') : 8;
}

}  // namespace

void* new_handle() {
  static std::atomic<uintptr_t> last{0x1000};
  return reinterpret_cast<void*>(last += 16);
}

extern "C" {

int aclrtGetDeviceCount(uint32_t* count) {
  *count = device_count();
  return OK;
}

// On a real node, each device that a process opens costs it a context in that device's memory.
int aclrtSetDevice(int device) {
  if (device < 0 || device >= device_count()) return INVALID_DEVICE;
  uint64_t bit = uint64_t(1) << device, before = opened_devices.fetch_or(bit);
  if (before && !(before & bit)) report("second device", "device " + std::to_string(device) + ", by " + place());
  current_device = device;
  return OK;
}

int aclrtGetDevice(int* device) {
  if (current_device < 0) return NO_CONTEXT;
  *device = current_device;
  return OK;
}

// A context is the number of its device plus one, so that it is never null.
int aclrtGetCurrentContext(uintptr_t* context) {
  if (current_device < 0) return NO_CONTEXT;
  *context = current_device + 1;
  return OK;
}

int aclrtSetCurrentContext(uintptr_t context) {
  current_device = int(context) - 1;
  return OK;
}

const char* aclrtGetSocName() { return "Ascend910B3"; }

const char* aclGetRecentErrMsg() { return ""; }

// torch_npu asks these three only for the number of cores.
int aclGetDeviceCapability(uint32_t, int, int64_t* value) {
  *value = CORES;
  return OK;
}

int aclrtGetDeviceInfo(uint32_t, int, int64_t* value) {
  *value = CORES;
  return OK;
}

int aclrtGetDeviceResLimit(int, int, uint32_t* value) {
  *value = CORES;
  return OK;
}

// build.py defines CANN_VERSION as the release that goes with the wheel.
int aclsysGetCANNVersion(int package, char* version) {
  strcpy(version, package == DRIVER_PACKAGE ? DRIVER_VERSION : CANN_VERSION);
  return OK;
}

int aclsysGetVersionStr(const char* package, char* version) {
  strcpy(version, strcasecmp(package, "driver") ? CANN_VERSION : DRIVER_VERSION);
  return OK;
}

// torch_npu asks only whether operators are compiled just in time. On a 910B they are not.
size_t aclGetCompileoptSize(int) { return sizeof "disable"; }

int aclGetCompileopt(int, char* value, size_t) {
  strcpy(value, "disable");
  return OK;
}
}
