// What every operator on a GPU goes through: CUDA's rules, the CPU's kernel, the counters and the capture.
#pragma once

#include "graphs.h"

namespace simulated {

template <class Change>
c10::IValue map_tensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const auto& item : value.toListRef()) changed.push_back(map_tensors(item, change));
  return changed;
}

// A broadcast dimension is read once.
inline int64_t distinct_bytes(const Tensor& tensor) {
  int64_t bytes = tensor.itemsize();
  for (int64_t dim = 0; dim < tensor.dim(); dim++)
    bytes *= tensor.stride(dim) ? tensor.size(dim) : std::min<int64_t>(tensor.size(dim), 1);
  return bytes;
}

// operators.py defines what a CPU lacks under the same name in a namespace of its own.
inline c10::OperatorHandle on_host(const c10::OperatorHandle& op) {
  const auto& [name, overload] = op.operator_name();
  if (!name.starts_with("aten::")) return op;
  return c10::Dispatcher::singleton().findSchema({"simulated_cuda" + name.substr(4), overload}).value_or(op);
}

class Launch {
 public:
  Launch(const c10::OperatorHandle& op, Arguments given)
      : schema_(op.schema()),
        given_(std::move(given)),
        device_(device_of(schema_, given_)),
        stream_(current_stream(device_.index())),
        graph_(Graph::capturing(stream_)),
        kernel_{on_host(op),
                schema_.name() == "simulated_cuda::triton" ? given_[0].toStringRef() : schema_.name()} {}

  Arguments run() {
    check_alive();
    if (graph_) graph_->check_valid();
    if (syncs(schema_, given_)) host_sync(kernel_.name, Sync::reported, stream_);
    if (kernel_.name == "aten::copy_") prepare_copy(given_[0].toTensor(), given_[1].toTensor());
    for (size_t i = 0; i < given_.size(); i++)
      kernel_.arguments.push_back(to_host(schema_.arguments()[i], given_[i]));

    auto results = kernel_.run(graph_ != nullptr);
    for (const auto& [tensor, alias] : aliases_) follow_resize(tensor, alias);
    std::vector<Tensor> on_host;
    for (auto& result : results)
      result =
          map_tensors(result, [&](const Tensor& tensor) { return to_device(on_host.emplace_back(tensor)); });

    if (graph_) {
      graph_->add(std::move(kernel_), std::move(on_host));
    } else if (kernel_.bytes) {
      count("launches");
      kernel_.add_to_counts();
    }
    return results;
  }

 private:
  void prepare_copy(const Tensor& to, const Tensor& from) {
    TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
    check_copy(to, from, given_[2].toBool(), stream_);
    if (to.device() != from.device())
      kernel_.transfer = from.is_cpu() ? "bytes_uploaded"
                         : to.is_cpu() ? "bytes_downloaded"
                                       : "bytes_between_gpus";
  }

  c10::IValue to_host(const c10::Argument& argument, const c10::IValue& value) {
    if (value.isDevice()) return c10::Device(c10::kCPU);
    if (value.isNone() && argument.name() == "generator") return default_generator(device_.index());
    return map_tensors(value, [&](const Tensor& tensor) {
      auto alias = to_host(tensor);
      if (graph_ && is_written(argument)) graph_->note_write(alias.storage());
      return alias;
    });
  }

  Tensor to_host(const Tensor& tensor) {
    if (!tensor.is_cuda()) return graph_ ? as_captured(tensor) : tensor;
    for (const auto& [earlier, alias] : aliases_)
      if (earlier.is_same(tensor)) return alias;
    auto block = block_of(tensor.storage());
    if (graph_) graph_->note_use(block, kernel_.name);
    kernel_.bytes += distinct_bytes(tensor);
    return aliases_.emplace_back(tensor, laid_over(block->host, tensor)).second;
  }

  // A replayed copy reads pinned memory again, but a number has become the kernel's argument.
  Tensor as_captured(const Tensor& tensor) {
    if (kernel_.name == "aten::copy_" || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
    Unobserved unobserved;
    return tensor.clone();
  }

  // The CPU's kernel may have resized an `out` argument.
  void follow_resize(const Tensor& tensor, const Tensor& alias) {
    if (alias.storage().nbytes() > tensor.storage().nbytes()) {
      tensor.storage().set_data_ptr_noswap(adopt(alias.storage(), tensor.device()));
      tensor.storage().set_nbytes(alias.storage().nbytes());
      kernel_.bytes += distinct_bytes(alias);
    }
    if (alias.sizes() != tensor.sizes() || alias.strides() != tensor.strides())
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(),
                                                          alias.storage_offset());
  }

  Tensor to_device(const Tensor& result) {
    if (kernel_.name == "aten::copy_") return given_[0].toTensor();
    for (const auto& [tensor, alias] : aliases_)
      if (alias.is_same(result)) return tensor;
    for (const auto& [tensor, alias] : aliases_)
      if (alias.is_alias_of(result)) return laid_over(tensor.storage(), result);
    const auto& host = result.storage();
    c10::Storage storage(c10::Storage::use_byte_size_t(), host.nbytes(), adopt(host, device_),
                         &device_allocator,
                         /*resizable=*/true);
    kernel_.bytes += distinct_bytes(result);
    return aliases_.emplace_back(laid_over(std::move(storage), result), result).first;
  }

  const c10::FunctionSchema& schema_;
  Arguments given_;
  c10::Device device_;
  c10::Stream stream_;
  std::shared_ptr<Graph> graph_;
  Kernel kernel_;
  std::vector<std::pair<Tensor, Tensor>> aliases_;  // each device tensor, and its form on the host
};

inline void launch(const c10::OperatorHandle& op, c10::Stack* stack) {
  auto results = Launch(op, torch::jit::pop(*stack, op.schema().arguments().size())).run();
  std::move(results.begin(), results.end(), std::back_inserter(*stack));
}

// One kernel serves lists on one GPU. Otherwise torch goes tensor by tensor, which is all that a CPU does.
inline void launch_foreach(const c10::OperatorHandle& op, c10::Stack* stack) {
  std::unordered_set<c10::Device> devices;
  for (const auto& value : torch::jit::last(*stack, op.schema().arguments().size()))
    for_each_tensor(value, [&](const Tensor& tensor) { devices.insert(tensor.device()); });
  devices.size() == 1 ? launch(op, stack)
                      : op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

}  // namespace simulated
