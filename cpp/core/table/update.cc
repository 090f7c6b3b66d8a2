// Shard::Update: sums each id's gradients in order of occurrence, and applies a rule once per id.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <mutex>
#include <numeric>

#include "core/base/error.h"
#include "core/base/threads.h"
#include "core/table/shard.h"

namespace mxrec {
namespace {

// The gradient of each group of one part.
void SumPart(const Grouping& grouping, int64_t part, const float* gradient, int64_t dim,
             float* sums) {
  const int64_t start = grouping.starts[part];
  std::fill_n(sums, grouping.sizes[part] * dim, 0.0f);
  ActiveKernels().scatter_add(gradient, dim,
                              {grouping.sources + start, grouping.starts[part + 1] - start},
                              grouping.members + start, nullptr, sums);
}

}  // namespace

void CheckRule(const RuleKernel& rule, const StateLayout& layout, Span<const float> hyper,
               int64_t dim) {
  Require(hyper.size == rule.hyper_count && layout.width() == rule.vectors * dim + rule.scalars,
          "the rule ", rule.name, " got ", hyper.size, " hyperparameters and a state of ",
          layout.width());
  const char* fault = rule.fault(hyper.data);
  if (hyper[0] < 0) fault = "the learning rate must not be negative";
  if (!ActiveKernels().all_finite(hyper.data, hyper.size)) fault = "all must be finite";
  if (fault == nullptr) return;
  std::string values;
  for (const float value : hyper) values += Text(values.empty() ? "" : ", ", value);
  Fail(Code::kInvalidArgument, "the hyperparameters of ", rule.name, " are ", values, ", but ",
       fault);
}

std::vector<Ticket> Shard::ReadTickets(const std::vector<Gradient>& gradients) const {
  std::vector<Ticket> tickets;
  for (const auto& [memory, values] : gradients) {
    tickets.push_back(Ticket::Read(memory, serial_, options_.index.capacity));
    const int64_t wanted = tickets.back().header->gradient_rows;
    Require(values.rows == wanted && values.dim == options_.dim, "a gradient must have shape [",
            wanted, ", ", options_.dim, "] like its embedding, got [", values.rows, ", ",
            values.dim, "]");
  }
  return tickets;
}

bool Shard::Accumulate(int64_t runs, const std::vector<Gradient>& gradients, int64_t least_ids,
                       const AllocateGradient& allocate) {
  Require(runs >= 1, "accumulation_steps must be at least 1, got ", runs);
  Require(least_ids >= 0 && least_ids <= options_.index.capacity, "it cannot pad a gradient to ",
          least_ids, " rows");
  const std::vector<Ticket> tickets = ReadTickets(gradients);
  notices_.no_update.Spend();

  const std::lock_guard<FairLock> guard(lock_);
  if (!accumulator_) accumulator_.emplace(index_, serial_, options_.dim);
  for (size_t t = 0; t < tickets.size(); ++t) {
    accumulator_->Add(tickets[t], gradients[t].values.data);
  }
  int64_t& accumulated = index_.counters().accumulated;
  if (++accumulated < runs) {
    accumulator_->TakeNothing(least_ids, allocate);
    return false;
  }
  accumulator_->Take(runs, least_ids, allocate);
  accumulated = 0;
  return true;
}

void Shard::Update(const StateLayout& layout, Span<const float> hyper,
                   const std::vector<Gradient>& gradients) {
  const RuleKernel& rule = FindRule(layout.rule);
  CheckRule(rule, layout, hyper, options_.dim);
  Rows& storage = rows();
  const std::vector<Ticket> tickets = ReadTickets(gradients);

  std::unique_lock<FairLock> guard(lock_);
  const bool restarts = !storage.layout().Matches(layout);
  const std::string old_rule = restarts ? storage.layout().rule : "";
  storage.UseLayout(layout, index_.rows().slot_end());
  Counters& counters = index_.counters();
  if (restarts) {
    counters.step = 0;
    lineage_ = {"", lineage_.marks + 1};  // Every row's state is new, so no delta would do.
  }
  const int64_t nonfinite =
      tickets.size() == 1
          ? ApplyGradient(tickets[0], gradients[0].values.data, true, rule, hyper.data)
          : ApplyGradients(tickets, gradients, rule, hyper.data);
  ++counters.step;
  counters.nonfinite += nonfinite;
  guard.unlock();

  WarnOfNewRule(old_rule, layout.rule);
  WarnAfterUpdate(nonfinite);
}

// Sums and updates one part at a time, while its sums are in the cache.
int64_t Shard::ApplyGradient(const Ticket& ticket, const float* gradient, bool redeem,
                             const RuleKernel& rule, const float* hyper) {
  const Grouping& grouping = ticket.grouping;
  const int64_t dim = options_.dim;
  std::atomic<int64_t> nonfinite{0};
  ParallelFor(grouping.parts, ticket.header->ids, [&](int64_t part) {
    const int64_t size = grouping.sizes[part];
    const Buffer<int32_t> slots(size);
    const Buffer<float> sums(size * dim);
    if (redeem) {
      index_.Redeem(ticket, part, slots.data());
    } else {
      std::copy_n(ticket.slots + grouping.starts[part], size, slots.data());
    }
    SumPart(grouping, part, gradient, dim, sums.data());
    rows_->BeforeWriting({slots.data(), size});
    nonfinite += rule.update({{slots.data(), size},
                              sums.data(),
                              rows_->values(0),
                              rows_->state(0),
                              dim,
                              hyper,
                              index_.counters().step + 1});
  });
  return nonfinite;
}

// Sums each lookup's gradient by id, then treats those sums as one batch whose ids are slots.
int64_t Shard::ApplyGradients(const std::vector<Ticket>& tickets,
                              const std::vector<Gradient>& gradients, const RuleKernel& rule,
                              const float* hyper) {
  const int64_t dim = options_.dim;
  std::vector<std::pair<size_t, int64_t>> parts;  // A ticket and one of its parts.
  std::vector<int64_t> offsets = {0};
  for (size_t t = 0; t < tickets.size(); ++t) {
    for (int64_t part = 0; part < tickets[t].grouping.parts; ++part) {
      parts.emplace_back(t, part);
      offsets.push_back(offsets.back() + tickets[t].grouping.sizes[part]);
    }
  }
  const int64_t size = offsets.back();
  const Buffer<int32_t> slots(size);
  const Buffer<int64_t> wide_slots(size);
  const Buffer<float> sums(size * dim);
  const Batch batch = {{wide_slots.data(), size}, {}, kAbsent};
  batch.Check();
  // One at a time, as two tickets may name one record.
  for (size_t i = 0; i < parts.size(); ++i) {
    index_.Redeem(tickets[parts[i].first], parts[i].second, &slots[offsets[i]]);
  }
  ParallelFor(parts.size(), size, [&](int64_t i) {
    const auto [t, part] = parts[i];
    SumPart(tickets[t].grouping, part, gradients[t].values.data, dim, &sums[offsets[i] * dim]);
    std::copy(&slots[offsets[i]], &slots[offsets[i + 1]], &wide_slots[offsets[i]]);
  });

  const Buffer<int32_t> memory(Ticket::Ints(size));
  const Ticket merged = Ticket::In(memory.data(), size);
  *merged.header = {serial_, 0, size, size};
  Groups groups(batch, merged.grouping);
  ParallelFor(merged.grouping.parts, size, [&](int64_t part) {
    const Span<const int64_t> distinct = groups.Form(part);
    std::copy(distinct.begin(), distinct.end(), merged.slots + merged.grouping.starts[part]);
  });
  return ApplyGradient(merged, sums.data(), false, rule, hyper);
}

}  // namespace mxrec
