// HCCL's communicators and collectives. Each call ends before it returns, but counts as work on its stream.
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <functional>

#include "mail.h"
#include "reduce.h"

namespace {

constexpr int NOT_SUPPORTED = 5;  // HcclResult
constexpr size_t ROOT_INFO_BYTES = 4108;

// One rank's part in one HCCL function.
class Call {
 public:
  Call(const char* function, Dtype dtype, Mail* mail, Stream stream)
      : mail(*mail), dtype(dtype), stream(stream), name(function), what(with_place(name)) {
    if (dtype >= DTYPE_COUNT) refuse("dtype " + std::to_string(dtype));
    name += std::string(" in ") + DTYPE_NAMES[dtype];
  }

  // Counts and offsets are in elements.
  void send(int peer, const char* buffer, uint64_t count, uint64_t offset = 0) {
    access(stream, buffer + bytes(offset), bytes(count), Access::read, what);
    mail.send(peer, name, buffer + bytes(offset), bytes(count));
  }

  void receive(int peer, char* buffer, uint64_t count, uint64_t offset = 0) {
    access(stream, buffer + bytes(offset), bytes(count), Access::write, what);
    mail.receive(peer, name, buffer + bytes(offset), bytes(count), timeout());
  }

  // Reduces in the order of the ranks, so all of them get the same bits.
  void receive_reduced(char* total, uint64_t count, Reduction reduction) {
    if (!can_reduce(dtype, reduction)) refuse(std::string("this reduction of ") + DTYPE_NAMES[dtype]);
    receive(0, total, count);
    if (sizes_only()) return;
    std::vector<char> part(bytes(count));
    for (int peer = 1; peer < mail.size; peer++) {
      mail.receive(peer, name, part.data(), part.size(), timeout());
      reduce(total, part.data(), count, dtype, reduction);
    }
  }

 private:
  size_t bytes(uint64_t count) const { return count * ITEM_SIZES[dtype]; }

  static long timeout() { return setting("HCCL_EXEC_TIMEOUT", 1836); }

  void refuse(const std::string& lacking) const {
    report("HCCL dtype", "HCCL lacks " + lacking + ": " + what);
    throw HcclError{NOT_SUPPORTED};
  }

  Mail& mail;
  Dtype dtype;
  Stream stream;
  std::string name, what;
};

int result_of(const std::function<void()>& work) {
  try {
    work();
    return OK;
  } catch (HcclError error) {
    return error.result;
  }
}

// Sends and receives that start together. All sends go first, so two ranks cannot wait for each other.
struct Transfer {
  bool receives;
  char* buffer;
  uint64_t count;
  Dtype dtype;
  int peer;
  Mail* mail;
  Stream stream;
};
thread_local std::vector<Transfer> batch;
thread_local int open_groups = 0;

int run_batch_unless_grouped() {
  if (open_groups) return OK;
  std::vector<Transfer> transfers = std::move(batch);
  batch.clear();
  return result_of([&] {
    for (const Transfer& x : transfers) {
      if (!x.receives) Call("Send", x.dtype, x.mail, x.stream).send(x.peer, x.buffer, x.count);
    }
    for (const Transfer& x : transfers) {
      if (x.receives) Call("Send", x.dtype, x.mail, x.stream).receive(x.peer, x.buffer, x.count);
    }
  });
}

}  // namespace

extern "C" {

// Communicators. The root info is a name, which torch_npu hands to the other ranks through its store.

int HcclGetRootInfo(char* info) {
  static std::atomic<int> made{0};
  memset(info, 0, ROOT_INFO_BYTES);
  snprintf(info, ROOT_INFO_BYTES, "group-%d-%d", getpid(), made++);
  return OK;
}

int HcclCommInitRootInfo(uint32_t size, const char* info, uint32_t rank, Mail** communicator) {
  Mail* mail = *communicator = new Mail(info, size, rank);
  return result_of([&] {  // Linking needs every rank.
    long timeout = setting("HCCL_CONNECT_TIMEOUT", 120);
    for (int peer = 0; peer < mail->size; peer++) mail->send(peer, "linking", "", 0);
    for (int peer = 0; peer < mail->size; peer++) mail->receive(peer, "linking", mail, 0, timeout);
  });
}

int HcclCommInitRootInfoConfig(uint32_t size, const char* info, uint32_t rank, void*, Mail** communicator) {
  return HcclCommInitRootInfo(size, info, rank, communicator);
}

int HcclCommDestroy(Mail* mail) {
  delete mail;
  return OK;
}

int HcclGetCommName(Mail* mail, char* name) {
  strcpy(name, mail->name.c_str());
  return OK;
}

int HcclGetCommAsyncError(Mail*, int* error) {
  *error = OK;
  return OK;
}

int HcclSetConfig(int, int) { return OK; }

// How many fields of HcclCommConfig this HCCL knows.
uint32_t HcclGetCommConfigCapability() { return 12; }

// Collectives.

int HcclAllReduce(char* in, char* out, uint64_t count, Dtype dtype, Reduction reduction, Mail* mail, Stream stream) {
  return result_of([&] {
    Call call("AllReduce", dtype, mail, stream);
    for (int peer = 0; peer < mail->size; peer++) call.send(peer, in, count);
    call.receive_reduced(out, count, reduction);
  });
}

int HcclReduce(char* in, char* out, uint64_t count, Dtype dtype, Reduction reduction, int root, Mail* mail,
               Stream stream) {
  return result_of([&] {
    Call call("Reduce", dtype, mail, stream);
    call.send(root, in, count);
    if (mail->rank == root) call.receive_reduced(out, count, reduction);
  });
}

int HcclReduceScatter(char* in, char* out, uint64_t count, Dtype dtype, Reduction reduction, Mail* mail,
                      Stream stream) {
  return result_of([&] {
    Call call("ReduceScatter", dtype, mail, stream);
    for (int peer = 0; peer < mail->size; peer++) call.send(peer, in, count, peer * count);
    call.receive_reduced(out, count, reduction);
  });
}

int HcclAllGather(char* in, char* out, uint64_t count, Dtype dtype, Mail* mail, Stream stream) {
  return result_of([&] {
    Call call("AllGather", dtype, mail, stream);
    for (int peer = 0; peer < mail->size; peer++) call.send(peer, in, count);
    for (int peer = 0; peer < mail->size; peer++) call.receive(peer, out, count, peer * count);
  });
}

int HcclBroadcast(char* buffer, uint64_t count, Dtype dtype, int root, Mail* mail, Stream stream) {
  return result_of([&] {
    Call call("Broadcast", dtype, mail, stream);
    if (mail->rank != root) return call.receive(root, buffer, count);
    for (int peer = 0; peer < mail->size; peer++) {
      if (peer != root) call.send(peer, buffer, count);
    }
  });
}

int HcclScatter(char* in, char* out, uint64_t count, Dtype dtype, int root, Mail* mail, Stream stream) {
  return result_of([&] {
    Call call("Scatter", dtype, mail, stream);
    for (int peer = 0; mail->rank == root && peer < mail->size; peer++) call.send(peer, in, count, peer * count);
    call.receive(root, out, count);
  });
}

int HcclAlltoAll(char* in, uint64_t count, Dtype dtype, char* out, uint64_t, Dtype, Mail* mail, Stream stream) {
  return result_of([&] {
    Call call("AlltoAll", dtype, mail, stream);
    for (int peer = 0; peer < mail->size; peer++) call.send(peer, in, count, peer * count);
    for (int peer = 0; peer < mail->size; peer++) call.receive(peer, out, count, peer * count);
  });
}

int HcclAlltoAllV(char* in, const uint64_t* in_counts, const uint64_t* in_offsets, Dtype dtype, char* out,
                  const uint64_t* out_counts, const uint64_t* out_offsets, Dtype, Mail* mail, Stream stream) {
  return result_of([&] {
    Call call("AlltoAllV", dtype, mail, stream);
    for (int peer = 0; peer < mail->size; peer++) call.send(peer, in, in_counts[peer], in_offsets[peer]);
    for (int peer = 0; peer < mail->size; peer++) call.receive(peer, out, out_counts[peer], out_offsets[peer]);
  });
}

int HcclAllGatherV(char* in, uint64_t count, char* out, const uint64_t* counts, const uint64_t* offsets, Dtype dtype,
                   Mail* mail, Stream stream) {
  return result_of([&] {
    Call call("AllGatherV", dtype, mail, stream);
    for (int peer = 0; peer < mail->size; peer++) call.send(peer, in, count);
    for (int peer = 0; peer < mail->size; peer++) call.receive(peer, out, counts[peer], offsets[peer]);
  });
}

// Transfers between two ranks.

int HcclSend(char* buffer, uint64_t count, Dtype dtype, int peer, Mail* mail, Stream stream) {
  batch.push_back({false, buffer, count, dtype, peer, mail, stream});
  return run_batch_unless_grouped();
}

int HcclRecv(char* buffer, uint64_t count, Dtype dtype, int peer, Mail* mail, Stream stream) {
  batch.push_back({true, buffer, count, dtype, peer, mail, stream});
  return run_batch_unless_grouped();
}

struct HcclSendRecvItem {
  int receives;
  char* buffer;
  uint64_t count;
  Dtype dtype;
  int peer;
};

int HcclBatchSendRecv(const HcclSendRecvItem* items, uint32_t count, Mail* mail, Stream stream) {
  for (auto* x = items; x < items + count; x++) {
    batch.push_back({bool(x->receives), x->buffer, x->count, x->dtype, x->peer, mail, stream});
  }
  return run_batch_unless_grouped();
}

int HcclGroupStart() {
  open_groups++;
  return OK;
}

int HcclGroupEnd() {
  open_groups--;
  return run_batch_unless_grouped();
}
}
