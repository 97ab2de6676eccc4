// What the files of the stand-in share. Each `extern "C"` function that starts with acl or Hccl replaces the vendor's
// function of that name, and one that starts with rig_ is called from library.py.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

using Stream = const void*;
using Event = const void*;
constexpr Stream HOST = nullptr;
constexpr int OK = 0;

// findings.cpp

// Logs a finding, once for each process. findings.py lists the kinds.
void report(const char* kind, const std::string& text);
// Logs that the host waits for the device.
void report_sync();
// The operator that this thread is running, and the line of Python that called it.
std::string place();
// As "AllReduce at train.py:12", or inside an operator as "aclnnCast in copy_ at train.py:12".
std::string with_place(const std::string& name);
// Whether values.py will compute the results of the operator that this thread is running.
bool values_follow();
// Whether only sizes count: nothing is computed in floating point, and this process plays all ranks.
bool sizes_only();
// The value of an environment variable, as a number.
long setting(const char* name, long otherwise);

// clocks.cpp

enum class Access { read, write };
// Notes that `stream`, or the host, uses this memory next, and reports a race if that comes too early.
void access(Stream stream, const void* start, size_t bytes, Access how, const std::string& what);
// Forgets the use of memory that has gone back to the system.
void forget(const void* start, size_t bytes);
void record_event(Event event, Stream stream);
void destroy_event(Event event);
// `waiter` may be the host.
void wait_for_event(Stream waiter, Event event);
void host_waits_for_stream(Stream stream);
void host_waits_for_all_streams();
bool host_knows_that_it_ended(Event event);

// devices.cpp

// A new handle for a stream, an event or a block. Nothing reads what it points to.
void* new_handle();
