#include "streams.h"

#include <chrono>
#include <deque>
#include <thread>

#include "support.h"

struct C_Stream_st {
  struct Operation {
    simulated::Work work;  // Empty once it has finished.
    int64_t group;         // Zero outside a group.
  };

  int id;
  bool immediate;
  std::deque<Operation> queue;
  int64_t finished = 0;
  simulated::Clock clock;

  int64_t submitted() const { return finished + queue.size(); }
};

struct C_Event_st {
  C_Stream stream = nullptr;
  int64_t position = 0;
  simulated::Clock clock;
};

namespace simulated {
namespace {

using namespace std::chrono_literals;

auto& streams = *new std::vector<C_Stream>;
auto& compute_streams = *new std::map<int, C_Stream>;
auto& host_clock = *new Clock;
thread_local int current_card = 0;
int group_depth = 0;
int64_t groups = 0;
bool work_since_host_waited = false;

C_Stream NewStream(bool immediate) {
  streams.push_back(new C_Stream_st{static_cast<int>(streams.size()), immediate});
  return streams.back();
}

C_Stream OrCompute(C_Stream stream) { return stream ? stream : ComputeStream(current_card); }

// Runs the stream as far as it can without blocking. Returns whether it has reached `position`.
bool Advance(C_Stream stream, int64_t position) {
  auto& queue = stream->queue;
  while (stream->finished < position) {
    int64_t group = queue.front().group;
    for (size_t i = 0; i == 0 || (group && i < queue.size() && queue[i].group == group); ++i) {
      if (queue[i].work && queue[i].work()) queue[i].work = nullptr;
    }
    if (queue.front().work) return false;
    queue.pop_front();
    ++stream->finished;
  }
  return true;
}

void RunUntil(C_Stream stream, int64_t position) {
  auto start = std::chrono::steady_clock::now();
  while (!Advance(stream, position)) {
    auto waited = std::chrono::steady_clock::now() - start;
    if (waited > 20ms) {  // The other rank may itself be waiting for work that is queued on another stream here.
      for (C_Stream other : streams) Advance(other, other->submitted());
    }
    if (waited > 120s) Abort("a collective has waited two minutes for another rank.");
    std::this_thread::sleep_for(waited < 5ms ? 50us : 500us);
  }
}

C_Event_st Now(C_Stream stream) { return {stream, stream->submitted(), stream->clock}; }

void HostLearns(const C_Event_st& event) {
  Merge(&host_clock, event.clock);
  ForgetAccessesBefore(host_clock);
}

void HostWaits(const C_Event_st& event, bool counted = true) {
  // Paddle makes several calls for one read of a tensor. Only the first would keep the host waiting.
  if (counted && work_since_host_waited) Count("syncs");
  work_since_host_waited = false;
  if (event.stream) RunUntil(event.stream, event.position);
  HostLearns(event);
}

C_Status Query(const C_Event_st& event) {
  if (event.stream && event.stream->finished < event.position) return C_FAILED;
  HostLearns(event);
  return C_SUCCESS;
}

void Enqueue(C_Stream stream, Work work) {
  stream->queue.push_back({std::move(work), group_depth ? groups : 0});
  if (stream->immediate && !group_depth) Flush(stream);
}

}  // namespace

C_Stream ComputeStream(int card) {
  auto lock = Lock();
  if (!compute_streams.count(card)) compute_streams[card] = NewStream(true);
  return compute_streams[card];
}

void Submit(C_Stream stream, const std::string& name, const std::vector<Access>& accesses, Work work) {
  auto lock = Lock();
  stream = OrCompute(stream);
  Merge(&stream->clock, host_clock);
  ++stream->clock[stream->id];
  CheckForRaces(stream->id, stream->clock, name, accesses);
  work_since_host_waited = true;
  Enqueue(stream, std::move(work));
}

void Flush(C_Stream stream) {
  auto lock = Lock();
  RunUntil(OrCompute(stream), OrCompute(stream)->submitted());
}

void Synchronize(C_Stream stream, bool counted) {
  auto lock = Lock();
  HostWaits(Now(OrCompute(stream)), counted);
}

void BeginGroup() {
  auto lock = Lock();
  if (group_depth++ == 0) ++groups;
}

void EndGroup() {
  auto lock = Lock();
  if (--group_depth) return;
  for (const auto& [card, stream] : compute_streams) Flush(stream);
}

extern "C" int simulated_device_current_card() { return current_card; }

extern "C" void simulated_device_flush(C_Stream stream) { Flush(stream); }

void AddStreamFunctions(C_DeviceInterface* device) {
  device->set_device = [](C_Device card) {
    current_card = card->id;
    return C_SUCCESS;
  };
  device->get_device = [](C_Device card) {
    card->id = current_card;
    return C_SUCCESS;
  };
  device->create_stream = [](C_Device card, C_Stream* stream) {
    auto lock = Lock();
    static auto& made = *new std::map<int, int>;
    *stream = made[card->id]++ ? NewStream(false) : ComputeStream(card->id);
    return C_SUCCESS;
  };
  device->destroy_stream = [](C_Device, C_Stream) { return C_SUCCESS; };  // Events may still point to it.
  device->create_event = [](C_Device, C_Event* event) {
    *event = new C_Event_st;
    return C_SUCCESS;
  };
  device->destroy_event = [](C_Device, C_Event event) {
    delete event;
    return C_SUCCESS;
  };
  device->record_event = [](C_Device, C_Stream stream, C_Event event) {
    auto lock = Lock();
    *event = Now(OrCompute(stream));
    return C_SUCCESS;
  };
  device->stream_wait_event = [](C_Device, C_Stream stream, C_Event event) {
    auto lock = Lock();
    Merge(&OrCompute(stream)->clock, event->clock);
    if (event->stream && event->stream != OrCompute(stream)) {
      Enqueue(OrCompute(stream), [other = event->stream, at = event->position] { return Advance(other, at); });
    }
    return C_SUCCESS;
  };
  device->query_event = [](C_Device, C_Event event) {
    auto lock = Lock();
    return Query(*event);
  };
  device->query_stream = [](C_Device, C_Stream stream) {
    auto lock = Lock();
    return Query(Now(OrCompute(stream)));
  };
  device->synchronize_event = [](C_Device, C_Event event) {
    auto lock = Lock();
    HostWaits(*event);
    return C_SUCCESS;
  };
  device->synchronize_stream = [](C_Device, C_Stream stream) {
    Synchronize(stream);
    return C_SUCCESS;
  };
  device->synchronize_device = [](C_Device) {
    auto lock = Lock();
    for (C_Stream stream : streams) Synchronize(stream);
    return C_SUCCESS;
  };
}

}  // namespace simulated
