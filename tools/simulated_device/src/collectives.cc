#include "collectives.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <map>
#include <type_traits>

#include "mailbox.h"
#include "memory.h"
#include "numbers.h"
#include "streams.h"
#include "support.h"

struct C_CCLComm_st {
  std::string id;
  size_t ranks, rank;
  std::map<std::string, int64_t> sent, received;  // How many messages have taken each route.
};

namespace simulated {
namespace {

constexpr size_t kIdBytes = 64;

// Memory that goes to another rank, or that is filled from one.
struct Transfer {
  size_t peer;
  char* data;
  size_t bytes;
};
using Transfers = std::vector<Transfer>;
using Combine = std::function<void(const Transfers& incoming, const std::vector<Message>& messages)>;

// One transfer for each rank: all of the same memory, or with `consecutive` each of the next stretch.
Transfers WithEveryRank(C_CCLComm comm, const void* address, size_t bytes, bool consecutive = false) {
  Transfers transfers;
  for (size_t peer = 0; peer < comm->ranks; ++peer) {
    transfers.push_back({peer, HostAddress(address) + (consecutive ? peer * bytes : 0), bytes});
  }
  return transfers;
}

void Store(const Transfers& incoming, const std::vector<Message>& messages) {
  for (size_t i = 0; i < incoming.size(); ++i) std::copy(messages[i].begin(), messages[i].end(), incoming[i].data);
}

// In rank order, rounding after each rank as a ring does.
Combine Reduction(C_DataType dtype, C_CCLReduceOp op) {
  return [=](const Transfers& incoming, const std::vector<Message>& messages) {
    if (incoming.empty()) return;
    WithType(dtype, [&](auto* type, auto zero) {
      using Stored = std::remove_pointer_t<decltype(type)>;
      using Wide = decltype(zero);
      for (size_t i = 0; i < incoming[0].bytes / sizeof(Stored); ++i) {
        auto from = [&](size_t rank) -> Wide { return reinterpret_cast<const Stored*>(messages[rank].data())[i]; };
        Wide a = from(0);
        for (size_t rank = 1; rank < messages.size(); ++rank) {
          Wide b = from(rank);
          a = Stored(op == MAX ? std::max(a, b) : op == MIN ? std::min(a, b) : op == PRODUCT ? a * b : a + b);
        }
        reinterpret_cast<Stored*>(incoming[0].data)[i] = Stored(op == AVG ? a / Wide(messages.size()) : a);
      }
    });
  };
}

// `bytes` is what the call is said to carry: its larger buffer, which is how NCCL's own benchmarks count.
C_Status Exchange(const std::string& kind, size_t bytes, C_CCLComm comm, C_Stream stream, Transfers outgoing,
                  Transfers incoming, Combine combine = Store) {
  auto lock = Lock();
  Count("collectives." + kind);
  Count("bytes.collectives." + kind, bytes);
  // Sends and receives keep their own order, apart from that of the calls that all ranks make.
  std::string subject = kind == "send" || kind == "recv" ? "send" : kind;
  auto next = [&](std::map<std::string, int64_t>& counts, size_t from, size_t to) {
    std::string route = (subject == "send" ? "pair-" : "all-") + std::to_string(from) + "-" + std::to_string(to);
    return comm->id + "-" + route + "-" + std::to_string(counts[route]++);
  };
  std::vector<std::string> sending, receiving;
  std::vector<Access> accesses;
  for (const Transfer& each : outgoing) {
    sending.push_back(next(comm->sent, comm->rank, each.peer));
    accesses.push_back({each.data, each.bytes, false});
  }
  for (const Transfer& each : incoming) {
    receiving.push_back(next(comm->received, each.peer, comm->rank));
    accesses.push_back({each.data, each.bytes, true});
  }
  Submit(stream, kind, accesses, [=, messages = std::vector<Message>()]() mutable {
    for (size_t i = 0; i < sending.size(); ++i) Send(sending[i], subject, outgoing[i].data, outgoing[i].bytes);
    sending.clear();
    for (size_t i = messages.size(); i < incoming.size(); ++i) {
      auto message = Receive(receiving[i], subject, incoming[i].bytes);
      if (!message) return false;
      messages.push_back(std::move(*message));
    }
    combine(incoming, messages);
    return true;
  });
  return C_SUCCESS;
}

C_Status AllReduce(void* in, void* out, size_t count, C_DataType dtype, C_CCLReduceOp op, C_CCLComm comm,
                   C_Stream stream) {
  size_t bytes = Bytes(count, dtype);
  return Exchange("all_reduce", bytes, comm, stream, WithEveryRank(comm, in, bytes), WithEveryRank(comm, out, bytes),
                  Reduction(dtype, op));
}

C_Status Reduce(void* in, void* out, size_t count, C_DataType dtype, C_CCLReduceOp op, size_t root, C_CCLComm comm,
                C_Stream stream) {
  size_t bytes = Bytes(count, dtype);
  Transfers incoming = comm->rank == root ? WithEveryRank(comm, out, bytes) : Transfers();
  return Exchange("reduce", bytes, comm, stream, {{root, HostAddress(in), bytes}}, incoming, Reduction(dtype, op));
}

C_Status ReduceScatter(void* in, void* out, size_t count, C_DataType dtype, C_CCLReduceOp op, C_CCLComm comm,
                       C_Stream stream) {
  size_t bytes = Bytes(count, dtype);
  return Exchange("reduce_scatter", bytes * comm->ranks, comm, stream, WithEveryRank(comm, in, bytes, true),
                  WithEveryRank(comm, out, bytes), Reduction(dtype, op));
}

C_Status Broadcast(void* data, size_t count, C_DataType dtype, size_t root, C_CCLComm comm, C_Stream stream) {
  size_t bytes = Bytes(count, dtype);
  if (comm->rank != root) return Exchange("broadcast", bytes, comm, stream, {}, {{root, HostAddress(data), bytes}});
  Transfers outgoing = WithEveryRank(comm, data, bytes);
  outgoing.erase(outgoing.begin() + root);
  return Exchange("broadcast", bytes, comm, stream, outgoing, {});
}

C_Status AllGather(void* in, void* out, size_t count, C_DataType dtype, C_CCLComm comm, C_Stream stream) {
  size_t bytes = Bytes(count, dtype);
  return Exchange("all_gather", bytes * comm->ranks, comm, stream, WithEveryRank(comm, in, bytes),
                  WithEveryRank(comm, out, bytes, true));
}

C_Status AllToAll(const void** in, const size_t* in_counts, const C_DataType* in_dtypes, void** out,
                  const size_t* out_counts, const C_DataType* out_dtypes, size_t, size_t ranks, C_CCLComm comm,
                  C_Stream stream) {
  Transfers outgoing, incoming;
  size_t sent = 0, received = 0;
  for (size_t peer = 0; peer < ranks; ++peer) {
    outgoing.push_back({peer, HostAddress(in[peer]), Bytes(in_counts[peer], in_dtypes[peer])});
    incoming.push_back({peer, HostAddress(out[peer]), Bytes(out_counts[peer], out_dtypes[peer])});
    sent += outgoing.back().bytes;
    received += incoming.back().bytes;
  }
  return Exchange("all_to_all", std::max(sent, received), comm, stream, outgoing, incoming);
}

C_Status SendTo(void* data, size_t count, C_DataType dtype, size_t peer, C_CCLComm comm, C_Stream stream) {
  return Exchange("send", Bytes(count, dtype), comm, stream, {{peer, HostAddress(data), Bytes(count, dtype)}}, {});
}

C_Status ReceiveFrom(void* data, size_t count, C_DataType dtype, size_t peer, C_CCLComm comm, C_Stream stream) {
  return Exchange("recv", Bytes(count, dtype), comm, stream, {}, {{peer, HostAddress(data), Bytes(count, dtype)}});
}

}  // namespace

void AddCollectiveFunctions(C_DeviceInterface* device) {
  device->xccl_get_unique_id_size = [](size_t* bytes) {
    *bytes = kIdBytes;
    return C_SUCCESS;
  };
  device->xccl_get_unique_id = [](C_CCLRootId* id) {
    long long now = std::chrono::steady_clock::now().time_since_epoch().count();
    std::snprintf(static_cast<char*>(id->data), id->sz, "%d-%lld", getpid(), now);
    return C_SUCCESS;
  };
  device->xccl_comm_init_rank = [](size_t ranks, C_CCLRootId* id, size_t rank, C_CCLComm* comm) {
    *comm = new C_CCLComm_st{static_cast<char*>(id->data), ranks, rank};
    return C_SUCCESS;
  };
  device->xccl_destroy_comm = [](C_CCLComm) { return C_SUCCESS; };
  device->xccl_get_comm_name = [](C_CCLComm comm, char* name) {
    std::snprintf(name, kIdBytes, "%s", comm->id.c_str());
    return C_SUCCESS;
  };
  device->xccl_group_start = [] {
    BeginGroup();
    return C_SUCCESS;
  };
  device->xccl_group_end = [] {
    EndGroup();
    return C_SUCCESS;
  };
  device->xccl_all_reduce = AllReduce;
  device->xccl_reduce = Reduce;
  device->xccl_reduce_scatter = ReduceScatter;
  device->xccl_broadcast = Broadcast;
  device->xccl_all_gather = AllGather;
  device->xccl_all_to_all = AllToAll;
  device->xccl_send = SendTo;
  device->xccl_recv = ReceiveFrom;
}

}  // namespace simulated
