#include "core/kernels/kernels.h"

#include <doctest/doctest.h>

#include <cmath>
#include <cstring>
#include <map>
#include <numeric>
#include <random>

#include "core/base/hash.h"

namespace mxrec {
namespace {

// Not a <random> distribution: those differ between standard libraries.
std::vector<float> Numbers(int64_t size, uint64_t seed) {
  std::mt19937 random(seed);
  std::vector<float> numbers(size);
  for (float& number : numbers) number = (random() % 2048 + 1) / 1024.0f;
  return numbers;
}

void Absorb(uint64_t& digest, const std::vector<float>& values) {
  for (const float value : values) {
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof(bits));
    digest = Mix(digest + bits);
  }
}

// The bits of first values and of three steps of every rule, at awkward widths.
uint64_t DigestOfResults() {
  const Kernels& kernels = ActiveKernels();
  const std::vector<int32_t> slots = {2, -1, 0};
  uint64_t digest = 0;
  for (const int64_t dim : {1, 7, 16, 29, 64, 133}) {
    std::vector<float> rows(3 * dim);
    for (const auto distribution :
         {Distribution::kUniform, Distribution::kNormal, Distribution::kTruncatedNormal}) {
      for (int64_t id = 0; id < 3; ++id)
        kernels.random_row({distribution, 0.5f, 2, 7}, id - 1, dim, &rows[id * dim]);
      Absorb(digest, rows);
    }
    for (const char* name :
         {"sgd", "momentum", "adagrad", "row_wise_adagrad", "adam", "adamw", "adamw_row", "ftrl"}) {
      const RuleKernel& rule = FindRule(name);
      const float hyper[] = {0.1f, name == std::string("ftrl") ? -0.5f : 0.9f, 0.99f, 0.01f, 0.02f,
                             0.03f};
      std::vector<float> state(3 * (rule.vectors * dim + rule.scalars) + 1, 1.0f);
      for (int64_t step = 1; step <= 3; ++step) {
        rule.update(
            {slots, Numbers(3 * dim, step).data(), rows.data(), state.data(), dim, hyper, step});
      }
      Absorb(digest, rows);
      Absorb(digest, state);
    }
  }
  return digest;
}

// The Python tests check these numbers against NumPy. This pins that they are the same everywhere:
// an id's first value must not change with the machine or the release.
TEST_CASE("every SIMD level and architecture gives the same bits") {
  for (const std::string& level : SimdLevels()) {
    UseSimdLevel(level);
    CAPTURE(level);
    CHECK_EQ(DigestOfResults(), 17003345075784040862u);
  }
}

TEST_CASE("every rule, at every level, skips just the rows whose step is not finite") {
  constexpr int64_t kRows = 70;
  std::vector<int32_t> slots(kRows);
  std::iota(slots.rbegin(), slots.rend(), 0);
  for (const int64_t dim : {1, 29, 512}) {
    std::map<std::string, std::vector<float>> results;  // By rule: the rows, then their state.
    for (const std::string& level : SimdLevels()) {
      UseSimdLevel(level);
      for (const RuleKernel& rule : ActiveKernels().rules) {
        CAPTURE(std::string(rule.name));
        const float hyper[] = {
            0.1f, rule.name == std::string("ftrl") ? -0.5f : 0.9f, 0.5f, 0.01f, 0.02f, 0.03f};
        const int64_t width = rule.vectors * dim + rule.scalars;
        const std::vector<float> before(kRows * (dim + width), 0.5f);
        std::vector<float> gradients = Numbers(kRows * dim, 1), expected = before, actual = before;
        const auto step = [&](const std::vector<int32_t>& at, std::vector<float>& all) {
          return rule.update(
              {at, gradients.data(), all.data(), all.data() + kRows * dim, dim, hyper, 1});
        };
        std::vector<int32_t> spared = slots;
        for (int64_t i = 0; i < kRows; i += 2) {
          gradients[i * dim + i / 2 % dim] = i % 4 ? INFINITY : NAN;
          spared[i] = -1;
        }
        CHECK_EQ(step(spared, expected), 0);
        CHECK_EQ(step(slots, actual), kRows / 2);
        CHECK(actual == expected);
        CHECK(actual != before);
        CHECK(actual == results.emplace(rule.name, actual).first->second);
      }
    }
  }
}

TEST_CASE("normal first values are the normal quantiles of uniform ones") {
  std::vector<float> uniform(kMostDim), normal(kMostDim);
  double worst = 0;
  for (int64_t id = 0; id < 100; ++id) {
    ActiveKernels().random_row({Distribution::kUniform, 0, 1, 3}, id, kMostDim, uniform.data());
    ActiveKernels().random_row({Distribution::kNormal, 0, 1, 3}, id, kMostDim, normal.data());
    for (int64_t j = 0; j < kMostDim; ++j) {
      worst = std::max(worst, std::fabs(std::erf(normal[j] / std::sqrt(2.0)) - uniform[j]));
    }
  }
  CHECK_LT(worst, 1e-6);
}

TEST_CASE("pooling sums weighted rows, fills included, at every level and width") {
  const std::vector<int32_t> at = {1, -2, 0, 1, -1};
  const std::vector<int64_t> splits = {0, 0, 3, 5};
  const std::vector<float> weights = {0.5f, 3, -2, 4, 0.25f};
  for (const std::string& level : SimdLevels()) {
    UseSimdLevel(level);
    for (const int64_t dim : {1, 7, 16, 33, 64, 157, 512}) {
      const std::vector<float> all = Numbers(4 * dim, dim);  // Two fills, then two rows.
      std::vector<float> sums(3 * dim, -1), expected(3 * dim);
      ActiveKernels().pool({&all[2 * dim], &all[0], dim}, at.data(), weights.data(), splits,
                           sums.data());
      for (int64_t i = 0; i < 5; ++i) {
        for (int64_t j = 0; j < dim; ++j)
          expected[(i < 3 ? 1 : 2) * dim + j] += weights[i] * all[(at[i] + 2) * dim + j];
      }
      CHECK(sums == expected);
    }
  }
}

}  // namespace
}  // namespace mxrec
