// Streams, events and waits. The device is as late as it may be: it has done only what the host has waited for.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>
#include <list>
#include <unordered_map>

#include "backend.h"

namespace sim {
namespace {

// A vector clock: how far into each stream's queue a moment lies.
struct Clock {
  std::unordered_map<c10::Stream, uint64_t> counts;

  bool covers(Position position) const {
    const auto found = counts.find(position.stream);
    return found != counts.end() && found->second >= position.count;
  }

  void merge(const Clock& other) {
    for (const auto& [stream, count] : other.counts) {
      counts[stream] = std::max(counts[stream], count);
    }
  }
};

struct Queue {
  Clock end;
  int polls = 0;
};

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point time;
  int polls = 0;
};

struct Download {
  Position position;
  at::Tensor destination, data;
};

// Polling has to end, but a look once a step must not stand in for a wait that is missing.
constexpr int kPollsUntilDone = 100;
enum SyncDebugMode { kDefault, kWarn, kError };

// Never destroyed, because torch's own static objects use the device while the process exits.
auto& queues = *new std::unordered_map<c10::Stream, Queue>;
auto& downloads = *new std::list<Download>;
auto& completed = *new Clock;
std::atomic<int64_t> sync_debug_mode = kDefault;
std::atomic<c10::StreamId> last_stream_id = 0;
thread_local std::array<c10::StreamId, 128> current_stream_ids{};

c10::Stream make_stream(c10::DeviceIndex index, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(kSim, resolve(index)), id);
}

Clock end_of(c10::Stream stream) {
  const auto lock = lock_state();
  return queues[stream].end;
}

void complete(const Clock& clock) {
  std::list<Download> delivered;  // outlives the lock
  const auto lock = lock_state();
  completed.merge(clock);
  for (auto next = downloads.begin(); next != downloads.end();) {
    const auto download = next++;
    if (completed.covers(download->position)) {
      at::native::copy_(download->destination, download->data);
      delivered.splice(delivered.end(), downloads, download);
    }
  }
}

bool poll(const Clock& clock, int& polls) {
  {
    const auto lock = lock_state();
    const auto is_due = [&](const Download& download) { return clock.covers(download.position); };
    if (std::any_of(downloads.begin(), downloads.end(), is_due) && ++polls < kPollsUntilDone) {
      return false;
    }
    polls = 0;
  }
  complete(clock);
  return true;
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kSim; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  c10::Device getDevice() const override { return {kSim, current_device()}; }
  void setDevice(c10::Device device) const override { set_device(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { set_device(device.index()); }
  c10::Device exchangeDevice(c10::Device device) const override {
    const auto before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device.index()); }
  c10::Stream getDefaultStream(c10::Device device) const override { return make_stream(device.index(), 0); }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return make_stream(device.index(), ++last_stream_id);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return make_stream(stream.device_index(), std::exchange(current_stream_ids[stream.device_index()], stream.id()));
  }
  bool queryStream(const c10::Stream& stream) const override {
    auto lock = lock_state();
    int& polls = queues[stream].polls;
    lock.unlock();
    return poll(end_of(stream), polls);
  }
  // CUDA's sync debug mode objects to this wait, though not to an event's or the whole device's.
  void synchronizeStream(const c10::Stream& stream) const override { wait_for(stream, "Stream.synchronize"); }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    Clock everything;
    auto lock = lock_state();
    for (const auto& [stream, queue] : queues) {
      if (stream.device_index() == resolve(index)) {
        everything.merge(queue.end);
      }
    }
    lock.unlock();
    complete(everything);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index, c10::EventFlag) const override {
    TORCH_CHECK(index < 0 || index == stream.device_index(), "The event's device is not that of the stream.");
    *event = *event ? *event : new Event;
    *static_cast<Event*>(*event) = {end_of(stream), std::chrono::steady_clock::now()};
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) {
      const auto lock = lock_state();
      queues[stream].end.merge(static_cast<Event*>(event)->clock);
    }
  }
  bool queryEvent(void* event) const override {
    return !event || poll(static_cast<Event*>(event)->clock, static_cast<Event*>(event)->polls);
  }
  void synchronizeEvent(void* event) const override {
    if (event) {
      complete(static_cast<Event*>(event)->clock);
    }
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    const auto elapsed = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace

c10::Stream current_stream(c10::DeviceIndex index) { return make_stream(index, current_stream_ids[resolve(index)]); }

Position enqueue(c10::Stream stream) {
  const auto lock = lock_state();
  return {stream, ++queues[stream].end.counts[stream]};
}

bool runs_after(c10::Stream stream, Position position) {
  const auto lock = lock_state();
  return completed.covers(position) || queues[stream].end.covers(position);
}

void wait_for(c10::Stream stream, std::string_view cause) {
  TORCH_CHECK(sync_debug_mode != kError, "called a synchronizing sim operation: ", cause);
  if (sync_debug_mode == kWarn) {
    TORCH_WARN("called a synchronizing sim operation: ", cause);
  }
  complete(end_of(stream));
}

void deliver_later(c10::Stream stream, const at::Tensor& destination, at::Tensor data) {
  // A view of our own, because the caller may give its tensor another shape or storage meanwhile.
  Download download{enqueue(stream), destination.tensor_data(), std::move(data)};
  const auto lock = lock_state();
  downloads.push_back(std::move(download));
}

at::Tensor as_seen_by(c10::Stream stream, const at::Tensor& tensor) {
  std::vector<Download> ahead;
  auto lock = lock_state();
  for (const auto& download : downloads) {
    if (download.destination.is_alias_of(tensor) && queues[stream].end.covers(download.position)) {
      ahead.push_back(download);
    }
  }
  lock.unlock();
  if (ahead.empty()) {
    return tensor;
  }
  const auto memory = at::empty({0}, at::kByte).set_(tensor.storage()).clone().storage();
  const auto in_memory = [&](const at::Tensor& view) {
    return at::empty({0}, view.options()).set_(memory, view.storage_offset(), view.sizes(), view.strides());
  };
  for (const auto& download : ahead) {
    in_memory(download.destination).copy_(download.data);
  }
  return in_memory(tensor);
}

TORCH_LIBRARY_FRAGMENT(sim, library) {
  library.def("set_sync_debug_mode", [](int64_t mode) { sync_debug_mode = mode; });
  library.def("get_sync_debug_mode", [] { return sync_debug_mode.load(); });
}

}  // namespace sim
