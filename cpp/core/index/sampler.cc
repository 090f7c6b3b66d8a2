#include "core/index/sampler.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <numeric>

#include "core/base/cpu.h"
#include "core/base/error.h"
#include "core/base/hash.h"
#include "core/base/threads.h"

namespace mxrec {
namespace {

constexpr int kChildBits = 4;
constexpr int64_t kChildren = 1 << kChildBits;
constexpr int64_t kDrawsPerTask = 256, kNodesPerTask = 1024, kAhead = 16;
constexpr uint32_t kSmallCounts = 1024;
constexpr size_t kMostTrees = 4;

// How many nodes of a level have some of the slots below `end` under them.
int64_t NodesOver(int64_t end, size_t level) {
  return ((end - 1) >> (kChildBits * (level + 1))) + 1;
}

float Power(uint32_t count, float power) { return std::pow(double(count), double{power}); }

// The child in whose share `rest` falls, which is then counted from that share's start. However the
// sums were rounded, it is one with a weight.
template <class T>
int64_t Descend(const T* level, int64_t node, double& rest) {
  const T* const children = level + node * kChildren;
  double starts[kChildren], sum = 0;
  uint32_t begun = 0;
  for (int64_t child = 0; child < kChildren; ++child) {
    starts[child] = sum;
    begun |= uint32_t{(children[child] > 0) && (sum <= rest)} << child;
    sum += children[child];
  }
  const int chosen = 31 - __builtin_clz(begun);
  rest -= starts[chosen];
  return node * kChildren + chosen;
}

}  // namespace

Sampler::Tree::Tree(float power, int64_t slots)
    : power_(power), slots_(slots), weights_(NodesOver(slots, 0) * kChildren) {
  for (uint32_t count = 0; count < kSmallCounts; ++count) powers_.push_back(Power(count, power));
  do {
    sums_.emplace_back(NodesOver(slots, sums_.size() + 1) * kChildren);
  } while (NodesOver(slots, sums_.size() - 1) > 1);
}

int64_t Sampler::Tree::bytes() const {
  int64_t bytes = weights_.bytes();
  for (const Array<double>& level : sums_) bytes += level.bytes();
  return bytes;
}

float Sampler::Tree::WeightOf(const Index& index, int64_t slot) const {
  if (!index.rows().live().Has(slot)) return 0;
  const uint32_t count = index.rows()[slot].count;
  return count < kSmallCounts ? powers_[count] : Power(count, power_);
}

void Sampler::Tree::AddUp(size_t level, int64_t node) {
  const auto sum = [](const auto* first) { return std::accumulate(first, first + kChildren, 0.0); };
  const int64_t first = node * kChildren;
  sums_[level][node] = level == 0 ? sum(&weights_[first]) : sum(&sums_[level - 1][first]);
}

// For a new tree, whose weights are zeros.
void Sampler::Tree::WeighAll(const Index& index) {
  const int64_t used = index.rows().slot_end();
  ParallelRanges(used, kNodesPerTask * kChildren, used, [&](int64_t slot, int64_t end) {
    for (; slot < end; ++slot) weights_[slot] = WeightOf(index, slot);
  });
  for (size_t level = 0; level < sums_.size(); ++level) {
    const int64_t nodes = NodesOver(used, level);
    ParallelRanges(nodes, kNodesPerTask, nodes, [&](int64_t node, int64_t end) {
      for (; node < end; ++node) AddUp(level, node);
    });
  }
}

void Sampler::Tree::Weigh(const Index& index, Span<const int32_t> slots) {
  for (int64_t i = 0; i < slots.size; ++i) {
    if (i + kAhead < slots.size) {
      Prefetch(&index.rows()[slots[i + kAhead]]);
      Prefetch(&weights_[slots[i + kAhead]]);
    }
    weights_[slots[i]] = WeightOf(index, slots[i]);
  }
  for (size_t level = 0; level < sums_.size(); ++level) {
    if (const int64_t nodes = NodesOver(index.rows().slot_end(), level); nodes < slots.size) {
      for (int64_t node = 0; node < nodes; ++node) AddUp(level, node);
    } else {
      for (const int64_t slot : slots) AddUp(level, slot >> (kChildBits * (level + 1)));
    }
  }
}

// All draws take one level before any takes the next, so that their cache misses overlap.
void Sampler::Tree::Draw(const Index& index, const Draws& draws, int64_t begin, int64_t end) const {
  const int64_t count = end - begin;
  int64_t nodes[kDrawsPerTask] = {};
  double rests[kDrawsPerTask];
  // Mixed, as the caller may have chosen this shard by the same bits.
  for (int64_t i = 0; i < count; ++i) {
    rests[i] = (Mix(draws.bits[begin + i]) >> 11) * 0x1p-53 * total();
  }
  for (size_t level = sums_.size() - 1; level-- > 0;) {
    for (int64_t i = 0; i < count; ++i) {
      nodes[i] = Descend(sums_[level].data(), nodes[i], rests[i]);
      if (level == 0) Prefetch(&weights_[nodes[i] * kChildren]);
    }
  }
  for (int64_t i = 0; i < count; ++i) {
    nodes[i] = Descend(weights_.data(), nodes[i], rests[i]);
    Prefetch(&index.rows()[nodes[i]]);
  }
  for (int64_t i = 0; i < count; ++i) {
    draws.ids[begin + i] = index.rows()[nodes[i]].id;
    draws.probabilities[begin + i] = weights_[nodes[i]] / total();
  }
}

void Sampler::NoteLookup(const Index& index, const LookupContext& context,
                         const Turnover& turnover) {
  LoseTrack();  // In case there is no memory for the list.
  if (static_cast<int64_t>(touched_.size()) > index.rows().slot_end() / 4) return;
  Append(touched_, turnover.victim_slots);
  for (int64_t part = 0; part < context.grouping.parts; ++part) {
    const int32_t* const slots = context.slots + context.grouping.starts[part];
    std::remove_copy(slots, slots + context.grouping.sizes[part], std::back_inserter(touched_),
                     kAbsent);
  }
  epoch_ = index.epoch();
  size_ = index.rows().size();
}

const Sampler::Tree& Sampler::Current(const Index& index, float power) {
  const int64_t needed = std::max<int64_t>(index.rows().slot_end(), 1);
  const auto is_outdated = [&](const Tree& tree) {
    return !Follows(index) || tree.slots() < needed;
  };
  trees_.erase(std::remove_if(trees_.begin(), trees_.end(), is_outdated), trees_.end());
  for (Tree& tree : trees_) tree.Weigh(index, touched_);
  touched_.clear();
  epoch_ = index.epoch();
  size_ = index.rows().size();

  for (const Tree& tree : trees_) {
    if (tree.power() == power) return tree;
  }
  if (trees_.size() == kMostTrees) trees_.erase(trees_.begin());
  Tree tree(power, std::min(2 * needed, index.rows().capacity()));
  tree.WeighAll(index);
  trees_.push_back(std::move(tree));
  return trees_.back();
}

double Sampler::Draw(const Index& index, const Draws& draws) {
  Require(draws.power >= 0 && draws.power <= kMostPower, "power must be from 0 to ", kMostPower,
          ", got ", draws.power);
  const Tree& tree = Current(index, draws.power);
  const int64_t count = draws.bits.size;
  if (tree.total() == 0) {
    std::fill_n(draws.ids, count, 0);
    std::fill_n(draws.probabilities, count, 0.0f);
    return 0;
  }
  ParallelRanges(count, kDrawsPerTask, 4 * count,
                 [&](int64_t begin, int64_t end) { tree.Draw(index, draws, begin, end); });
  return tree.total();
}

int64_t Sampler::bytes() const {
  int64_t bytes = 0;
  for (const Tree& tree : trees_) bytes += tree.bytes();
  return bytes;
}

}  // namespace mxrec
