// Streams and events. They are only handles, and clocks.cpp keeps their order.
#include <pthread.h>

#include <cstring>

#include "rig.h"

namespace {

int create(void** handle) {
  *handle = new_handle();
  return OK;
}

// The process group's watchdog polls every collective. What it learns orders nothing in the training thread.
bool is_watchdog() {
  char name[16] = "";
  pthread_getname_np(pthread_self(), name, sizeof name);
  return strstr(name, "watchdog");
}

}  // namespace

extern "C" {

int aclrtCreateStream(void** stream) { return create(stream); }
int aclrtCreateStreamWithConfig(void** stream, uint32_t, uint32_t) { return create(stream); }
int aclrtCreateEvent(void** event) { return create(event); }
int aclrtCreateEventWithFlag(void** event, uint32_t) { return create(event); }
int aclrtCreateEventExWithFlag(void** event, uint32_t) { return create(event); }

int aclrtDestroyEvent(Event event) {
  destroy_event(event);
  return OK;
}

int aclrtRecordEvent(Event event, Stream stream) {
  record_event(event, stream);
  return OK;
}

int aclrtStreamWaitEvent(Stream stream, Event event) {
  wait_for_event(stream, event);
  return OK;
}

int aclrtSynchronizeEvent(Event event) {
  report_sync();
  wait_for_event(HOST, event);
  return OK;
}

int aclrtSynchronizeStream(Stream stream) {
  report_sync();
  host_waits_for_stream(stream);
  return OK;
}

int aclrtSynchronizeDevice() {
  report_sync();
  host_waits_for_all_streams();
  return OK;
}

int aclrtSynchronizeStreamWithTimeout(Stream stream, int) { return aclrtSynchronizeStream(stream); }
int aclrtSynchronizeDeviceWithTimeout(int) { return aclrtSynchronizeDevice(); }

int aclrtQueryEventStatus(Event event, int* has_ended) {
  *has_ended = is_watchdog() || host_knows_that_it_ended(event);
  return OK;
}

// For the next two, a status of 0 means complete.
int aclrtQueryEventWaitStatus(Event, int* status) {
  *status = 0;
  return OK;
}

int aclrtStreamQuery(Stream stream, int* status) {
  host_waits_for_stream(stream);
  *status = 0;
  return OK;
}

// The rig knows nothing of speed.
int aclrtEventElapsedTime(float* milliseconds, Event, Event) {
  *milliseconds = 1;
  return OK;
}

// No graph is ever being captured.
int aclmdlRICaptureGetInfo(Stream, int* status, void**) {
  *status = 0;
  return OK;
}
}
