// Finds stream races with vector clocks.
//
// The rig does all work at once, in the order of the calls, so a race never changes a value here. Instead each stream
// counts its own work, and keeps a clock: how far every other stream is sure to have come before its next work starts.
// Waiting for an event takes over that event's clock. Two uses of the same memory race if one of them writes, and the
// later one's clock has not reached the earlier one. That includes memory which the allocator hands out again too soon.
#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "rig.h"

namespace {

using Clock = std::map<Stream, uint64_t>;

struct Use {
  Stream stream;
  uint64_t time;
  Access how;
  std::string what;
};

// Memory of which all bytes have the same history: the last write, and each stream's last read since.
struct Range {
  uintptr_t end;
  std::vector<Use> uses;
};

struct EventState {
  Clock clock;
  uint64_t work_at_last_query = 0;
  int queries = 0;
};

// A host that asks this often about an event, and queues nothing in between, is waiting for it in a loop.
constexpr int QUERIES_OF_A_LOOP = 1000;

std::mutex mutex;
// These are never destroyed, since torch_npu calls in while the process exits.
auto& clocks = *new std::map<Stream, Clock>;
auto& events = *new std::map<Event, EventState>;
auto& ranges = *new std::map<uintptr_t, Range>;  // By their start. They do not overlap.
uint64_t work_queued = 0;

void catch_up(Clock& clock, const Clock& other) {
  for (auto [stream, time] : other) clock[stream] = std::max(clock[stream], time);
}

// Work that the host queues now starts after all that the host has waited for.
Clock& clock_for_new_work(Stream stream) {
  if (stream != HOST) catch_up(clocks[stream], clocks[HOST]);
  return clocks[stream];
}

void cut_ranges_at(uintptr_t address) {
  auto after = ranges.lower_bound(address);
  if (after == ranges.begin()) return;
  Range& before = std::prev(after)->second;
  if (before.end > address) {
    ranges[address] = before;
    before.end = address;
  }
}

void erase_ranges(uintptr_t start, uintptr_t end) {
  cut_ranges_at(start);
  cut_ranges_at(end);
  ranges.erase(ranges.lower_bound(start), ranges.lower_bound(end));
}

void report_races(const Use& use, Clock& clock, uintptr_t start, uintptr_t end) {
  auto range = ranges.upper_bound(start);
  if (range != ranges.begin() && std::prev(range)->second.end > start) --range;
  for (; range != ranges.end() && range->first < end; ++range) {
    for (const Use& earlier : range->second.uses) {
      bool conflicts = use.how == Access::write || earlier.how == Access::write;
      if (!conflicts || clock[earlier.stream] >= earlier.time) continue;
      std::string does = use.how == Access::write ? " writes" : " reads";
      std::string here = use.stream == HOST ? " on the host" : "";
      std::string there = use.stream == HOST ? " from the device" : " on another stream";
      std::string may_do = earlier.how == Access::write ? " may still write" : " may still read";
      report("stream race", use.what + does + here + " what " + earlier.what + may_do + there);
    }
  }
}

void note_read(const Use& use, uintptr_t start, uintptr_t end) {
  cut_ranges_at(start);
  cut_ranges_at(end);
  while (start < end) {
    auto next = ranges.lower_bound(start);
    if (next == ranges.end() || next->first > start) {  // Nothing has used the memory up to the next range.
      uintptr_t gap_end = next == ranges.end() ? end : std::min(end, next->first);
      next = ranges.emplace(start, Range{gap_end, {}}).first;
    }
    std::vector<Use>& uses = next->second.uses;
    auto is_superseded = [&](const Use& old) { return old.how == Access::read && old.stream == use.stream; };
    uses.erase(std::remove_if(uses.begin(), uses.end(), is_superseded), uses.end());
    uses.push_back(use);
    start = next->second.end;
  }
}

}  // namespace

void access(Stream stream, const void* pointer, size_t bytes, Access how, const std::string& what) {
  if (!bytes) return;
  std::lock_guard lock(mutex);
  uintptr_t start = uintptr_t(pointer), end = start + bytes;
  Clock& clock = clock_for_new_work(stream);
  if (stream == HOST) {  // The host is done before it queues anything else, so nothing later can race with this.
    return report_races({HOST, 0, how, what}, clock, start, end);
  }
  work_queued++;
  Use use{stream, ++clock[stream], how, what};
  report_races(use, clock, start, end);
  if (how == Access::read) return note_read(use, start, end);
  erase_ranges(start, end);
  ranges[start] = {end, {use}};
}

void forget(const void* start, size_t bytes) {
  std::lock_guard lock(mutex);
  erase_ranges(uintptr_t(start), uintptr_t(start) + bytes);
}

void record_event(Event event, Stream stream) {
  std::lock_guard lock(mutex);
  events[event] = {clock_for_new_work(stream)};
}

void destroy_event(Event event) {
  std::lock_guard lock(mutex);
  events.erase(event);
}

void wait_for_event(Stream waiter, Event event) {
  std::lock_guard lock(mutex);
  catch_up(clocks[waiter], events[event].clock);
}

void host_waits_for_stream(Stream stream) {
  std::lock_guard lock(mutex);
  catch_up(clocks[HOST], clocks[stream]);
}

void host_waits_for_all_streams() {
  std::lock_guard lock(mutex);
  for (auto& [stream, clock] : clocks) catch_up(clocks[HOST], clock);
}

// The device is as slow as it can be: work ends only when the host waits for it. A quicker one would hide races.
bool host_knows_that_it_ended(Event event) {
  std::lock_guard lock(mutex);
  EventState& state = events[event];
  state.queries = state.work_at_last_query == work_queued ? state.queries + 1 : 0;
  state.work_at_last_query = work_queued;
  if (state.queries >= QUERIES_OF_A_LOOP) catch_up(clocks[HOST], state.clock);
  auto is_reached = [](auto entry) { return clocks[HOST][entry.first] >= entry.second; };
  return std::all_of(state.clock.begin(), state.clock.end(), is_reached);
}

extern "C" void rig_access(Stream stream, const void* start, size_t bytes, bool writes, const char* what) {
  access(stream, start, bytes, writes ? Access::write : Access::read, what);
}
