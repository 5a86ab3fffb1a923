// A table's buffers and its lock: making them, guarding them, and resetting them.
#include "block_table/table.h"

namespace slotmap::block_table {

Table::Table(Groups groups, int num_rows, const Tensor& slots, std::shared_ptr<std::mutex> mutex)
    : groups_(std::move(groups)),
      num_rows_(num_rows),
      slots_("the slot buffer", slots, slots.rank() - 1),
      mutex_(std::move(mutex)) {}

Table::Table(const std::vector<py::handle>& layouts, int num_rows, py::handle slots)
    : Table(Groups(), num_rows, Tensor::output("BlockTable", "the slot buffer", slots),
            std::make_shared<std::mutex>()) {
  if (device().is_cuda()) {
    const WithoutGil released;  // loading may wait for the GPU
    load_kernels(device().index);
  }
  for (const py::handle layout : layouts) {
    groups_.push_back(std::make_shared<Group>(layout, num_rows, is_grouped(), slots_));
  }
  clear();
}

Table Table::select(int group_idx) const {
  return {Groups{groups_.at(group_idx)}, num_rows_, slots_.select(0, group_idx), mutex_};
}

py::tuple Table::copy_ids() const {
  const py::tuple copies(num_groups());
  std::vector<int32_t*> targets;
  for (int g = 0; g < num_groups(); ++g) {
    py::array_t<int32_t> copy(groups_[g]->table.shape());
    targets.push_back(copy.mutable_data());
    copies[g] = copy;
  }
  const Lock lock = lock_rows();
  for (int g = 0; g < num_groups(); ++g) {
    std::copy_n(groups_[g]->rows.ids(), groups_[g]->table.numel(), targets[g]);
  }
  return copies;
}

Table::Lock Table::lock_rows() const {
  Lock lock(*mutex_, std::try_to_lock);
  if (!lock) {
    const WithoutGil released;  // the holder needs the GIL to finish
    lock.lock();
  }
  return lock;
}

// Checks every buffer, even those that this call does not use: a commit is the last call that we
// see before a graph's replay uses them all.
void Table::require_in_place(const char* op) const {
  slots_.require_in_place(op);
  for (const auto& group : groups_) {
    group->table.require_in_place(op);
    group->gathered.require_in_place(op);
  }
}

Table::Lock Table::lock_buffers(const char* op, const Queue& queue) {
  keep_buffers_for(queue);
  Lock lock = lock_rows();
  require_in_place(op);
  return lock;
}

// torch hands a freed buffer out again at once, unless it knows each stream that may be using it.
// A capture runs nothing, and whoever replays the graph must keep the table.
void Table::keep_buffers_for(const Queue& queue) {
  if (!queue.stream()) return;
  const cudaStream_t handle = queue.stream()->handle();
  if (std::ranges::count(known_streams_, handle) > 0 || queue.is_capturing()) return;

  const py::object stream =
      py::module_::import("torch.cuda").attr("current_stream")(device().index);
  slots_.object().attr("record_stream")(stream);
  for (const auto& group : groups_) {
    for (const Tensor* buffer : group->buffers()) {
      if (*buffer) buffer->object().attr("record_stream")(stream);
    }
  }
  known_streams_.push_back(handle);
}

void Table::tell_autograd(Writes writes) {
  if (groups_.empty()) return;
  const bool gathered = writes.gathered && groups_.front()->gathered;  // a selected group has one
  const py::tuple tensors(writes.slots + (writes.tables + gathered) * num_groups());
  if (tensors.empty()) return;
  int count = 0;
  const auto add = [&](Buffer& buffer) {
    buffer.count_own_write();
    PyTuple_SET_ITEM(tensors.ptr(), count++, buffer.object().release().ptr());
  };
  if (writes.slots) add(slots_);
  for (const auto& group : groups_) {
    if (writes.tables) add(group->table);
    if (gathered) add(group->gathered);
  }
  mark_written(tensors);
}

void Table::reset(const char* op, Writes writes) {
  const Queue queue(device());
  if (writes.tables && queue.is_capturing()) {
    throw std::runtime_error("a block table cannot be built or cleared during graph capture");
  }
  Lock lock = lock_buffers(op, queue);
  queue.submit([&] {
    if (writes.slots && !groups_.empty()) {
      // The gaps that align each group's row are ours too.
      const int64_t before_last_row = is_grouped() ? (num_groups() - 1) * slots_.stride(0) : 0;
      queue.fill(slots_, kPadSlot, before_last_row + slots_.size(-1));
    }
    for (const auto& group : groups_) {
      if (writes.gathered) {
        queue.fill(group->gathered, 0);
        queue.fill(group->dirty_lengths, 0);
      }
      if (writes.tables) {
        queue.fill(group->table, 0);
        queue.fill(group->lengths, 0);
        queue.fill(group->num_unmapped, 0);
      }
    }
  });
  if (writes.tables) {
    for (const auto& group : groups_) group->rows.clear();
  }
  lock.unlock();
  tell_autograd(writes);
}

void Table::clear() { reset("clear", {.slots = true, .tables = true, .gathered = true}); }

void Table::pad_slots() { reset("padding the slots", {.slots = true}); }

void Table::zero_gathered() { reset("zeroing the gathered tables", {.gathered = true}); }

void Table::mark_gathered_dirty(int num_reqs) {
  const Queue queue(device());
  const Lock lock = lock_buffers("lending the gathered tables", queue);
  queue.submit([&] {
    for (const auto& group : groups_) {
      queue.fill(group->dirty_lengths, -1, std::clamp(num_reqs, 0, num_rows_));
    }
  });
}

int64_t Table::num_unmapped() {
  if (Queue(device()).is_capturing()) {
    throw std::runtime_error("num_unmapped: cannot wait for the GPU during graph capture");
  }
  int64_t total = 0;
  for (const auto& group : groups_) {
    total += group->num_unmapped.object().attr("item")().cast<int64_t>();
  }
  return total;
}

}  // namespace slotmap::block_table
