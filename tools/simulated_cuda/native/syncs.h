// Captures in progress, and the host syncs that they and the sync debug mode forbid.
#pragma once

#include <c10/core/Stream.h>

#include <algorithm>
#include <array>
#include <memory>
#include <thread>
#include <unordered_set>
#include <vector>

#include "counters.h"

namespace simulated {

inline thread_local std::array<c10::StreamId, kMostGpus> current_streams{};

inline c10::Stream current_stream(c10::DeviceIndex index = -1) {
  auto device = gpu(index);
  return c10::Stream(c10::Stream::UNSAFE, device, current_streams[device.index()]);
}

enum class CaptureMode { global, thread_local_, relaxed };

// A capture belongs to streams and not to a thread, so it takes in the autograd threads' work.
struct Capture {
  std::unordered_set<c10::Stream> streams;
  std::thread::id thread = std::this_thread::get_id();
  CaptureMode mode = CaptureMode::global;
  bool is_invalid = false;
};

inline auto& captures = *new std::vector<std::shared_ptr<Capture>>;

inline std::shared_ptr<Capture> capture_of(c10::Stream stream) {
  Lock lock(state_mutex);
  for (const auto& capture : captures)
    if (capture->streams.count(stream)) return capture;
  return nullptr;
}

inline void invalidate(Capture& capture, const std::string& what) {
  capture.is_invalid = true;
  TORCH_CHECK(false, "CUDA error: operation not permitted when stream is capturing (", what, ")");
}

enum class Sync {
  reported,    // torch's sync debug mode notices it
  unreported,  // it does not: an event, the whole device, or the driver's own wait for pageable memory
};

inline std::atomic<int> sync_debug_mode = 0;  // one for all threads, as in torch

inline void host_sync(const std::string& what, Sync kind, c10::Stream stream) {
  check_alive();
  if (kind == Sync::reported) {
    TORCH_CHECK(sync_debug_mode != 2, "called a synchronizing CUDA operation (", what, ")");
    if (sync_debug_mode == 1) TORCH_WARN("called a synchronizing CUDA operation (", what, ")");
  }
  Lock lock(state_mutex);
  for (const auto& capture : captures) {
    bool is_own_thread = capture->thread == std::this_thread::get_id();
    if (capture->streams.count(stream) || capture->mode == CaptureMode::global ||
        (capture->mode == CaptureMode::thread_local_ && is_own_thread))
      invalidate(*capture, what);
  }
  count("syncs");
  count("sync:" + what);
}

}  // namespace simulated
