// Every operation, by the CPU's kernel on views of the device's memory.
#include <ATen/core/dispatch/Dispatcher.h>

#include "backend.h"

namespace sim {
namespace {

const c10::DispatchKeySet kCpuKernel(c10::DispatchKey::CPU);

// The CPU views of one call's tensors.
class HostViews {
 public:
  at::Tensor of(const at::Tensor& tensor) {
    for (const auto& [original, view] : pairs_) {
      if (original.is_same(tensor)) {  // kernels tell by identity that they work in place
        return view;
      }
    }
    return pairs_.emplace_back(tensor, host_view(tensor)).second;
  }

  // A kernel gives its `out` argument the result's shape, and new memory if that needs more.
  void follow_resize(const at::Tensor& tensor) {
    const auto view = of(tensor);
    const bool has_moved = view.storage().data() != tensor.storage().data();
    if (has_moved || view.sizes() != tensor.sizes() || view.strides() != tensor.strides()) {
      tensor.set_(tensor.storage(), view.storage_offset(), view.sizes(), view.strides());
    }
    if (has_moved) {
      host_view(tensor).copy_(view);
    }
  }

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> pairs_;
};

c10::IValue for_host(const c10::Argument& argument, const c10::IValue& value, c10::Device device, HostViews& views) {
  if (argument.name() == "generator") {
    return engine_of(value.isNone() ? default_generator(device.index()) : value.toGenerator());
  }
  if (value.isDevice()) {
    return c10::Device(at::kCPU);
  }
  return map_tensors(value, [&](const at::Tensor& tensor) { return views.of(tensor); });
}

// The place of the argument that an in-place or `out` operation gives back as `result`.
size_t place_of(const c10::Argument& result, const c10::FunctionSchema& schema) {
  const auto& arguments = schema.arguments();
  const auto is_it = [&](const c10::Argument& argument) {
    return is_written(argument) && *argument.alias_info() == *result.alias_info();
  };
  return std::find_if(arguments.begin(), arguments.end(), is_it) - arguments.begin();
}

// A GPU adds up a half-precision convolution in fp32 too, and on most CPUs that is far faster.
void run_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const auto cast = [&](at::ScalarType type) {
    for (auto& value : stack) {
      value = map_tensors(value, [&](const at::Tensor& tensor) { return tensor.to(type); });
    }
  };
  const bool is_convolution = op.schema().name().starts_with("aten::convolution");
  const auto type = is_convolution ? stack[0].toTensor().scalar_type() : at::kFloat;
  const bool widens = c10::isReducedFloatingType(type) && std::ranges::all_of(stack, [&](const c10::IValue& value) {
    return !value.isTensor() || !value.toTensor().defined() || value.toTensor().scalar_type() == type;
  });
  if (widens) {
    cast(at::kFloat);
  }
  op.redispatchBoxed(kCpuKernel, &stack);
  if (widens) {
    cast(type);
  }
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto arguments = torch::jit::pop(*stack, schema.arguments().size());
  const auto device = check_arguments(schema, arguments);
  if (makes_host_wait(op, arguments)) {
    wait_for(current_stream(device.index()), schema.name());
  }

  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  HostViews views;
  torch::jit::Stack on_host;
  for (size_t place = 0; place < arguments.size(); ++place) {
    on_host.push_back(for_host(schema.arguments()[place], arguments[place], device, views));
  }
  run_cpu_kernel(op, on_host);

  for (size_t place = 0; place < arguments.size(); ++place) {
    if (is_written(schema.arguments()[place])) {
      for (const auto& tensor : tensors_in(arguments[place])) {
        views.follow_resize(tensor);
      }
    }
  }
  const auto to_device = [&](const at::Tensor& tensor) { return allocate_like(tensor, device); };
  for (size_t place = 0; place < on_host.size(); ++place) {
    const auto& result = schema.returns()[place];
    stack->push_back(is_written(result) ? arguments.at(place_of(result, schema))
                                        : map_tensors(on_host[place], to_device));
  }
}

// For kernels that touch only shapes and storages, or that call other operations: the CPU's suit any device.
void run_as_it_is(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::DeviceGuard guard(torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor().device());
  op.redispatchBoxed(kCpuKernel, stack);
}

at::Tensor& set_to_nothing(at::Tensor& tensor) { return tensor.set_(at::empty({0}, tensor.options())); }

// torch knows this only of its own devices. Without it, `module.to` makes new parameters, and so unties tied ones.
bool can_take_data_of(const at::Tensor& tensor, const at::Tensor& other) {
  return tensor.layout() == at::kStrided && other.layout() == at::kStrided && !tensor.is_meta() && !other.is_meta();
}

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  for (const char* name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
                           "resize_", "set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor",
                           "is_set_to", "native_dropout"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_as_it_is>());
  }
  // torch has generic versions of these, which either need more of a back end or round otherwise than the CPU's.
  for (const char* name : {"convolution", "_convolution", "convolution_backward", "native_layer_norm",
                           "native_group_norm", "index.Tensor"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_on_host>());
  }
  library.impl("set_", set_to_nothing);
  library.impl("_has_compatible_shallow_copy_type", can_take_data_of);
}

}  // namespace sim
