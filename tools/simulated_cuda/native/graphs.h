// CUDA graphs. A capture has to run its kernels to learn their shapes, and undoes their effects at its end.
#pragma once

#include <unordered_map>

#include "kernels.h"

namespace simulated {

class Graph : public PooledCapture {
 public:
  static std::shared_ptr<Graph> begin(int64_t pool_id, CaptureMode mode) {
    static auto& pools = *new std::map<std::pair<int64_t, c10::DeviceIndex>, std::weak_ptr<Pool>>;
    check_alive();
    auto stream = current_stream();
    TORCH_CHECK(stream.id() != 0, "CUDA graphs must be captured on a non-default stream.");
    Lock lock(state_mutex);
    TORCH_CHECK(!capture_of(stream), "CUDA error: the stream is already capturing");
    auto graph = std::make_shared<Graph>();
    auto& shared = pools[{pool_id, current_gpu}];
    shared = graph->pool = shared.expired() ? std::make_shared<Pool>(current_gpu) : shared.lock();
    graph->streams = {stream};
    graph->mode = mode;
    captures.push_back(graph);
    return graph;
  }

  static std::shared_ptr<Graph> capturing(c10::Stream stream) {
    return std::static_pointer_cast<Graph>(capture_of(stream));
  }

  void check_valid() const {
    TORCH_CHECK(!is_invalid, "CUDA error: operation failed due to a previous error during capture");
  }

  // A graph knows addresses and keeps nothing alive but its pool.
  void note_use(const std::shared_ptr<Block>& block, const std::string& kernel) {
    Lock lock(state_mutex);
    if (block->pool != pool && block->host.nbytes()) inputs_.try_emplace(block, kernel);
  }

  void note_write(const c10::Storage& host) {
    Lock lock(state_mutex);
    auto [entry, is_new] = before_.try_emplace(host.unsafeGetStorageImpl(), host, std::string());
    if (is_new && host.nbytes())
      entry->second.second.assign(static_cast<const char*>(host.data()), host.nbytes());
  }

  void add(Kernel kernel, std::vector<Tensor> results) {
    Lock lock(state_mutex);
    nodes_.push_back({std::move(kernel), std::move(results)});
  }

  void stop() {
    Lock lock(state_mutex);
    std::erase_if(captures, [&](const auto& capture) { return capture.get() == this; });
    for (const auto& [_, saved] : before_)
      saved.second.copy(static_cast<char*>(saved.first.mutable_data()), -1);
    for (const auto& block : made) poison(block->host);
    before_.clear();
    made.clear();
  }

  void end() {
    TORCH_CHECK(streams.count(current_stream()), "Capture must end on the same stream it began on.");
    stop();
    Generator::of(default_generator(pool->index)).is_left_capturing = is_invalid;
    check_valid();
    is_complete_ = true;
    count("captures");
  }

  void replay() const {
    check_alive();
    TORCH_CHECK(is_complete_, "Called CUDAGraph::replay without a preceding successful capture.");
    if (auto capture = capture_of(current_stream(pool->index))) invalidate(*capture, "a replay");
    for (const auto& [block, kernel] : inputs_)
      if (block->is_freed)
        fail("an illegal memory access was encountered", "a replay of " + kernel + " uses freed memory");
    count("launches");
    count("replays");
    Unobserved unobserved;
    for (const auto& node : nodes_) {
      auto target = node.results.begin();
      for (const auto& value : node.kernel.run())
        for_each_tensor(value, [&](const Tensor& result) {
          if (!target->is_alias_of(result)) target->copy_(result);
          ++target;
        });
      node.kernel.add_to_counts();
    }
  }

 private:
  struct Node {
    Kernel kernel;
    std::vector<Tensor> results;
  };

  std::vector<Node> nodes_;
  std::unordered_map<std::shared_ptr<Block>, std::string> inputs_;  // with the first kernel that uses each
  std::unordered_map<c10::StorageImpl*, std::pair<c10::Storage, std::string>> before_;
  bool is_complete_ = false;
};

}  // namespace simulated
