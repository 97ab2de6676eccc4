// Messages between the ranks of one communicator. Sending never waits, and messages from one peer arrive in order.
#pragma once

#include <vector>

#include "rig.h"

// Ends an HCCL call with this HcclResult.
struct HcclError {
  int result;
};

class Mail {
 public:
  Mail(std::string name, int size, int rank);

  // `call` names the HCCL function. The receiver must be in the same one, and expect as many bytes.
  void send(int peer, const std::string& call, const void* data, size_t bytes);
  void receive(int peer, const std::string& call, void* data, size_t bytes, long timeout_seconds);

  const std::string name;
  const int size, rank;

 private:
  std::string path(int sender, int receiver, uint64_t number) const;

  std::vector<uint64_t> sent, received;  // The number of messages, for each peer.
  std::vector<char> echo;  // If only sizes count: the last small message that was sent.
};
