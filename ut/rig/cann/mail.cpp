// A message is a file in the run's folder. It has the name of its call on the first line, and then the data.
#include "mail.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <thread>

namespace {

constexpr int BAD_PARAMETER = 1, SYSTEM_CALL_FAILED = 8, TIMED_OUT = 9;  // HcclResult
constexpr size_t LARGEST_ECHO = 1 << 16;

bool appears_in_time(const std::string& path, long timeout_seconds) {
  using namespace std::chrono;
  auto start = steady_clock::now();
  while (!std::filesystem::exists(path)) {
    auto waited = steady_clock::now() - start;
    if (timeout_seconds && waited > seconds(timeout_seconds)) return false;
    std::this_thread::sleep_for(std::clamp<nanoseconds>(waited / 8, microseconds(50), milliseconds(20)));
  }
  return true;
}

}  // namespace

Mail::Mail(std::string name, int size, int rank) : name(name), size(size), rank(rank), sent(size), received(size) {}

std::string Mail::path(int sender, int receiver, uint64_t number) const {
  std::string route = std::to_string(sender) + "-to-" + std::to_string(receiver);
  return std::string(getenv("NPU_RIG_RUN")) + "/" + name + "-" + route + "-" + std::to_string(number);
}

void Mail::send(int peer, const std::string& call, const void* data, size_t bytes) {
  auto* start = static_cast<const char*>(data);
  if (sizes_only()) return echo.assign(start, start + (bytes <= LARGEST_ECHO ? bytes : 0));
  std::string whole = path(rank, peer, sent[peer]++), partial = whole + ".partial";
  std::ofstream file(partial, std::ios::binary);
  file << call << '\n';
  file.write(start, bytes);
  file.close();
  if (!file || rename(partial.c_str(), whole.c_str())) throw HcclError{SYSTEM_CALL_FAILED};
}

void Mail::receive(int peer, const std::string& call, void* data, size_t bytes, long timeout_seconds) {
  if (sizes_only()) {  // There are no peers. Each is taken to have sent what this rank did.
    memcpy(data, echo.data(), std::min(bytes, echo.size()));
    return;
  }
  std::string message = path(peer, rank, received[peer]++);
  std::string peers_name = "rank " + std::to_string(peer) + " of the group";
  if (!appears_in_time(message, timeout_seconds)) {
    report("ranks disagree", peers_name + " never joined " + with_place(call));
    throw HcclError{TIMED_OUT};
  }
  std::ifstream file(message, std::ios::binary);
  std::string their_call;
  getline(file, their_call);
  size_t their_bytes = std::filesystem::file_size(message) - their_call.size() - 1;
  std::filesystem::remove(message);
  if (their_call != call || their_bytes != bytes) {
    std::string ours = call + " of " + std::to_string(bytes) + " bytes";
    std::string theirs = their_call + " of " + std::to_string(their_bytes);
    report("ranks disagree", with_place(ours) + " meets " + theirs + " on " + peers_name);
    throw HcclError{BAD_PARAMETER};
  }
  file.read(static_cast<char*>(data), bytes);
}
