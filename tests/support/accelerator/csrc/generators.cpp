// Random number generators: one for each device, apart from the CPU's.
#include <ATen/CPUGeneratorImpl.h>

#include "backend.h"

namespace sim {
namespace {

// A GPU draws other numbers from a seed than the CPU does, so a test must not come to count on their being equal.
constexpr uint64_t kSeedMask = 0x5DEECE66D;

struct GeneratorImpl final : c10::GeneratorImpl {
  at::Generator engine = at::detail::createCPUGenerator(c10::default_rng_seed_val ^ kSeedMask);

  explicit GeneratorImpl(c10::DeviceIndex index)
      : c10::GeneratorImpl({kSim, index}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override { engine.set_current_seed(seed ^ kSeedMask); }
  uint64_t current_seed() const override { return engine.current_seed() ^ kSeedMask; }
  uint64_t seed() override { return engine.seed() ^ kSeedMask; }
  void set_offset(uint64_t offset) override { TORCH_CHECK(offset == 0, "A sim generator cannot skip ahead."); }
  uint64_t get_offset() const override { return 0; }  // pickling asks; the state says it all
  void set_state(const c10::TensorImpl& state) override { engine.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return engine.getIntrusivePtr()->get_state(); }

  GeneratorImpl* clone_impl() const override {
    auto* clone = new GeneratorImpl(device().index());
    clone->engine = engine.clone();
    return clone;
  }
};

}  // namespace

at::Generator new_generator(c10::DeviceIndex index) { return at::make_generator<GeneratorImpl>(resolve(index)); }

const at::Generator& default_generator(c10::DeviceIndex index) {
  static const auto* const generators = [] {
    auto* made = new std::vector<at::Generator>;
    for (c10::DeviceIndex device = 0; device < device_count(); ++device) {
      made->push_back(new_generator(device));
    }
    return made;
  }();
  return (*generators)[resolve(index)];
}

at::Generator engine_of(const at::Generator& generator) {
  TORCH_CHECK(generator.device().type() == kSim, "Expected a 'sim' device type for generator but found '",
              generator.device().type(), "'");
  return generator.get<GeneratorImpl>()->engine;
}

TORCH_LIBRARY_FRAGMENT(sim, library) {
  library.def("default_generator", [](int64_t index) -> at::Generator { return default_generator(index); });
}

}  // namespace sim
