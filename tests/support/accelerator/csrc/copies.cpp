// Copies between the host and the devices.
#include <ATen/ExpandUtils.h>

#include <limits>

#include "backend.h"

namespace sim {
namespace {

void download(const at::Tensor& source, const at::Tensor& destination, bool non_blocking) {
  const auto stream = current_stream(source.device().index());
  if (!non_blocking) {
    wait_for(stream, "a blocking copy to the host");
    destination.copy_(host_view(source));
    return;
  }
  auto data = host_view(source).clone();
  const bool has_nan = destination.is_floating_point() || destination.is_complex();
  destination.fill_(has_nan ? std::numeric_limits<double>::quiet_NaN() : 127);
  deliver_later(stream, destination, std::move(data));
}

void upload(const at::Tensor& source, const at::Tensor& destination, bool non_blocking) {
  const auto stream = current_stream(destination.device().index());
  if (!non_blocking) {
    wait_for(stream, "a blocking copy to the device");
  }
  host_view(destination).copy_(as_seen_by(stream, source));
  if (non_blocking) {
    note_upload(destination, enqueue(stream));
  }
}

at::Tensor copy_from(const at::Tensor& source, const at::Tensor& destination, bool non_blocking) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  TORCH_CHECK(at::is_expandable_to(source.sizes(), destination.sizes()), "Cannot copy a tensor of shape ",
              source.sizes(), " into one of shape ", destination.sizes());
  if (destination.numel() == 0) {
    return destination;
  }
  if (destination.is_cpu()) {
    download(source, destination, non_blocking);
  } else if (source.is_cpu()) {
    upload(source, destination, non_blocking);
  } else {
    host_view(destination).copy_(host_view(source));
  }
  return destination;
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) { library.impl("_copy_from", copy_from); }

// torch resolves a lazy conjugate or negation by a copy, which would recur for ever. The CPU's copy does it here.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

}  // namespace sim
