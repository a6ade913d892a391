// Which kernel scaled_dot_product_attention takes. The fused ones are in attention.py.
#pragma once

#include <ATen/Context.h>
#include <ATen/SDPBackend.h>

#include "tensors.h"

namespace simulated {

inline int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                const optional<Tensor>& mask, double dropout, bool is_causal,
                                optional<double>, bool enable_gqa) {
  const auto& context = at::globalContext();
  auto dtype = query.scalar_type();
  auto is_plain = [&](const Tensor& states) {
    return states.dim() == 4 && states.numel() && states.stride(3) == 1 && states.size(0) == query.size(0);
  };
  // CUDA's fused kernels have dropout. Ours do not, so it takes the unfused way.
  if (dropout == 0 && is_plain(query) && is_plain(key) && is_plain(value)) {
    bool has_mask = mask && mask->defined();
    bool is_half = dtype == c10::kHalf || (dtype == c10::kBFloat16 && major_capability >= 8);
    bool has_equal_heads = query.size(1) == key.size(1) && key.size(1) == value.size(1);
    if (context.userEnabledFlashSDP() && major_capability >= 8 && is_half && !has_mask &&
        (has_equal_heads || enable_gqa) && query.size(3) == value.size(3) && query.size(3) <= 256 &&
        (!is_causal || query.size(2) == key.size(2)))
      return static_cast<int64_t>(at::SDPBackend::flash_attention);
    int64_t alignment = is_half ? 8 : major_capability >= 8 ? 4 : 1;
    if (context.userEnabledMemEfficientSDP() && (is_half || dtype == c10::kFloat) && has_equal_heads &&
        query.size(3) % alignment == 0 && value.size(3) % alignment == 0 &&
        (!has_mask || (mask->dim() && mask->stride(-1) == 1)))
      return static_cast<int64_t>(at::SDPBackend::efficient_attention);
  }
  TORCH_CHECK(context.userEnabledMathSDP(), "No available kernel. Aborting execution.");
  return static_cast<int64_t>(at::SDPBackend::math);
}

}  // namespace simulated
