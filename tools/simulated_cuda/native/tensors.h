// The operators that only allocate or describe memory, and so launch no kernel.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include "memory.h"

namespace simulated {

using at::Tensor;
using c10::IntArrayRef;
using std::optional;

inline const c10::DispatchKeySet kOnGpu(c10::DispatchKey::CUDA);

// A tensor laid out as `like` is, over a host's or a GPU's storage.
inline Tensor laid_over(c10::Storage storage, const Tensor& like) {
  auto keys = storage.device().is_cuda() ? kOnGpu : c10::DispatchKeySet(c10::DispatchKey::CPU);
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

inline Tensor empty(IntArrayRef sizes, optional<c10::ScalarType> dtype, optional<c10::Layout>,
                    optional<c10::Device> device, optional<bool> pinned, optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(device.value_or(gpu()));
  return at::detail::empty_generic(sizes, &device_allocator, kOnGpu, c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<c10::ScalarType> dtype,
                            optional<c10::Layout>, optional<c10::Device> device, optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(device.value_or(gpu()));
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator, kOnGpu,
                                           c10::dtype_or_default(dtype));
}

inline void grow_to_fit(const Tensor& tensor) {
  const auto& storage = tensor.storage();
  size_t bytes = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                                  tensor.storage_offset());
  if (!tensor.numel() || bytes <= storage.nbytes()) return;
  c10::DeviceGuard guard(tensor.device());
  auto larger = device_allocator.allocate(bytes);
  if (storage.nbytes()) std::memcpy(larger.get(), storage.data(), storage.nbytes());
  storage.set_data_ptr_noswap(std::move(larger));
  storage.set_nbytes(bytes);
}

inline const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<c10::MemoryFormat> format) {
  if (tensor.sizes() != sizes) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  grow_to_fit(tensor);
  return tensor;
}

inline Tensor& set_layout(Tensor& tensor, c10::Storage storage, int64_t offset, IntArrayRef sizes,
                          IntArrayRef strides) {
  TORCH_CHECK(storage.device() == tensor.device(), "Attempted to set the storage of a tensor on device \"",
              tensor.device(), "\" to a storage on different device \"", storage.device(), "\"");
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  strides.empty() ? impl->set_sizes_contiguous(sizes) : impl->set_sizes_and_strides(sizes, strides);
  grow_to_fit(tensor);
  return tensor;
}

inline Tensor& set_storage(Tensor& tensor, c10::Storage storage) {
  int64_t length = storage.nbytes() / tensor.itemsize();
  return set_layout(tensor, std::move(storage), 0, {length}, {});
}

inline Tensor& set_tensor(Tensor& tensor, const Tensor& source) {
  if (tensor.is_same(source)) return tensor;
  return set_layout(tensor, source.storage(), source.storage_offset(), source.sizes(), source.strides());
}

inline Tensor& set_nothing(Tensor& tensor) {
  return set_storage(tensor, empty({0}, {}, {}, tensor.device(), {}, {}).storage());
}

}  // namespace simulated
