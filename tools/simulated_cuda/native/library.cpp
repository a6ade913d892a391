// The functions that library.py calls. This is the only translation unit, so torch's headers are read once.
#include "registration.h"

using namespace simulated;
using GraphHandle = std::shared_ptr<Graph>;

// No exception may pass through ctypes. The result is an error's message, or null.
template <class Work>
static const char* attempt(const Work& work) {
  static thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}

extern "C" {

const char* simulated_start(int gpus, int major, int64_t memory) {
  gpu_count = gpus;
  major_capability = major;
  memory_bytes = memory;
  return attempt(register_device);
}

const char* simulated_make_kernel(const char* name, const char* overload) {
  return attempt([&] { make_kernel(c10::Dispatcher::singleton().findSchemaOrThrow(name, overload)); });
}

int simulated_get_device() {
  return current_gpu;
}

const char* simulated_set_device(int index) {
  return attempt([&] { current_gpu = gpu(std::min(index, kMostGpus)).index(); });
}

const char* simulated_synchronize() {
  return attempt([] { DeviceGuard().synchronizeDevice(current_gpu); });
}

int64_t simulated_get_stream(int index) {
  return current_streams[index];
}

void simulated_set_stream(int index, int64_t id) {
  current_gpu = index;
  current_streams[index] = id;
}

int simulated_get_sync_debug_mode() {
  return sync_debug_mode;
}

void simulated_set_sync_debug_mode(int mode) {
  sync_debug_mode = mode;
}

Usage* simulated_usage(int index) {
  return &usages[index];
}

const char* simulated_totals() {
  static thread_local std::string lines;
  return (lines = totals_as_lines()).c_str();
}

const char* simulated_fail(const char* error, const char* cause) {
  return attempt([&] { fail(error, cause); });
}

void simulated_recover() {
  has_failed = false;
  for (int index = 0; index < gpu_count; index++)
    Generator::of(default_generator(index)).is_left_capturing = false;
}

bool simulated_is_capturing() {
  return capture_of(current_stream()) != nullptr;
}

const char* simulated_begin_capture(int64_t pool, int mode, GraphHandle** graph) {
  return attempt([&] { *graph = new GraphHandle(Graph::begin(pool, static_cast<CaptureMode>(mode))); });
}

const char* simulated_end_capture(GraphHandle* graph) {
  return attempt([&] { (*graph)->end(); });
}

const char* simulated_replay(GraphHandle* graph) {
  return attempt([&] { (*graph)->replay(); });
}

void simulated_destroy_graph(GraphHandle* graph) {
  (*graph)->stop();
  delete graph;
}

}  // extern "C"
