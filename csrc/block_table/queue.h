// Where a call's work goes: to torch's current stream on a GPU, or straight to the CPU.
#pragma once

#include <cstring>
#include <optional>

#include "block_table/launch.h"
#include "runtime/gil.h"
#include "runtime/tensor.h"

namespace slotmap::block_table {

class Queue {
 public:
  explicit Queue(Device device) {
    if (device.is_cuda()) stream_.emplace(find_gpu(device.index), current_stream_handle(device));
  }

  const std::optional<StreamGuard>& stream() const { return stream_; }
  bool is_capturing() const { return stream_ && stream_->is_capturing(); }

  // Calls to run() and fill() belong in `work`. A full stream blocks them, so on a GPU it runs
  // without the GIL. On the CPU the GIL keeps other threads from freeing the memory in use.
  template <class Work>
  void submit(const Work& work) const {
    std::optional<WithoutGil> released;
    if (stream_) released.emplace();
    work();
  }

  void run(const FullPacket& packet, int payload_bytes) const {
    stream_ ? launch_step(packet, payload_bytes, *stream_) : run_step_on_cpu(packet);
  }

  void run(const PlainMapping& mapping) const {
    stream_ ? launch_plain_mapping(mapping, *stream_) : run_plain_mapping_on_cpu(mapping);
  }

  // Sets the first `count` integers of a packed buffer to 0 or -1, whose bytes are all alike.
  void fill(const Tensor& buffer, int value, int64_t count) const {
    if (buffer.data() == nullptr || count == 0) return;
    const size_t bytes = count * size_of(buffer.dtype());
    if (stream_) {
      check_cuda(cudaMemsetAsync(buffer.data(), value, bytes, stream_->handle()),
                 "filling a buffer");
    } else {
      std::memset(buffer.data(), value, bytes);
    }
  }
  void fill(const Tensor& buffer, int value) const { fill(buffer, value, buffer.numel()); }

 private:
  std::optional<StreamGuard> stream_;
};

}  // namespace slotmap::block_table
