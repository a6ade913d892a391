// The current device, streams and events. Kernels run as they are launched, so streams only decide what is
// captured.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "syncs.h"

namespace simulated {

struct Event {
  std::chrono::steady_clock::time_point time;
  std::weak_ptr<Capture> capture;
};

struct DeviceGuard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return gpu_count; }
  c10::Device getDevice() const override { return gpu(); }
  void setDevice(c10::Device device) const override { current_gpu = gpu(device.index()).index(); }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_gpu = device.index();
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    auto before = gpu();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const noexcept override { return current_stream(device.index()); }

  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, gpu(device.index()));
  }

  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    static std::atomic<c10::StreamId> last = 0;
    return c10::Stream(c10::Stream::UNSAFE, gpu(device.index()), ++last);
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getNewStream(device, 0);
  }

  c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    auto before = current_stream(stream.device_index());
    current_streams[before.device_index()] = stream.id();
    return before;
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = {std::chrono::steady_clock::now(), capture_of(stream)};
  }

  // A stream that waits for a captured event joins the capture.
  void block(void* event, const c10::Stream& stream) const override {
    auto capture = event ? static_cast<Event*>(event)->capture.lock() : nullptr;
    Lock lock(state_mutex);
    if (std::find(captures.begin(), captures.end(), capture) == captures.end()) return;
    if (stream.id() == 0) invalidate(*capture, "the default stream waits for a captured event");
    capture->streams.insert(stream);
  }

  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    auto elapsed = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const c10::Stream&) const override { return true; }

  void synchronizeStream(const c10::Stream& stream) const override {
    host_sync("Stream.synchronize", Sync::reported, stream);
  }

  void synchronizeEvent(void*) const override {
    host_sync("Event.synchronize", Sync::unreported, current_stream());
  }

  // It waits for every stream of the device, so it breaks another thread's capture in any mode.
  void synchronizeDevice(c10::DeviceIndex index) const override {
    auto waited_for = current_stream(index);
    Lock lock(state_mutex);
    for (const auto& capture : captures)
      for (auto stream : capture->streams)
        if (stream.device() == waited_for.device()) waited_for = stream;
    host_sync("synchronize", Sync::unreported, waited_for);
  }
};

}  // namespace simulated
