// The log that all processes of a run append to, and what this thread is doing.
#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <set>

#include "rig.h"

namespace {

struct Operator {
  std::string place;  // Empty between operators.
  bool values_follow = false;
  bool has_synced = false;
};
thread_local Operator running;

using PlaceFinder = void (*)(char* buffer, size_t size);
std::atomic<PlaceFinder> find_place{nullptr};

void append_to_log(const char* kind, const std::string& text) {
  const char* folder = getenv("NPU_RIG_RUN");
  if (!folder) return;
  std::string rank = std::to_string(setting("RANK", 0));
  std::string line = std::string(kind) + "\t" + rank + "\t" + text + "\n";
  int file = open((std::string(folder) + "/log").c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
  if (file < 0) return;  // The run is over, and this process has outlived it.
  // One write is atomic, so the lines of several processes do not mix. A finding must never be lost.
  if (write(file, line.data(), line.size()) != ssize_t(line.size())) abort();
  close(file);
}

}  // namespace

void report(const char* kind, const std::string& text) {
  static std::mutex mutex;
  static auto& reported = *new std::set<std::string>;  // Never destroyed, since torch_npu calls in while it exits.
  std::lock_guard lock(mutex);
  if (reported.insert(kind + text).second) append_to_log(kind, text);
}

void report_sync() {
  if (!find_place) return;  // Python has ended, and torch_npu waits for each of its streams in turn.
  // Once an operator has drained the queue, a second wait inside it costs nothing more.
  if (!running.has_synced) append_to_log("host sync", place());
  running.has_synced = !running.place.empty();
}

std::string place() { return running.place.empty() ? with_place("a call") : running.place; }

std::string with_place(const std::string& name) {
  if (!running.place.empty()) return name + " in " + running.place;
  PlaceFinder find = find_place;
  if (!find) return name + " from outside Python";
  char line[1024] = "";
  find(line, sizeof line);
  return name + " at " + line;
}

bool values_follow() { return running.values_follow; }

bool sizes_only() { return setting("NPU_RIG_SIZES_ONLY", 0); }

long setting(const char* name, long otherwise) {
  const char* value = getenv(name);
  return value && *value ? atol(value) : otherwise;
}

extern "C" {

void rig_set_place_finder(PlaceFinder finder) { find_place = finder; }

void rig_begin_operator(const char* place, bool values_follow) { running = {place, values_follow}; }

void rig_end_operator() { running = {}; }

void rig_report(const char* kind, const char* text) { report(kind, text); }
}
