// DDP warns on stderr of a device that has no timer for its statistics.
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "backend.h"

namespace c10d {
namespace {

struct SimTimer final : Timer {
  explicit SimTimer(c10::Device) {}

  std::optional<int64_t> measureDifference(Event start, Event end) override {
    const auto from = getTimestamp(start), to = getTimestamp(end);
    return from && to && *from <= *to ? std::optional(*to - *from) : std::nullopt;
  }
};

C10_REGISTER_TYPED_CLASS(TimerRegistry, sim::kSim, SimTimer)

}  // namespace
}  // namespace c10d
