// A table's steps: each reads its arguments, plans a Step, and runs it.
#include "block_table/table.h"

namespace slotmap::block_table {
namespace {

// Whether `tables` overlap each other, or one buffer of any group.
bool overlap(std::span<const Tensor> tables, std::span<const std::shared_ptr<Group>> groups,
             Buffer Group::* buffer) {
  std::vector<const Tensor*> all;
  all.reserve(tables.size() + groups.size());
  for (const Tensor& table : tables) all.push_back(&table);
  for (const auto& group : groups) all.push_back(&(*group.*buffer));
  return any_overlap(std::move(all));
}

}  // namespace

// A buffer that has moved leaves its address to other tensors, which then seem to overlap it.
template <class Check>
void Table::check_overlaps(const char* op, const Check& check) const {
  try {
    check();
  } catch (const py::value_error&) {
    require_in_place(op);
    throw;
  }
}

void Table::commit(py::handle num_reqs) {
  constexpr const char* op = "commit_block_table";
  if (!num_reqs.is_none()) read_count(op, "num_reqs", num_reqs, 0, num_rows_);
  // The gathered tables too, since a graph's `prepare` may come next.
  run(op, {}, {.tables = true, .num_gathered_rows = num_rows_});
}

void Table::commit_tables() { run("apply_staged_writes", {}, {.tables = true}); }

py::object Table::map_slots(py::handle num_reqs, py::handle query_start_loc, py::handle positions,
                            py::handle idx_mapping, py::handle out) {
  constexpr const char* op = "compute_slot_mapping";
  const bool has_mapping = !idx_mapping.is_none();
  const int count = read_count(op, "num_reqs", num_reqs, 0, has_mapping ? kMaxCount : num_rows_);
  const BatchTensors in = {
      .query_start_loc =
          query_start_loc.is_none()
              ? Tensor()
              : read_index_vector(op, "query_start_loc", query_start_loc, device(), count + 1),
      .positions = read_index_vector(op, "positions", positions, device()),
      .idx_mapping = has_mapping
                         ? read_index_vector(op, "idx_mapping", idx_mapping, device(), count)
                         : Tensor()};
  const Tensor slots = read_slots_out(op, out);

  Step step = {.batch = in.describe(count)};
  plan_slots(op, step, in, slots, step.batch.num_tokens);
  run(op, step, {});
  return finish_slots(slots, step.batch.num_tokens);
}

py::object Table::map_padded_slots(py::handle idx_mapping, py::handle query_start_loc,
                                   py::handle positions, py::handle num_tokens_padded,
                                   py::handle out) {
  constexpr const char* op = "compute_slot_mappings";
  const BatchTensors in = read_batch(op, idx_mapping, query_start_loc, positions);
  const Tensor slots = read_slots_out(op, out);
  const int64_t room = slots ? kMaxCount : slots_.size(-1);  // plan_slots checks an `out`
  const int num_tokens = read_count(op, "num_tokens_padded", num_tokens_padded, 0, room);

  Step step = {.batch = in.describe(in.idx_mapping.size(0))};
  plan_slots(op, step, in, slots, num_tokens);
  run(op, step, {});
  return finish_slots(slots, num_tokens);
}

py::tuple Table::gather(py::handle idx_mapping, py::handle num_reqs_padded,
                        py::handle num_computed_tokens, py::handle out) {
  constexpr const char* op = "gather_block_tables";
  const BatchTensors in = {
      .idx_mapping = read_index_vector(op, "idx_mapping", idx_mapping, device()),
      .num_computed_tokens = read_num_computed_tokens(op, num_computed_tokens)};
  Step step = {.batch = in.describe(in.idx_mapping.size(0)),
               .num_computed_tokens = indices_of(in.num_computed_tokens)};
  const auto read_padded = [&](int max) {
    return read_count(op, "num_reqs_padded", num_reqs_padded, step.batch.num_reqs, max);
  };
  if (out.is_none()) {
    plan_gather(op, step, in);
    const int num_padded = read_padded(num_rows_);
    // No further rows: a caller may clamp the result in place on every step.
    run(op, step, {.num_gathered_rows = num_padded});
    return gathered_prefixes(num_padded);
  }

  step.num_gathered_rows = read_padded(kMaxCount);
  const std::vector<Tensor> tables = read_gather_out(op, out, in, step.num_gathered_rows);
  run(op, step, {}, tables);
  if (overlap(tables, groups_, &Group::gathered)) mark_gathered_dirty(num_rows_);
  py::tuple results(num_groups());
  for (int g = 0; g < num_groups(); ++g) {
    mark_written(py::make_tuple(tables[g].object()));
    results[g] = prefix_of(tables[g], 0, step.num_gathered_rows);
  }
  return results;
}

py::tuple Table::prepare(py::handle idx_mapping, py::handle query_start_loc, py::handle positions,
                         py::handle num_reqs_padded, py::handle num_computed_tokens) {
  constexpr const char* op = "prepare";
  BatchTensors in = read_batch(op, idx_mapping, query_start_loc, positions);
  in.num_computed_tokens = read_num_computed_tokens(op, num_computed_tokens);

  Step step = {.batch = in.describe(in.idx_mapping.size(0)),
               .num_computed_tokens = indices_of(in.num_computed_tokens)};
  plan_slots(op, step, in, Tensor(), step.batch.num_tokens);
  plan_gather(op, step, in);
  const int num_reqs = step.batch.num_reqs;
  const int num_padded =
      num_reqs_padded.is_none()
          ? num_reqs
          : read_count(op, "num_reqs_padded", num_reqs_padded, num_reqs, num_rows_);
  run(op, step, {.tables = true, .num_gathered_rows = num_rows_});
  return py::make_tuple(gathered_prefixes(num_padded), slots_.prefix(step.batch.num_tokens));
}

void Table::gather_nothing(int num_reqs) {
  run("gather", {.num_idle_rows = num_rows_},
      {.num_gathered_rows = std::clamp(num_reqs, 0, num_rows_)});
}

BatchTensors Table::read_batch(const char* op, py::handle idx_mapping, py::handle query_start_loc,
                               py::handle positions) const {
  Tensor rows = read_index_vector(op, "idx_mapping", idx_mapping, device());
  return {.query_start_loc =
              read_index_vector(op, "query_start_loc", query_start_loc, device(), rows.size(0) + 1),
          .positions = read_index_vector(op, "positions", positions, device()),
          .idx_mapping = std::move(rows)};
}

Tensor Table::read_num_computed_tokens(const char* op, py::handle num_computed_tokens) const {
  if (num_computed_tokens.is_none()) return {};
  return read_index_vector(op, "num_computed_tokens", num_computed_tokens, device(), num_rows_);
}

Tensor Table::read_slots_out(const char* op, py::handle out) const {
  if (out.is_none()) return {};
  Tensor slots = read_out(op, out, {DType::kInt32, DType::kInt64}, slots_.rank(), device());
  if (is_grouped() && slots.size(0) != num_groups()) {
    slots.fail("must have a row for each of ", num_groups(), " groups, got shape ", slots.shape());
  }
  check_overlaps(op, [&] {
    for (const auto& group : groups_) {
      require_apart(slots, group->table, "the block table");
      require_apart(slots, group->gathered, "the gathered tables");
    }
  });
  return slots;
}

std::vector<Tensor> Table::read_gather_out(const char* op, py::handle out, const BatchTensors& in,
                                           int num_reqs) const {
  std::vector<Tensor> tables;
  for (const py::handle entry : read_per_group(op, "out", out, num_groups())) {
    Tensor table = read_out(op, entry, {DType::kInt32}, 2, device());
    const int width = groups_[tables.size()]->rows.width();
    if (table.size(0) < num_reqs || table.size(1) != width) {
      table.fail("must have at least ", num_reqs, " rows of ", width, ", got ", table.shape());
    }
    if (width > 1 && table.stride(1) != 1) {
      table.fail("must have packed rows, got a stride of ", table.stride(1), " within them");
    }
    in.require_apart_from(table, "out");
    tables.push_back(std::move(table));
  }
  if (overlap(tables, groups_, &Group::table)) {
    require_in_place(op);  // as in check_overlaps
    tables.front().fail("must not share memory with the block table, or with another group's");
  }
  return tables;
}

void Table::plan_slots(const char* op, Step& step, const BatchTensors& in, const Tensor& out,
                       int num_tokens) const {
  if (!out && num_tokens > slots_.size(-1)) {
    in.positions.fail("must have at most max_num_batched_tokens = ", slots_.size(-1),
                      " entries, got ", num_tokens);
  }
  const Tensor& slots = out ? out : slots_;
  check_overlaps(op, [&] { in.require_apart_from(slots, out ? "out" : "the slot buffer"); });
  step.slots = slots_of(slots, num_tokens);
  step.slots_group_stride = is_grouped() ? slots.stride(0) * size_of(slots.dtype()) : 0;
}

void Table::plan_gather(const char* op, Step& step, const BatchTensors& in) const {
  const int num_reqs = step.batch.num_reqs;
  if (num_reqs > num_rows_) {
    in.idx_mapping.fail("must have at most max_num_reqs = ", num_rows_, " entries, got ", num_reqs);
  }
  check_overlaps(op, [&] {
    for (const auto& group : groups_) in.require_apart_from(group->gathered, "the gathered tables");
  });
  step.num_gathered_rows = num_reqs;
  step.num_idle_rows = num_rows_ - num_reqs;
}

py::object Table::finish_slots(const Tensor& out, int num_tokens) {
  if (!out) return slots_.prefix(num_tokens);
  mark_written(py::make_tuple(out.object()));
  return prefix_of(out, out.rank() - 1, num_tokens);
}

py::tuple Table::gathered_prefixes(int num_reqs) {
  py::tuple views(num_groups());
  for (int g = 0; g < num_groups(); ++g) views[g] = groups_[g]->gathered.prefix(num_reqs);
  return views;
}

}  // namespace slotmap::block_table
