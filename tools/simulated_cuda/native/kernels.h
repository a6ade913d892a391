// A kernel is a CPU operator over the host storage behind device tensors.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "generators.h"
#include "rules.h"

namespace simulated {

// Keeps a kernel's own work from autograd, autocast and the program's modes.
class Unobserved {
  using Functions = at::impl::PythonTorchFunctionTLS;
  using Modes = c10::impl::TorchDispatchModeTLS;

 public:
  Unobserved() {
    Functions::set_disabled_state(at::impl::TorchFunctionDisabledState::ALL_DISABLED);
    Modes::set_state({});
  }

  ~Unobserved() {
    Modes::set_state(modes_);
    Functions::set_disabled_state(functions_);
  }

 private:
  at::impl::TorchFunctionDisabledState functions_ = Functions::get_disabled_state();
  Modes modes_ = Modes::get_state();
  c10::impl::ExcludeDispatchKeyGuard keys_{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset | c10::python_ks};
};

struct Kernel {
  c10::OperatorHandle op;
  std::string name;
  Arguments arguments;  // on the host, but for generators
  int64_t bytes = 0;
  std::string transfer;  // the counter of a copy between devices

  // In a capture it runs only to find the shapes of its results, and so draws from a copy of the generator.
  Arguments run(bool is_captured = false) const {
    Arguments stack = arguments;
    for (auto& value : stack) {
      if (!value.isGenerator()) continue;
      auto& generator = Generator::of(value.toGenerator());
      TORCH_CHECK(is_captured || !generator.is_left_capturing,
                  "Offset increment outside graph capture encountered unexpectedly.");
      value = is_captured ? generator.host.clone() : generator.host;
    }
    Unobserved unobserved;
    try {
      op.callBoxed(&stack);
    } catch (const c10::Error& error) {
      if (is_device_assert(name, error.msg()))
        fail("device-side assert triggered", name + ": " + error.msg());
      throw;
    }
    return stack;
  }

  void add_to_counts() const {
    count("kernels");
    count("kernel:" + name);
    count("bytes_accessed", bytes);
    if (!transfer.empty()) count(transfer, arguments[0].toTensor().nbytes());
  }
};

}  // namespace simulated
