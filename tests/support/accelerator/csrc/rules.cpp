// What CUDA's kernels refuse and the CPU's do not, and which of them make the host wait.
#include "backend.h"

namespace sim {
namespace {

bool is_index_put(const std::string& name) {
  return name == "aten::_index_put_impl_" || name == "aten::index_put_" || name == "aten::index_put";
}

bool is_indexing(const std::string& name) { return name == "aten::index" || is_index_put(name); }

bool may_be_on_host(const c10::FunctionSchema& schema, size_t place, const c10::IValue& value,
                    const at::Tensor& tensor) {
  const auto& argument = schema.arguments()[place];
  if (is_indexing(schema.name()) && argument.name() != "values") {
    return argument.name() == "indices";
  }
  if (argument.name().ends_with("_lengths")) {  // CTC's
    return true;
  }
  return tensor.dim() == 0 && value.isTensor() && !is_written(argument);  // it goes along as a number
}

bool have_same_layout(const at::Tensor& a, const at::Tensor& b) {
  for (int64_t axis = 0; a.sizes() == b.sizes() && axis < a.dim(); ++axis) {
    if (a.size(axis) > 1 && a.stride(axis) != b.stride(axis)) {
      return false;
    }
  }
  return a.sizes() == b.sizes();
}

// The CPU's fused optimizers would pair the wrong elements, without a word.
void check_fused_optimizer(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  const auto parameters = tensors_in(arguments[0]);
  for (size_t place = 1; place < arguments.size(); ++place) {
    const auto& name = schema.arguments()[place].name();
    if (!arguments[place].isTensorList() || name == "state_steps") {
      continue;
    }
    const auto others = tensors_in(arguments[place]);
    for (size_t i = 0; i < others.size(); ++i) {
      TORCH_CHECK(have_same_layout(parameters.at(i), others[i]), schema.name(), ": params and ", name,
                  " must have same dtype, device, and layout");
    }
  }
}

// A mask is turned into positions, whose number the host must know. What lies on the host is copied, blocking.
bool indexing_waits(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  const auto indices = tensors_in(arguments[1]);
  const auto is_mask = [](const at::Tensor& index) { return index.dtype() == at::kBool || index.dtype() == at::kByte; };
  if (is_index_put(schema.name()) && arguments[2].toTensor().is_cpu()) {
    const bool accumulates = arguments[3].toBool();
    const bool becomes_masked_fill = indices.size() == 1 && is_mask(indices[0]) && !indices[0].is_cpu() && !accumulates;
    return !becomes_masked_fill;
  }
  return std::ranges::any_of(indices, [&](const at::Tensor& index) { return is_mask(index) || index.is_cpu(); });
}

}  // namespace

c10::Device check_arguments(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  std::optional<c10::Device> device;
  for (size_t place = 0; place < arguments.size(); ++place) {
    for (const auto& tensor : tensors_in(arguments[place])) {
      if (tensor.is_cpu() && may_be_on_host(schema, place, arguments[place], tensor)) {
        continue;
      }
      TORCH_CHECK(!device || *device == tensor.device(),
                  "Expected all tensors to be on the same device, but found at least two devices, ", *device, " and ",
                  tensor.device(), "! (when checking argument ", schema.arguments()[place].name(), " of ",
                  schema.name(), ")");
      device = tensor.device();
    }
    if (arguments[place].isDevice() && !device) {
      device = c10::Device(kSim, resolve(arguments[place].toDevice().index()));
    }
  }
  TORCH_CHECK(device && !device->is_cpu(), "Expected all tensors to be on the same device, but ", schema.name(),
              " got CPU tensors and a sim generator");
  if (schema.name().starts_with("aten::_fused_") && arguments[0].isTensorList()) {
    check_fused_optimizer(schema, arguments);
  }
  return *device;
}

bool makes_host_wait(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const auto& name = op.schema().name();
  if (is_indexing(name)) {
    return indexing_waits(op.schema(), arguments);
  }
  if (name == "aten::repeat_interleave") {
    return arguments.back().isNone();  // no output_size
  }
  if (name == "aten::masked_fill_" || name == "aten::index_fill_") {
    return arguments.back().isTensor() && !arguments.back().toTensor().is_cpu();  // the value is read with item()
  }
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

}  // namespace sim
