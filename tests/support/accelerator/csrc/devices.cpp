// The devices, and the hooks through which torch finds an accelerator.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/Resize.h>
#include <pthread.h>

#include "backend.h"

namespace sim {
namespace {

c10::DeviceIndex devices = 0;
thread_local c10::DeviceIndex selected = 0;
std::mutex state_mutex;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return devices > 0; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return devices; }
  c10::DeviceIndex getCurrentDevice() const override { return selected; }
  void setCurrentDevice(c10::DeviceIndex index) const override { set_device(index); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    return std::exchange(selected, resolve(index));
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override { return exchangeDevice(index); }

  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    const c10::DeviceGuard guard(storage.device());
    at::native::resize_bytes_cpu(storage.unsafeGetStorageImpl(), bytes);  // it uses the storage's own allocator
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override { return default_generator(index); }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override { return new_generator(index); }
};

void start(int64_t count) {
  devices = static_cast<c10::DeviceIndex>(count);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  // Or a loader's worker could be forked while the pinning thread holds the lock, and never get it.
  pthread_atfork([] { state_mutex.lock(); }, [] { state_mutex.unlock(); }, [] { state_mutex.unlock(); });
}

}  // namespace

c10::DeviceIndex device_count() { return devices; }

c10::DeviceIndex current_device() { return selected; }

void set_device(c10::DeviceIndex index) { selected = resolve(index); }

c10::DeviceIndex resolve(c10::DeviceIndex index) {
  index = index < 0 ? selected : index;
  TORCH_CHECK(index < devices, "sim error: invalid device ordinal ", int{index}, ", with ", int{devices}, " device(s)");
  return index;
}

std::unique_lock<std::mutex> lock_state() { return std::unique_lock(state_mutex); }

TORCH_LIBRARY_FRAGMENT(sim, library) {
  library.def("start", start);
  library.def("device_count", [] { return int64_t{devices}; });
}

}  // namespace sim
