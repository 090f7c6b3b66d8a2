#include <doctest/doctest.h>

#include <atomic>
#include <numeric>
#include <random>
#include <thread>

#include "core/base/threads.h"
#include "core/table/cached_shard.h"

namespace mxrec {
namespace {

constexpr int64_t kCacheSlots = 16, kIds = 120;
using Ids = std::vector<int64_t>;

// Does what the graph does, for rows of one number that SGD adds 1 to for each occurrence.
class Graph {
 public:
  Graph() : shard_(Options()) {}

  std::vector<float> Read(const Ids& ids) {
    return Gather([&](const AllocateLocated& out) { return shard_.PlanRead({ids}, out); });
  }

  // A run that `fails` writes the device's rows, and never says so.
  std::vector<float> Step(const Ids& ids, bool fails = false) {
    std::vector<int32_t> memory(LookupContext::Ints(ids.size())), inverse(ids.size());
    const std::vector<float> read = Gather([&](const AllocateLocated& out) {
      return shard_.PlanLookup({ids}, {0, {}}, memory.data(), out);
    });
    std::vector<float> below;
    const CachedUpdate plan =
        shard_.PlanUpdate({"sgd", {}}, std::vector<float>{1}, {shard_.ReadContext(memory)}, 0,
                          inverse.data(), [&](int64_t rows) {
                            below.resize(rows);
                            return std::pair(below.data(), below.data());
                          });
    std::this_thread::yield();
    const size_t above = plan.above.size();
    for (const size_t member : inverse) {
      if (member < above) {
        device_[plan.above[member]] = device_[plan.above[member]] + !fails;
      } else {
        below[member - above] += !fails;
      }
    }
    for (size_t i = 0; i < below.size(); ++i) {
      if (plan.arriving[i] != shard_.spare_row()) device_[plan.arriving[i]] = below[i] + fails;
    }
    std::vector<float> down;
    for (const int32_t cache_slot : plan.leaving) down.push_back(device_[cache_slot]);
    for (const int32_t place : plan.returning) down.push_back(below[place]);
    const std::vector<int32_t> finite(above + below.size(), 1);
    if (!fails) shard_.ConfirmUpdate(plan.pin->number, true, finite, down, {});
    return read;
  }

  CachedShard& shard() { return shard_; }

 private:
  static ShardOptions Options() {
    SetThreads(16);
    SetWarningSink([](const std::string&) {});
    ShardOptions options;
    options.name = "test";
    options.index.capacity = kIds;
    options.index.preallocate = false;
    options.initial_values.random.scale = 0;
    options.storage = {20, kIds - kCacheSlots - 20, "/tmp"};
    return options;
  }

  template <class Plan>
  std::vector<float> Gather(const Plan& plan) {
    std::vector<int32_t> cache_slots, places;
    std::vector<float> extras, rows;
    const std::shared_ptr<CachePin> pin = plan([&](int64_t size, int64_t below) {
      cache_slots.resize(size);
      places.resize(size);
      extras.resize(kFixedExtras + below);
      return Located{cache_slots.data(), places.data(), extras.data()};
    });
    std::this_thread::yield();
    for (size_t i = 0; i < cache_slots.size(); ++i)
      rows.push_back(device_[cache_slots[i]] + extras[places[i]]);
    return rows;
  }

  CachedShard shard_;
  // A row may be written while another run copies it to take it down. That copy is then dropped.
  std::atomic<float> device_[kCacheSlots + 2] = {};
};

TEST_CASE("runs that overlap or fail move rows through a device's cache, and lose none") {
  constexpr int kThreads = 4;
  Graph graph;
  std::vector<float> counts(kIds);
  std::vector<int> wrong(kThreads);
  std::vector<std::thread> threads;
  for (int own = 0; own < kThreads; ++own) {
    threads.emplace_back([&, own] {
      std::mt19937_64 random(own);
      for (int turn = 0; turn < 100; ++turn) {
        Ids ids(6);
        for (int64_t& id : ids) id = random() % (random() % (kIds / kThreads) + 1) * kThreads + own;
        const bool trains = turn % 4 > 1;
        const std::vector<float> rows = turn % 4 == 0 ? graph.Read(ids) : graph.Step(ids, !trains);
        for (size_t i = 0; i < ids.size(); ++i) wrong[own] += rows[i] != counts[ids[i]];
        for (const int64_t id : ids) counts[id] += trains;
        if (turn % 10 != 9) continue;
        graph.shard().Remove(Ids{ids[0]});
        counts[ids[0]] = 0;
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  Ids all(kIds);
  std::iota(all.begin(), all.end(), 0);
  CHECK(wrong == std::vector<int>(kThreads));
  CHECK(graph.Read(all) == counts);
  const Stats stats = graph.shard().GetStats();
  CHECK_GT(stats[12], 0);
  CHECK_GT(stats[13], 0);
}

}  // namespace
}  // namespace mxrec
