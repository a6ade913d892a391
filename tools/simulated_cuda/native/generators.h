// Each GPU has a random number generator of its own, so a draw on it leaves the host's alone.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "device.h"

namespace simulated {

struct Generator final : c10::GeneratorImpl {
  Generator(c10::Device device, at::Generator host)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::CUDA)), host(std::move(host)) {}

  static at::Generator make(c10::DeviceIndex index) {
    return at::make_generator<Generator>(gpu(index), at::detail::createCPUGenerator());
  }

  static Generator& of(const at::Generator& generator) {
    TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found '",
                generator.device(), "'");
    return *generator.get<Generator>();
  }

  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }

  void graphsafe_set_state(const c10::intrusive_ptr<c10::GeneratorImpl>& other) override {
    const auto& source = of(at::Generator(other));
    host = source.host;
    is_left_capturing = source.is_left_capturing;
  }

  c10::intrusive_ptr<c10::GeneratorImpl> graphsafe_get_state() const override {
    auto sharing = c10::make_intrusive<Generator>(device_, host);
    sharing->is_left_capturing = is_left_capturing;
    return sharing;
  }

  Generator* clone_impl() const override { return new Generator(device_, host.clone()); }

  at::Generator host;
  bool is_left_capturing = false;  // by a capture that failed; it then refuses to draw
};

inline const at::Generator& default_generator(c10::DeviceIndex index) {
  static auto& generators = *new std::array<at::Generator, kMostGpus>;
  Lock lock(state_mutex);
  auto& generator = generators[gpu(index).index()];
  if (!generator.defined()) generator = Generator::make(index);
  return generator;
}

}  // namespace simulated
