// Entries: a resolved batch as a matrix with one row for each of its distinct slots.
//
//   entry    0       1                  2 ... used - 1       used ... size - 1
//   reads    zeros   default_value      a slot's row         zeros
//   for      holes   ids with no row    the ids with rows    padding, to a size that holds still
//
// A step reads that matrix once, expands it to the batch, and trains it on its own gradient. The
// ids are in the order in which they first occur, so both of those go through it mostly in order.
#pragma once

#include <cstdint>

#include "core/table/plan.h"

namespace mxrec {

inline constexpr int32_t kHoleEntry = 0, kAbsentEntry = 1, kFixedEntries = 2;

class Entries {
 public:
  // The plan must be resolved, and must outlive this.
  explicit Entries(Plan& plan);

  int64_t used() const { return used_; }

  // Writes the entry of each position of the batch, and a ticket for a gradient of `size` entries
  // into Ticket::Ints(size) numbers. The plan no longer gives slots after that.
  Ticket Write(int32_t* members, int64_t size, int32_t* ticket);

 private:
  Plan& plan_;
  int64_t used_;
};

}  // namespace mxrec
