// The rows of an update whose gradients are summed in the graph.
#pragma once

#include <cstdint>
#include <vector>

#include "core/index/index.h"

namespace mxrec {

// Gives the distinct slots that the tickets still hold, and notes that their rows are about to
// change. `members` gets the place among them of each position of each ticket, or else their
// number.
std::vector<int32_t> MergeTickets(Index& index, const std::vector<Ticket>& tickets,
                                  int32_t* members);

}  // namespace mxrec
