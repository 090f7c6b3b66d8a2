// One rank's side of one all-to-all.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/base/error.h"

namespace mxrec {

// An array of which each rank is sent a part. The parts may overlap.
struct Column {
  struct Part {
    const char* data;
    int64_t entries;
  };

  int64_t entry_bytes;
  std::vector<Part> parts;  // By rank.
};

// A subclass owns the memory on both sides, and must keep it for as long as it lives or until it
// finishes without an error: a transfer to a stalled rank cannot be called back.
class Exchange {
 public:
  static constexpr int64_t kNextSerial = -1;
  static constexpr int64_t kNoStep = 0;

  virtual ~Exchange() = default;

  // Memory for what arrives in a column, `entries[r]` from rank r, in rank order.
  virtual char* Allocate(int column, const std::vector<int64_t>& entries) = 0;
  // Called once, on any thread, with no lock held.
  virtual void Finish(const std::optional<Error>& error) noexcept = 0;

  // Exchanges of the same name and serial number meet. The number is the next for that name, or
  // that of an earlier exchange which this one continues, so that a reply finds its own request
  // even when steps run at once.
  std::string name;
  int64_t serial = kNextSerial;
  // Whatever must be the same on all ranks, in words fit for an error message.
  std::string signature;
  // Exchanges of one step fail together.
  int64_t step = kNoStep;
  std::vector<Column> columns;
};

}  // namespace mxrec
