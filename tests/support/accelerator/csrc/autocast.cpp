// Autocast, for the operations that torch lists for CUDA. Boxed, because its templates would double the build's time.
#include <ATen/autocast_mode.h>

#include "backend.h"

namespace sim {
namespace {

using at::autocast::CastPolicy;

at::ScalarType widest_type(c10::ArrayRef<c10::IValue> arguments) {
  auto widest = at::autocast::get_autocast_dtype(kSim);
  for (const auto& argument : arguments) {
    for (const auto& tensor : tensors_in(argument)) {
      widest = at::autocast::prioritize(widest, tensor, kSim);
    }
  }
  return widest;
}

template <CastPolicy policy>
void run_cast(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
  auto arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  if (policy == CastPolicy::fp32_set_opt_dtype) {
    auto& dtype = arguments[op.schema().argumentIndexWithName("dtype").value()];
    if (dtype.isNone() && at::autocast::is_eligible(arguments[0].toTensor(), kSim)) {
      dtype = at::kFloat;
    }
  } else {
    const auto type = policy == CastPolicy::fp32      ? at::kFloat
                      : policy == CastPolicy::promote ? widest_type(arguments)
                                                      : at::autocast::get_autocast_dtype(kSim);
    const auto cast = [&](const at::Tensor& tensor) { return at::autocast::cached_cast(type, tensor, kSim); };
    for (auto& argument : arguments) {
      argument = map_tensors(argument, cast);
    }
  }
  stack->insert(stack->end(), arguments.begin(), arguments.end());
  op.callBoxed(stack);
}

void refuse_to_cast(const c10::OperatorHandle& op, torch::jit::Stack*) {
  TORCH_CHECK(false, op.schema().name(), " is unsafe to autocast. Use binary_cross_entropy_with_logits.");
}

template <CastPolicy policy>
void register_casts(torch::Library& library, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_cast<policy>>());
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }

#define SIM_NAME(name, ...) #name __VA_OPT__("." #__VA_ARGS__),

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
  register_casts<CastPolicy::lower_precision_fp>(library, {AT_FORALL_LOWER_PRECISION_FP(SIM_NAME)});
  register_casts<CastPolicy::fp32>(library, {AT_FORALL_FP32(SIM_NAME)});
  register_casts<CastPolicy::fp32_set_opt_dtype>(library, {AT_FORALL_FP32_SET_OPT_DTYPE(SIM_NAME)});
  register_casts<CastPolicy::promote>(library, {AT_FORALL_PROMOTE(SIM_NAME)});
  library.impl("binary_cross_entropy", torch::CppFunction::makeFromBoxedFunction<refuse_to_cast>());
}

}  // namespace sim
