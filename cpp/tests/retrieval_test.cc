#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <random>
#include <thread>

#include "core/base/threads.h"
#include "core/table/shard.h"
#include "core/table/top_k.h"

namespace mxrec {
namespace {

ShardOptions Options(int64_t dim, int64_t capacity) {
  SetThreads(16);
  ShardOptions options;
  options.name = "test";
  options.dim = dim;
  options.index.capacity = capacity;
  options.index.on_full = FindPolicy("lru");
  return options;
}

void LookUp(Shard& shard, const std::vector<int64_t>& ids, const Moment& moment) {
  std::vector<float> rows(ids.size() * shard.options().dim);
  std::vector<int32_t> context(LookupContext::Ints(ids.size()));
  shard.Lookup({ids}, Bags(ids.size()), moment, rows.data(), context.data());
}

TEST_CASE("top-k gives the bits of a plain loop at every level") {
  constexpr int64_t kRows = 4999, kQueries = 6, kBest = 9;
  std::mt19937 random(1);
  for (const int64_t dim : {3, 18}) {
    std::vector<float> rows(kRows * dim), queries(kQueries * dim);
    for (std::vector<float>* numbers : {&rows, &queries}) {
      for (float& number : *numbers) number = static_cast<int>(random() % 9) / 3.0f - 1;
    }
    std::vector<int64_t> ids(kRows);
    for (int64_t i = 0; i < kRows; ++i) ids[i] = Mix(i);
    Shard shard(Options(dim, kRows));
    shard.Upsert(ids, {rows.data(), kRows, dim});

    std::vector<float> expected_scores;
    std::vector<int64_t> expected_ids;
    for (int64_t query = 0; query < kQueries; ++query) {
      std::vector<std::pair<float, int64_t>> all;
      for (int64_t i = 0; i < kRows; ++i) {
        float sum = 0;
        for (int64_t j = 0; j < dim; ++j) sum += rows[i * dim + j] * queries[query * dim + j];
        all.emplace_back(-sum, ids[i]);
      }
      std::partial_sort(all.begin(), all.begin() + kBest, all.end());
      for (int64_t i = 0; i < kBest; ++i) {
        expected_scores.push_back(-all[i].first);
        expected_ids.push_back(all[i].second);
      }
    }
    for (const std::string& level : SimdLevels()) {  // The best is the last.
      UseSimdLevel(level);
      std::vector<float> scores(kQueries * kBest);
      std::vector<int64_t> found(kQueries * kBest);
      shard.TopK({{queries.data(), kQueries, dim}, kBest, 0, scores.data(), found.data()});
      CHECK(scores == expected_scores);
      CHECK(found == expected_ids);
    }
  }
}

TEST_CASE("draws have the probabilities of the counts after lookups beside them") {
  Shard shard(Options(1, 3000));
  std::vector<int64_t> bits(2000), ids(bits.size());
  std::vector<float> probabilities(bits.size());
  std::generate(bits.begin(), bits.end(), std::mt19937(2));
  const Draws draws = {1, bits, ids.data(), probabilities.data()};
  CHECK(shard.Sample(draws) == 0);

  std::mt19937 random(3);
  for (int round = 0; round < 30; ++round) {
    std::vector<int64_t> batch(300);
    for (int64_t& id : batch) id = random() % (random() % 20000 + 1);
    std::thread beside([&] {
      LookUp(shard, batch, {0, {}});
      LookUp(shard, batch, Moment::Uncounted());
    });
    shard.Sample(draws);
    beside.join();

    std::map<int64_t, double> counts;
    double total = 0;
    for (const Usage& usage : shard.MostUsed(3000)) total += counts[usage.id] = usage.count;
    REQUIRE(shard.Sample(draws) == total);
    int64_t wrong = 0;
    for (size_t i = 0; i < ids.size(); ++i) {
      wrong += probabilities[i] != static_cast<float>(counts.at(ids[i]) / total);
    }
    CHECK(wrong == 0);
  }
}

}  // namespace
}  // namespace mxrec
