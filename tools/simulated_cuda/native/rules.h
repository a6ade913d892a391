// What CUDA asks of an operator's arguments, and what it does differently from a CPU.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <set>
#include <string_view>

#include "tensors.h"

namespace simulated {

using Arguments = std::vector<c10::IValue>;

template <class Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList())
    for (const auto& item : value.toListRef()) for_each_tensor(item, visit);
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

inline bool is_advanced_indexing(const std::string& name) {
  return name == "aten::index" || name == "aten::_index_put_impl_";
}

// The GPU on which an operator runs. Only a copy, an index and a lone number may come from elsewhere.
inline c10::Device device_of(const c10::FunctionSchema& schema, const Arguments& arguments) {
  const auto& name = schema.name();
  if (name == "aten::copy_") return arguments[arguments[1].toTensor().is_cuda()].toTensor().device();
  optional<c10::Device> found;
  for (const auto& value : arguments) {
    if (value.isDevice() && value.toDevice().is_cuda()) found = gpu(value.toDevice().index());
    for_each_tensor(value, [&](const Tensor& tensor) {
      if (!found && tensor.is_cuda()) found = tensor.device();
    });
  }
  auto device = found.value_or(gpu());
  for (size_t i = 0; i < arguments.size(); i++) {
    const auto& argument = schema.arguments()[i];
    for_each_tensor(arguments[i], [&](const Tensor& tensor) {
      bool is_number = tensor.dim() == 0 && !is_written(argument) && !arguments[i].isList();
      bool may_be_on_host = is_number || (is_advanced_indexing(name) && i == 1);
      TORCH_CHECK(tensor.device() == device || (tensor.is_cpu() && may_be_on_host),
                  "Expected all tensors to be on the same device, but found at least two devices, ", device,
                  " and ", tensor.device(), "! (argument ", argument.name(), " of ", name, ")");
    });
  }
  return device;
}

inline bool indexing_syncs(const std::string& name, const Arguments& arguments) {
  int indices = 0, masks = 0, on_host = 0;
  for_each_tensor(arguments[1], [&](const Tensor& index) {
    indices++;
    masks += index.scalar_type() == c10::kBool || index.scalar_type() == c10::kByte;
    on_host += index.is_cpu();
  });
  if (name == "aten::index" || arguments[2].toTensor().is_cuda()) return masks || on_host;
  // `x[mask] = 0` becomes masked_fill_. With any other index, the number is uploaded.
  bool accumulates = arguments[3].toBool();
  return on_host || indices != 1 || masks != 1 || accumulates;
}

// Whether the host needs a value, or the shape of the result, from the device.
inline bool syncs(const c10::FunctionSchema& schema, const Arguments& arguments) {
  static const std::set<std::string> always = {"aten::_local_scalar_dense",
                                               "aten::equal",
                                               "aten::nonzero",
                                               "aten::masked_select",
                                               "aten::_unique",
                                               "aten::_unique2",
                                               "aten::unique_dim",
                                               "aten::unique_consecutive",
                                               "aten::unique_dim_consecutive",
                                               "aten::bincount"};
  const auto& name = schema.name();
  if (is_advanced_indexing(name)) return indexing_syncs(name, arguments);
  if (name == "aten::repeat_interleave") return arguments.back().isNone();  // output_size
  if (name == "aten::histc") return arguments[2].toScalar().toDouble() == arguments[3].toScalar().toDouble();
  if (name == "aten::masked_fill_" || name == "aten::index_fill_")
    return arguments.back().isTensor() && arguments.back().toTensor().is_cuda();
  if (name == "aten::_grouped_mm") {
    // Without a grouped kernel, torch reads the offsets and loops over the groups.
    bool has_kernel = major_capability == 9 || major_capability == 10;
    return !arguments[2].isNone() && !(has_kernel && arguments[0].toTensor().scalar_type() == c10::kBFloat16);
  }
  return always.count(name);
}

inline void check_copy(const Tensor& to, const Tensor& from, bool non_blocking, c10::Stream stream) {
  if (!to.numel() || to.device() == from.device()) return;
  if (to.is_cuda() && from.is_cuda()) {
    // Each GPU's current stream waits for the other's.
    auto other = current_stream(to.device().index());
    for (auto [own, peer] : {std::pair(stream, other), std::pair(other, stream)})
      if (auto capture = capture_of(own); capture && capture != capture_of(peer))
        invalidate(*capture, "a copy between two GPUs");
    return;
  }
  bool is_pinned = PinnedAllocator::holds((to.is_cuda() ? from : to).storage().data());
  if (!non_blocking || !is_pinned)
    host_sync(to.is_cuda() ? "upload" : "download", non_blocking ? Sync::unreported : Sync::reported, stream);
}

// Whether CUDA learns of this error only inside the kernel, where it is an assert.
inline bool is_device_assert(const std::string& name, std::string_view message) {
  auto has = [](std::string_view text, std::initializer_list<std::string_view> parts) {
    return std::any_of(parts.begin(), parts.end(), [&](auto part) { return text.find(part) != text.npos; });
  };
  if (has(name, {"index", "gather", "scatter", "embedding", "take", "put", "nll_loss"}))
    return has(message, {"out of bounds", "out of range", "out of DATA bounds", "to be in range"}) &&
           !has(message, {"Dimension out of range"});
  return name == "aten::_assert_async" ||
         has(message, {"probability tensor contains", "invalid multinomial distribution", "between 0 and 1"});
}

}  // namespace simulated
