// What the parts of the simulated accelerator ask of each other.
//
// Its memory is the host's, and an operation runs at once, on the CPU's kernel. What is simulated is the rules: where a
// tensor lies, when the host waits, and what it may read before it has waited.
#pragma once

#include <ATen/ATen.h>
#include <torch/library.h>

#include <mutex>
#include <optional>
#include <string_view>

namespace sim {

constexpr auto kSim = c10::DeviceType::PrivateUse1;

// devices.cpp

c10::DeviceIndex device_count();
c10::DeviceIndex current_device();
void set_device(c10::DeviceIndex index);
// The index itself, or the current device's for -1. Raises if there is no such device.
c10::DeviceIndex resolve(c10::DeviceIndex index);
// Guards all shared state. Free no tensor while holding it: that can need the GIL, or this lock.
std::unique_lock<std::mutex> lock_state();

// streams.cpp

// A place in a stream's queue.
struct Position {
  c10::Stream stream;
  uint64_t count;
};

c10::Stream current_stream(c10::DeviceIndex index);
Position enqueue(c10::Stream stream);
// Whether work that `stream` is given now runs after `position`.
bool runs_after(c10::Stream stream, Position position);
// The host waits for a stream, and sync debug mode says so. `cause` names what made it wait.
void wait_for(c10::Stream stream, std::string_view cause);
// Writes `data` into the CPU tensor `destination` at the first wait that covers the stream's work so far.
void deliver_later(c10::Stream stream, const at::Tensor& destination, at::Tensor data);
// A CPU tensor as `stream` would find it, after the copies into it that are ahead in the queue.
at::Tensor as_seen_by(c10::Stream stream, const at::Tensor& tensor);

// memory.cpp

at::Tensor allocate_like(const at::Tensor& host, c10::Device device);
// A CPU tensor on the same memory. Raises if the current stream could overtake that memory's upload.
at::Tensor host_view(const at::Tensor& tensor);
void note_upload(const at::Tensor& tensor, Position position);
c10::Allocator* pinned_allocator();
bool is_pinned(const void* data);

// generators.cpp

const at::Generator& default_generator(c10::DeviceIndex index);
at::Generator new_generator(c10::DeviceIndex index);
// The CPU generator that does the drawing for one of this device.
at::Generator engine_of(const at::Generator& generator);

// rules.cpp

// The device that an operation runs on. Raises where CUDA would refuse its arguments.
c10::Device check_arguments(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments);
// Whether CUDA's kernel makes the host wait.
bool makes_host_wait(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

// `value` with each tensor in it, also in a list, replaced by `function(tensor)`.
template <typename Function>
c10::IValue map_tensors(const c10::IValue& value, const Function& function) {
  if (value.isTensor()) {
    return value.toTensor().defined() ? c10::IValue(function(value.toTensor())) : value;
  }
  if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      list.set(i, map_tensors(list.get(i), function));
    }
    return list;
  }
  return value;
}

inline std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  std::vector<at::Tensor> found;
  map_tensors(value, [&](const at::Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

}  // namespace sim
