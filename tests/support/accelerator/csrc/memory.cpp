// The devices' memory with its limit, and the host's pinned memory.
#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>
#include <map>

#include "backend.h"

namespace sim {
namespace {

constexpr int64_t kGranularity = 512;  // that of CUDA's allocator
constexpr double kMiB = 1 << 20;

struct Usage {
  c10::CachingAllocator::Stat bytes;
  double fraction = 1;
};

struct Block {
  void* data;
  int64_t bytes;
  c10::DeviceIndex device;
  std::optional<Position> upload;
};

int64_t total_memory = 0;
std::array<Usage, 128> usages;
// From the start of each block to its end. Never deleted, because tensors are still freed while the process exits.
auto& pinned_blocks = *new std::map<const void*, const void*>;

void free_block(void* context) {
  const std::unique_ptr<Block> block(static_cast<Block*>(context));
  c10::free_cpu(block->data);
  const auto lock = lock_state();
  usages[block->device].bytes.decrease(block->bytes);
}

void reserve(c10::DeviceIndex device, int64_t bytes) {
  const auto lock = lock_state();
  auto& usage = usages[device];
  const double allowed = usage.fraction * total_memory;
  TORCH_CHECK_WITH(OutOfMemoryError, usage.bytes.current + bytes <= allowed, "sim out of memory. Tried to allocate ",
                   bytes / kMiB, " MiB. Device ", int{device}, " allows ", allowed / kMiB, " MiB, of which ",
                   usage.bytes.current / kMiB, " MiB are allocated.");
  usage.bytes.increase(bytes);
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    const auto device = resolve(-1);
    const int64_t bytes = (size + kGranularity - 1) / kGranularity * kGranularity;
    reserve(device, bytes);
    void* data = bytes ? std::memset(c10::alloc_cpu(bytes), 0xFF, bytes) : nullptr;  // NaN, so a stray read shows
    return {data, new Block{data, bytes, device}, free_block, {kSim, device}};
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
  bool initialized() override { return true; }

  // Nothing is cached, and no freed memory is still in use by a stream.
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    const auto lock = lock_state();
    c10::CachingDeviceAllocator::DeviceStats stats;
    const auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    stats.allocated_bytes[all] = stats.reserved_bytes[all] = stats.active_bytes[all] = usages[resolve(device)].bytes;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex device) override {
    const auto lock = lock_state();
    usages[resolve(device)].bytes.reset_accumulated();
  }
  void resetPeakStats(c10::DeviceIndex device) override {
    const auto lock = lock_state();
    usages[resolve(device)].bytes.reset_peak();
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    const auto lock = lock_state();
    return {total_memory - usages[resolve(device)].bytes.current, total_memory};
  }
};

void free_pinned(void* data) {
  const auto lock = lock_state();
  pinned_blocks.erase(data);
  c10::free_cpu(data);
}

struct PinnedAllocator final : at::HostAllocator {
  c10::DataPtr allocate(size_t size) override {
    void* data = c10::alloc_cpu(std::max<size_t>(size, 1));
    const auto lock = lock_state();
    pinned_blocks[data] = static_cast<char*>(data) + std::max<size_t>(size, 1);
    return {data, data, free_pinned, at::kCPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }

  // Nothing is cached or counted, and a copy that is under way holds on to its own tensor.
  bool record_event(void* data, void*, c10::Stream) override { return is_pinned(data); }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};

auto* const device_allocator = new DeviceAllocator;
auto* const host_allocator = new PinnedAllocator;
REGISTER_ALLOCATOR(kSim, device_allocator);
REGISTER_HOST_ALLOCATOR(kSim, host_allocator);

Block* block_of(const at::Tensor& tensor) { return tensor.storage().data_ptr().cast_context<Block>(free_block); }

// A tensor on `storage` that reads it as `model` reads its own.
at::Tensor view_like(const at::Tensor& model, c10::Storage storage, c10::DispatchKey key) {
  auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), model.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  view._set_conj(model.is_conj());
  view._set_neg(model.is_neg());
  return view;
}

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                 std::optional<at::Device> device, std::optional<bool> pin, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  const c10::OptionalDeviceGuard guard(device);
  const c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
  return at::detail::empty_generic(size, device_allocator, keys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  const c10::OptionalDeviceGuard guard(device);
  const c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
  return at::detail::empty_strided_generic(size, stride, device_allocator, keys, c10::dtype_or_default(dtype));
}

void record_stream(at::Tensor& tensor, c10::Stream stream) {
  TORCH_CHECK(stream.device_type() == kSim, "record_stream needs a sim stream, not one of ", stream.device());
  device_allocator->recordStream(tensor.storage().data_ptr(), stream);
}

}  // namespace

at::Tensor allocate_like(const at::Tensor& host, c10::Device device) {
  const c10::DeviceGuard guard(device);
  const auto bytes = host.storage().nbytes();
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, device_allocator, /*resizable=*/true);
  if (bytes) {
    std::memcpy(storage.mutable_data(), host.storage().data(), bytes);
  }
  return view_like(host, std::move(storage), c10::DispatchKey::PrivateUse1);
}

at::Tensor host_view(const at::Tensor& tensor) {
  if (tensor.is_cpu()) {
    return tensor;
  }
  const auto* block = block_of(tensor);
  TORCH_CHECK(!block || !block->upload || runs_after(current_stream(block->device), *block->upload),
              "A tensor is used while another stream may still be copying it to the device. Call wait_stream first.");
  const auto& storage = tensor.storage();
  const auto release = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  c10::DataPtr data(storage.mutable_data(), new c10::Storage(storage), release, at::kCPU);
  // Resizable, because kernels resize their `out` arguments.
  c10::Storage borrowed(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(data), c10::GetCPUAllocator(),
                        /*resizable=*/true);
  return view_like(tensor, std::move(borrowed), c10::DispatchKey::CPU);
}

void note_upload(const at::Tensor& tensor, Position position) {
  if (auto* block = block_of(tensor)) {
    block->upload = position;
  }
}

c10::Allocator* pinned_allocator() { return host_allocator; }

// As for CUDA, any address inside a pinned block counts.
bool is_pinned(const void* data) {
  const auto lock = lock_state();
  const auto after = pinned_blocks.upper_bound(data);
  return after != pinned_blocks.begin() && data < std::prev(after)->second;
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("record_stream", record_stream);
}

TORCH_LIBRARY_FRAGMENT(sim, library) {
  library.def("host_view(Tensor(a) tensor) -> Tensor(a)", host_view);
  library.def("set_total_memory", [](int64_t bytes) { total_memory = bytes; });
  library.def("set_memory_fraction", [](double fraction, int64_t device) {
    const auto lock = lock_state();
    usages[resolve(device)].fraction = fraction;
  });
}

}  // namespace sim
