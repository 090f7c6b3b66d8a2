// Sampler: draws an index's rows at random, by their counts to a power.
//
// A slot's weight is that power, or 0 if it is free. The weights are the leaves of a sum tree, in
// which each node is the sum of 16 below it. A draw walks down from the root.
//
// A training lookup only leaves a list of the slots that it has touched. The next draw weighs those
// anew, and adds up their ancestors anew, so no rounding accumulates. Whatever else adds or drops
// rows moves the index's epoch or its size, and the next draw then weighs all slots. There is no
// tree and no list until the first draw. The shard's lock guards it, held exclusively.
#pragma once

#include <cstdint>
#include <vector>

#include "core/base/memory.h"
#include "core/base/span.h"
#include "core/index/index.h"

namespace mxrec {

// Above this, the sum of the weights might not be a finite float.
inline constexpr float kMostPower = 2;

struct Draws {
  float power;
  Span<const int64_t> bits;  // A random number for each draw.
  int64_t* ids;
  float* probabilities;
};

class Sampler {
 public:
  // Whether it knows of all that has happened to the index so far.
  bool Follows(const Index& index) const {
    return epoch_ == index.epoch() && size_ == index.rows().size();
  }
  // For a lookup that has counted, if it followed the index until then.
  void NoteLookup(const Index& index, const LookupContext& context, const Turnover& turnover);
  // For any other change of counts.
  void LoseTrack() { epoch_ = -1; }

  // Gives the sum of the weights. If that is 0, so is each probability, and the ids mean nothing.
  double Draw(const Index& index, const Draws& draws);

  int64_t bytes() const;

 private:
  class Tree {
   public:
    Tree(float power, int64_t slots);

    float power() const { return power_; }
    int64_t slots() const { return slots_; }
    int64_t bytes() const;
    double total() const { return sums_.back()[0]; }

    void WeighAll(const Index& index);
    void Weigh(const Index& index, Span<const int32_t> slots);
    // The total must not be 0.
    void Draw(const Index& index, const Draws& draws, int64_t begin, int64_t end) const;

   private:
    float WeightOf(const Index& index, int64_t slot) const;
    void AddUp(size_t level, int64_t node);

    float power_;
    int64_t slots_;
    std::vector<float> powers_;  // Of the small counts.
    Array<float> weights_;
    std::vector<Array<double>> sums_;  // By level, from the leaves' parents to the root.
  };

  const Tree& Current(const Index& index, float power);

  std::vector<Tree> trees_;  // One for each of the latest few powers.
  std::vector<int32_t> touched_;
  int64_t epoch_ = -1;
  int64_t size_ = 0;
};

}  // namespace mxrec
