// The ops of a training step, each on a set of tables. mxrec/backends/native.py calls them.
#include "core/table/table_set.h"
#include "ops/collective.h"
#include "ops/handles.h"
#include "ops/lists.h"

namespace mxrec {
namespace {

TableSet TablesInput(Context& context, Inputs& inputs, int64_t count) {
  std::vector<std::shared_ptr<Shard>> shards;
  for (int64_t i = 0; i < count; ++i) {
    shards.push_back(FindShard(context.Scalar<int64_t>(inputs.Next(), "a table's handle")));
  }
  return TableSet(std::move(shards));
}

enum class Kind { kCounted, kUncounted, kReadOnly };

template <Kind kKind>
void Lookup(Context& context) {
  constexpr bool kTraining = kKind != Kind::kReadOnly, kCounted = kKind == Kind::kCounted;
  const KernelScope scope;
  const Span<const RequestForm> forms = FormsInput<RequestForm>(context);
  const int64_t count = forms.size;
  Inputs inputs(context, kCounted ? 3 : 1);
  const TableSet tables = TablesInput(context, inputs, count);
  std::vector<TableSet::Query> queries;
  for (int64_t i = 0; i < count; ++i) {
    const ShardOptions& options = tables[i].options();
    AwaitPlans(tables[i].serial());
    AboutTable(options.name, [&] {
      const Request request = RequestInput(context, inputs, forms[i]);
      const int64_t ids = request.batch.ids.size;
      const Bags bags(ids, request.splits);
      queries.push_back(
          {request.batch, bags, context.Output<float>(i, {bags.results(), options.dim}),
           kTraining ? context.Output<int32_t>(count + i, {LookupContext::Ints(ids)}) : nullptr});
    });
  }
  inputs.RequireEnd();
  if (kTraining) {
    tables.Lookup(queries, kCounted ? MomentInput(context, 1) : Moment::Uncounted());
  } else {
    tables.Read(queries);
  }
}

struct ChangeForm {
  int64_t gradients;    // How many pairs of a lookup context and a gradient the table has.
  int64_t state_width;  // How many of `first_states` are its own.
};

enum UpdateInput { kRule = 1, kFirstStates, kHyper, kRuns, kHandles };

// Each table's layout, from the inputs `forms`, `rule` and `first_states`.
std::vector<StateLayout> LayoutsInput(Context& context) {
  const std::string rule = context.String(kRule);
  Span<const float> states = context.Input<float>(kFirstStates);
  std::vector<StateLayout> layouts;
  for (const ChangeForm& form : FormsInput<ChangeForm>(context)) {
    const int64_t width = form.state_width;
    Require(form.gradients >= 1 && width >= 0 && width <= states.size,
            "each table must have a gradient, and its part of first_states");
    layouts.push_back({rule, {states.data, states.data + width}});
    states = {states.data + width, states.size - width};
  }
  return layouts;
}

// Each table's layout and gradients, from the lists `contexts` and `gradients`, which come last.
std::vector<TableSet::Change> ChangesInput(Context& context, Inputs& inputs,
                                           const TableSet& tables) {
  const Span<const ChangeForm> forms = FormsInput<ChangeForm>(context);
  std::vector<TableSet::Change> changes;
  for (StateLayout& layout : LayoutsInput(context)) {
    std::vector<Gradient> gradients;
    for (int64_t g = 0; g < forms[changes.size()].gradients; ++g) {
      gradients.push_back({context.Input<int32_t>(inputs.Next()), {}});
    }
    changes.push_back({std::move(layout), {}, std::move(gradients)});
  }
  for (int64_t i = 0; i < forms.size; ++i) {
    AboutTable(tables[i].options().name, [&] {
      for (Gradient& gradient : changes[i].gradients) {
        gradient.values = MatrixInput(context, inputs.Next(), "a gradient");
      }
    });
  }
  inputs.RequireEnd();
  return changes;
}

void Update(Context& context) {
  const KernelScope scope;
  const int64_t count = FormsInput<ChangeForm>(context).size;
  const Span<const float> hyper = context.Input<float>(kHyper);
  const bool own_hyper = context.shape(kHyper).size() == 2;
  Require(!own_hyper || context.shape(kHyper)[0] == count,
          "hyper must be a vector, or have a row for each table");
  const int64_t hyper_count = own_hyper ? hyper.size / count : hyper.size;

  Inputs inputs(context, kHandles);
  const TableSet tables = TablesInput(context, inputs, count);
  std::vector<TableSet::Change> changes = ChangesInput(context, inputs, tables);
  for (int64_t i = 0; i < count; ++i) {
    changes[i].hyper = {hyper.data + (own_hyper ? i * hyper_count : 0), hyper_count};
  }
  tables.Update(changes, context.Scalar<int64_t>(kRuns, "runs"));
  for (const TableSet::Change& change : changes) {
    for (const Gradient& gradient : change.gradients) NoteRunOf(gradient.context);
  }
}

// The first half of an update by a rule that has no kernel. For each table it gives the distinct
// rows that have a gradient, with their state and that gradient. A run that only accumulates gives
// no rows.
void Gather(Context& context) {
  const KernelScope scope;
  const int64_t count = FormsInput<ChangeForm>(context).size;
  const int64_t runs = context.Scalar<int64_t>(3, "runs");
  Inputs inputs(context, 4);
  const TableSet tables = TablesInput(context, inputs, count);
  const std::vector<TableSet::Change> changes = ChangesInput(context, inputs, tables);
  float* const steps = context.Output<float>(4 * count, {count});
  int64_t* const due = context.Output<int64_t>(4 * count + 1, {count});
  tables.ForEachTable(std::vector<int64_t>(count, kParallelIds), [&](int64_t i, Shard& shard) {
    const int64_t dim = shard.options().dim;
    const StateLayout& layout = changes[i].layout;
    int64_t size = 0;
    int32_t* memory = nullptr;
    due[i] = shard.Accumulate(runs, changes[i].gradients, 0, [&](int64_t ids) {
      size = ids;
      memory = context.Output<int32_t>(i, {LookupContext::Ints(ids)});
      return std::pair(memory, context.Output<float>(count + i, {ids, dim}));
    });
    steps[i] = shard.Gather(layout, LookupContext::In(memory, size),
                            context.Output<float>(2 * count + i, {size, dim}),
                            context.Output<float>(3 * count + i, {size, layout.width()}));
  });
}

// The second half. `lookups` are the contexts that the first half was given, whose plans end here.
void Scatter(Context& context) {
  const KernelScope scope;
  const std::vector<StateLayout> layouts = LayoutsInput(context);
  const int64_t count = layouts.size();
  const Span<const int64_t> due = context.Input<int64_t>(3);
  Require(due.size == count && context.num_inputs() > 4 + 4 * count,
          "the op's inputs are not as many as its forms say");
  Inputs inputs(context, 4);
  const TableSet tables = TablesInput(context, inputs, count);
  const Span<const ChangeForm> forms = FormsInput<ChangeForm>(context);
  Inputs lookups(context, 4 + 4 * count);
  tables.ForEachTable(std::vector<int64_t>(count, kParallelIds), [&](int64_t i, Shard& shard) {
    const LookupContext lookup_context = shard.ReadContext(context.Input<int32_t>(4 + count + i));
    const Span<const float> values = context.Input<float>(4 + 2 * count + i);
    const Span<const float> state = context.Input<float>(4 + 3 * count + i);
    const int64_t size = lookup_context.header->gradient_rows;
    Require(values.size == size * shard.options().dim && state.size == size * layouts[i].width(),
            "the rule ", layouts[i].rule, " must give as many rows and as much state as it got");
    if (due[i]) shard.Scatter(layouts[i], lookup_context, values.data, state.data);
    for (int64_t g = 0; g < forms[i].gradients; ++g) {
      const Span<const int32_t> lookup = context.Input<int32_t>(lookups.Next());
      shard.ReadContext(lookup);
      NoteRunOf(lookup);
    }
  });
}

// Adds one shard's gradients to its accumulator, for an update that the graph goes on with.
void Accumulate(Context& context, Shard& shard) {
  const auto allocate = [&](int64_t ids) {
    return std::pair(context.Output<int32_t>(0, {LookupContext::Ints(ids)}),
                     context.Output<float>(1, {ids, shard.options().dim}));
  };
  const int first = 3, lookups = (context.num_inputs() - first) / 2;
  std::vector<Gradient> gradients;
  for (int i = first; i < first + lookups; ++i) {
    gradients.push_back(
        {context.Input<int32_t>(i), MatrixInput(context, i + lookups, "a gradient")});
  }
  const Span<const int64_t> runs = context.Input<int64_t>(1);
  Require(runs.size == 1 || runs.size == 2, "runs must be a number, or that and this run's own");
  const bool due = shard.Accumulate(runs[0], gradients, context.Scalar<int64_t>(2, "least_ids"),
                                    allocate, runs.size == 2 ? runs[1] : -1);
  for (const Gradient& gradient : gradients) NoteRunOf(gradient.context);
  *context.Output<int64_t>(2, {}) = due;
}

void Sizes(Context& context) {
  Inputs inputs(context, 0);
  const TableSet tables = TablesInput(context, inputs, context.num_inputs());
  int64_t* sizes = context.Output<int64_t>(0, {tables.size()});
  for (int64_t i = 0; i < tables.size(); ++i) sizes[i] = tables[i].GetStats()[0];
}

// `sizes` holds each rank's result of Sizes.
void NoteSizes(Context& context) {
  const Span<const int64_t> sizes = context.Input<int64_t>(0);
  Inputs inputs(context, 1);
  const TableSet tables = TablesInput(context, inputs, context.num_inputs() - 1);
  std::vector<int64_t> own(sizes.size / tables.size());
  for (int64_t i = 0; i < tables.size(); ++i) {
    for (size_t rank = 0; rank < own.size(); ++rank) own[rank] = sizes[rank * tables.size() + i];
    tables[i].WarnIfSkewed(own);
  }
}

constexpr const char* kHandleList = "handles: N * int64";

[[maybe_unused]] const bool kRegistered[] = {
    RegisterOp(
        {"MxrecLookupTables",
         {"forms: int64", "now: int64", "wall_clock: int64", kHandleList, "requests: M * int64"},
         {"rows: N * float", "contexts: N * int32"},
         {"N: int >= 1", "M: int >= 1"}},
        Kernel<Collective<Lookup<Kind::kCounted>>>),
    RegisterOp({"MxrecUncountedLookupTables",
                {"forms: int64", kHandleList, "requests: M * int64"},
                {"rows: N * float", "contexts: N * int32"},
                {"N: int >= 1", "M: int >= 1"}},
               Kernel<Collective<Lookup<Kind::kUncounted>>>),
    RegisterOp({"MxrecReadTables",
                {"forms: int64", kHandleList, "requests: M * int64"},
                {"rows: N * float"},
                {"N: int >= 1", "M: int >= 1"}},
               Kernel<Collective<Lookup<Kind::kReadOnly>>>),
    RegisterOp({"MxrecUpdateTables",
                {"forms: int64", "rule: uint8", "first_states: float", "hyper: float",
                 "runs: int64", kHandleList, "contexts: M * int32", "gradients: M * float"},
                {},
                {"N: int >= 1", "M: int >= 1"}},
               Kernel<Collective<Update>>),
    RegisterOp({"MxrecGatherState",
                {"forms: int64", "rule: uint8", "first_states: float", "runs: int64", kHandleList,
                 "lookups: M * int32", "gradients: M * float"},
                {"contexts: N * int32", "sums: N * float", "rows: N * float", "states: N * float",
                 "steps: float", "due: int64"},
                {"N: int >= 1", "M: int >= 1"}},
               Kernel<Collective<Gather>>),
    RegisterOp(
        {"MxrecScatterState",
         {"forms: int64", "rule: uint8", "first_states: float", "due: int64", kHandleList,
          "contexts: N * int32", "rows: N * float", "states: N * float", "lookups: M * int32"},
         {},
         {"N: int >= 1", "M: int >= 1"}},
        Kernel<Collective<Scatter>>),
    RegisterOp({"MxrecSumGradients",
                {kHandle, "runs: int64", "least_ids: int64", "contexts: N * int32",
                 "gradients: N * float"},
                {"context: int32", "mean: float", "due: int64"},
                {"N: int >= 1"}},
               Kernel<Collective<BesidePlanner<Accumulate>>>),
    RegisterOp({"MxrecShardSizes", {kHandleList}, {"sizes: int64"}, {"N: int >= 1"}},
               Kernel<Collective<Sizes>>),
    RegisterOp({"MxrecWarnOfSkew", {"sizes: int64", kHandleList}, {}, {"N: int >= 1"}},
               Kernel<Collective<NoteSizes>>),
};

}  // namespace
}  // namespace mxrec
