// The one exception type of the core.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace mxrec {

// The values are TensorFlow's status codes.
enum class Code {
  kInvalidArgument = 3,
  kDeadlineExceeded = 4,
  kResourceExhausted = 8,
  kFailedPrecondition = 9,
  kAborted = 10,
  kInternal = 13,
  kDataLoss = 15,
};

class Error : public std::runtime_error {
 public:
  Error(Code code, const std::string& message) : std::runtime_error(message), code_(code) {}
  Code code() const { return code_; }

 private:
  Code code_;
};

template <class... Parts>
std::string Text(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void Fail(Code code, const Parts&... parts) {
  throw Error(code, Text(parts...));
}

// Throws kInvalidArgument unless `holds`.
template <class... Parts>
void Require(bool holds, const Parts&... parts) {
  if (!holds) Fail(Code::kInvalidArgument, parts...);
}

}  // namespace mxrec
