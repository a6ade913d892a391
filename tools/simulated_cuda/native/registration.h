// Put the device in the places that a CPU build of torch leaves empty for CUDA.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "attention.h"
#include "launch.h"
#include "streams.h"

namespace at {

// torch looks for a class of this name.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return simulated::gpu_count; }
  DeviceIndex deviceCount() const override { return simulated::gpu_count; }
  DeviceIndex current_device() const override { return simulated::current_gpu; }
  DeviceIndex getCurrentDevice() const override { return simulated::current_gpu; }
  bool isPinnedPtr(const void* data) const override { return simulated::PinnedAllocator::holds(data); }
  Allocator* getPinnedMemoryAllocator() const override { return &simulated::pinned_allocator; }
  Allocator* getCUDADeviceAllocator() const override { return &simulated::device_allocator; }
  const Generator& getDefaultGenerator(DeviceIndex index) const override {
    return simulated::default_generator(index);
  }
  // Without `override`, because older torch does not have these three.
  bool isBuilt() const { return true; }
  bool isAvailable() const { return true; }
  Generator getNewGenerator(DeviceIndex index) const { return simulated::Generator::make(index); }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

namespace simulated {

inline torch::Library& cuda_operators() {
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  return library;
}

// Make an operator one kernel, where torch would otherwise compose it of others.
template <auto run = launch>
void make_kernel(const c10::OperatorHandle& op) {
  if (!op.hasKernelForDispatchKey(c10::DispatchKey::CUDA))
    cuda_operators().impl(c10::toString(op.operator_name()).c_str(),
                          torch::CppFunction::makeFromBoxedFunction<run>());
}

// The CPU's kernel would draw from the host's generator.
inline std::tuple<Tensor, Tensor> dropout(const Tensor& input, double p, optional<bool> train) {
  static const auto fused =
      c10::Dispatcher::singleton()
          .findSchemaOrThrow("aten::_fused_dropout", "")
          .typed<std::tuple<Tensor, Tensor>(const Tensor&, double, optional<at::Generator>)>();
  return fused.call(input, train.value_or(true) ? 1 - p : 1, std::nullopt);
}

inline void register_operators() {
  auto& aten = cuda_operators();
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("resize_", resize);
  aten.impl("set_", set_nothing);
  aten.impl("set_.source_Storage", set_storage);
  aten.impl("set_.source_Storage_storage_offset", set_layout);
  aten.impl("set_.source_Tensor", set_tensor);
  aten.impl("is_set_to", at::native::is_set_to);
  aten.impl("as_strided", at::native::as_strided_tensorimpl);
  aten.impl("view", at::native::view);
  aten.impl("view_as_real", at::native::view_as_real);
  aten.impl("view_as_complex", at::native::view_as_complex);
  aten.impl("_reshape_alias", at::native::_reshape_alias);
  aten.impl("unfold", at::native::unfold);
  aten.impl("record_stream", [](Tensor&, c10::Stream) {});
  aten.impl("native_dropout", dropout);
  aten.impl("_fused_sdp_choice", choose_attention);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);

  const std::set<std::string> composed = {"aten::copy_", "aten::convolution", "aten::convolution_backward",
                                          "aten::_grouped_mm"};
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") || op->hasTag(at::Tag::generated)) continue;
    if (name.name.starts_with("aten::_foreach_"))
      make_kernel<launch_foreach>(*op);
    else if (op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || composed.count(name.name))
      make_kernel(*op);
  }
  auto* others = new torch::Library(torch::Library::IMPL, "_", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  others->fallback(torch::CppFunction::makeFromBoxedFunction<launch>());

  auto* own =
      new torch::Library(torch::Library::FRAGMENT, "simulated_cuda", std::nullopt, __FILE__, __LINE__);
  own->def("default_generator", [](int64_t index) { return default_generator(index); });
}

inline void register_device() {
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, new DeviceGuard);
  c10::SetAllocator(c10::kCUDA, &device_allocator);
  register_operators();
}

}  // namespace simulated
