// The core of every block-table class: some groups, and a buffer for their slots.
#pragma once

#include <memory>
#include <mutex>
#include <utility>

#include "block_table/arguments.h"
#include "block_table/block_ids.h"
#include "block_table/group.h"
#include "block_table/queue.h"

namespace slotmap::block_table {

// Threads may share a table. A mutex guards the rows and the order of launches, because a launch
// can block and so gives up the GIL. Two rules keep the pair from deadlock: nobody waits for the
// mutex with the GIL, and no Python code runs under the mutex. So each method reads all its
// arguments first, then locks and works, and makes its results once it has unlocked.
class Table {
 public:
  // `slots` is [groups, tokens], and then the methods take a list of ids for each group; or it is
  // [tokens], for one group, and they take one list.
  Table(const std::vector<py::handle>& layouts, int num_rows, py::handle slots);
  // A table of one of our groups, with that group's row of the slots.
  Table select(int group_idx) const;

  // The buffers themselves, for the classes in Python to take views of.
  py::object slots() const { return slots_.object(); }
  py::object device_table(int group_idx) const { return groups_.at(group_idx)->table.object(); }
  py::object gathered(int group_idx) const { return groups_.at(group_idx)->gathered.object(); }
  py::array ids(int group_idx) const { return host_ids(groups_.at(group_idx)); }
  py::tuple copy_ids() const;  // of every group, between two edits
  py::array lengths(int group_idx) const { return host_lengths(groups_.at(group_idx)); }

  // table_edits.cpp: on the host alone.
  void add_row(py::handle block_ids, py::handle row_idx);
  void append_row(py::handle block_ids, py::handle row_idx);
  void set_rows(py::handle rows);
  void truncate_row(py::handle row_idx, py::handle num_blocks);
  void clear_row(py::handle row_idx);
  void move_row(py::handle src, py::handle tgt);
  void swap_row(py::handle src, py::handle tgt);

  // table_steps.cpp: one launch each. They return views of the buffers, or of `out`.
  void commit(py::handle num_reqs);
  void commit_tables();  // leaves it to each gather to heal the rows that it returns
  py::object map_slots(py::handle num_reqs, py::handle query_start_loc, py::handle positions,
                       py::handle idx_mapping, py::handle out);
  // For a request in each entry of idx_mapping; `positions` may be of any length.
  py::object map_padded_slots(py::handle idx_mapping, py::handle query_start_loc,
                              py::handle positions, py::handle num_tokens_padded, py::handle out);
  py::tuple gather(py::handle idx_mapping, py::handle num_reqs_padded,
                   py::handle num_computed_tokens, py::handle out);
  py::tuple prepare(py::handle idx_mapping, py::handle query_start_loc, py::handle positions,
                    py::handle num_reqs_padded, py::handle num_computed_tokens);
  void gather_nothing(int num_reqs);  // zeroes these rows, and what is dirty

  // table.cpp: these trust nothing that the device's buffers hold.
  void clear();
  void pad_slots();
  void zero_gathered();
  void mark_gathered_dirty(int num_reqs);  // the caller may write to these rows
  int64_t num_unmapped();

 private:
  using Groups = std::vector<std::shared_ptr<Group>>;
  struct Sync {  // what a step brings up to date, a caller's writes to it included
    bool tables;
    int num_gathered_rows;
  };
  using Lock = std::unique_lock<std::mutex>;
  struct Writes {  // to the buffers that callers see
    bool slots, tables, gathered;
  };

  Table(Groups groups, int num_rows, const Tensor& slots, std::shared_ptr<std::mutex> mutex);

  int num_groups() const { return static_cast<int>(groups_.size()); }
  bool is_grouped() const { return slots_.rank() == 2; }
  Device device() const { return slots_.device(); }

  void read_ids(const Destination& row, py::handle block_ids, BlockLists& lists) const;
  void write_row(const char* op, py::handle block_ids, py::handle row_idx, bool is_append);

  BatchTensors read_batch(const char* op, py::handle idx_mapping, py::handle query_start_loc,
                          py::handle positions) const;
  Tensor read_slots_out(const char* op, py::handle out) const;
  std::vector<Tensor> read_gather_out(const char* op, py::handle out, const BatchTensors& in,
                                      int num_reqs) const;
  Tensor read_num_computed_tokens(const char* op, py::handle num_computed_tokens) const;
  void plan_slots(const char* op, Step& step, const BatchTensors& in, const Tensor& out,
                  int num_tokens) const;
  void plan_gather(const char* op, Step& step, const BatchTensors& in) const;
  template <class Check>
  void check_overlaps(const char* op, const Check& check) const;
  py::object finish_slots(const Tensor& out, int num_tokens);
  py::tuple gathered_prefixes(int num_reqs);

  // table_run.cpp. `gather_out` takes the place of the groups' own gathered tables.
  void run(const char* op, const Step& planned, Sync sync, std::span<const Tensor> gather_out = {});
  void heal(const Queue& queue, Sync sync);

  Lock lock_rows() const;
  void require_in_place(const char* op) const;
  // The same, with the buffers checked and made safe to use on `queue`.
  Lock lock_buffers(const char* op, const Queue& queue);
  void keep_buffers_for(const Queue& queue);
  void reset(const char* op, Writes writes);
  void tell_autograd(Writes writes);

  Groups groups_;
  int num_rows_;
  Buffer slots_;
  std::shared_ptr<std::mutex> mutex_;  // one for all the tables that share these groups
  std::vector<cudaStream_t> known_streams_;
  BlockLists spare_lists_;  // memory for the edits to reuse
};

}  // namespace slotmap::block_table
