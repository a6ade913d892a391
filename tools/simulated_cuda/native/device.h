// What the GPUs are like, and the error that ends all work on them.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/Exception.h>

#include <atomic>
#include <cstdio>
#include <mutex>
#include <string>

namespace simulated {

constexpr int kMostGpus = 16;

inline int gpu_count = 0;
inline int major_capability = 0;
inline int64_t memory_bytes = 0;

inline thread_local c10::DeviceIndex current_gpu = 0;

// Guards all shared state. No kernel runs while it is held. Tensors are still freed after static objects
// are destroyed, so this and the state that they touch are never destroyed.
inline auto& state_mutex = *new std::recursive_mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

inline c10::Device gpu(c10::DeviceIndex index = -1) {
  TORCH_CHECK(index < gpu_count, "CUDA error: invalid device ordinal");
  return {c10::kCUDA, index < 0 ? current_gpu : index};
}

inline std::atomic<bool> has_failed = false;
inline std::string failure;

inline void check_alive() {
  TORCH_CHECK(!has_failed, failure);
}

// As on CUDA, the cause goes to stderr, and every later use of any GPU raises.
inline void fail(const std::string& error, const std::string& cause) {
  {
    Lock lock(state_mutex);
    if (!has_failed) {
      failure = "CUDA error: " + error + " (" + cause + ")";
      std::fprintf(stderr, "%s\n", failure.c_str());
      has_failed = true;
    }
  }
  check_alive();
}

}  // namespace simulated
