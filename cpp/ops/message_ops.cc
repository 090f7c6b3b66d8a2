// The ops that put many tensors into one message for each parameter server, and take them out.
// TensorFlow makes a remote call for every tensor that crosses between two tasks.
//
// A message is a vector of the tensors' type. It begins with the number of bytes of each tensor's
// part, as int64, and goes on with those parts. mxrec/sharding/servers/messages.py calls these.
#include <algorithm>
#include <cstring>
#include <vector>

#include "ops/kernel.h"

namespace mxrec {
namespace {

constexpr int64_t kLengthBytes = sizeof(int64_t);
constexpr int64_t kMostReceivers = 1 << 16;

using Bytes = Span<const uint8_t>;

struct Type {
  TF_DataType code;
  int64_t bytes;
};

Type TypeOf(Context& context, int index) {
  const TF_DataType code = Tf().TF_TensorType(context.tensor(index));
  return {code, static_cast<int64_t>(Tf().TF_DataTypeSize(code))};
}

// Each receiver's part of a tensor: the next `sizes[r]` entries or, without sizes, all of it.
std::vector<Bytes> Cut(Context& context, int index, Span<const int64_t> sizes, int64_t receivers) {
  Bytes rest = context.Input<uint8_t>(index);
  if (sizes.empty()) return std::vector<Bytes>(receivers, rest);
  const Shape shape = context.shape(index);
  Require(sizes.size == receivers && !shape.empty(), "a tensor needs a size for each receiver");
  int64_t entries = shape[0];
  const int64_t entry_bytes = entries == 0 ? 0 : rest.size / entries;
  std::vector<Bytes> parts;
  for (const int64_t size : sizes) {
    Require(size >= 0 && size <= entries, "the sizes do not fit a tensor of ", shape[0],
            " entries");
    parts.push_back({rest.data, size * entry_bytes});
    rest = {rest.data + size * entry_bytes, rest.size - size * entry_bytes};
    entries -= size;
  }
  Require(entries == 0, "the sizes do not fit a tensor of ", shape[0], " entries");
  return parts;
}

void Pack(Context& context) {
  const int64_t receivers = context.Scalar<int64_t>(0, "receivers");
  Require(receivers >= 1 && receivers <= kMostReceivers, "receivers must be from 1 to ",
          kMostReceivers, ", got ", receivers);
  const int count = (context.num_inputs() - 1) / 2;
  const Type type = TypeOf(context, 1);
  std::vector<std::vector<Bytes>> parts;
  for (int i = 0; i < count; ++i) {
    parts.push_back(Cut(context, 1 + i, context.Input<int64_t>(1 + count + i), receivers));
  }
  for (int64_t receiver = 0; receiver < receivers; ++receiver) {
    int64_t total = count * kLengthBytes;
    for (const std::vector<Bytes>& own : parts) total += own[receiver].size;
    auto* header = static_cast<uint8_t*>(
        context.Output(receiver, type.code, type.bytes, {total / type.bytes}));
    uint8_t* body = header + count * kLengthBytes;
    for (const std::vector<Bytes>& own : parts) {
      std::memcpy(header, &own[receiver].size, kLengthBytes);
      header += kLengthBytes;
      body = std::copy(own[receiver].begin(), own[receiver].end(), body);
    }
  }
}

std::vector<Bytes> PartsOf(Bytes message, int64_t count) {
  int64_t start = count * kLengthBytes;
  Require(start <= message.size, "a message is shorter than its header");
  std::vector<Bytes> parts;
  for (int64_t i = 0; i < count; ++i) {
    int64_t size = 0;
    std::memcpy(&size, message.data + i * kLengthBytes, kLengthBytes);
    Require(size >= 0 && size <= message.size - start, "a message is shorter than it says");
    parts.push_back({message.data + start, size});
    start += size;
  }
  Require(start == message.size, "a message is longer than it says");
  return parts;
}

// Joins each tensor's parts from all messages. A width of 0 stands for a vector.
void Unpack(Context& context) {
  const Span<const int64_t> widths = context.Input<int64_t>(0);
  const Type type = TypeOf(context, 1);
  std::vector<std::vector<Bytes>> parts;
  for (int i = 1; i < context.num_inputs(); ++i) {
    parts.push_back(PartsOf(context.Input<uint8_t>(i), widths.size));
  }
  for (int64_t i = 0; i < widths.size; ++i) {
    Require(widths[i] >= 0 && widths[i] <= INT32_MAX, "a width cannot be ", widths[i]);
    const int64_t entry_bytes = std::max<int64_t>(widths[i], 1) * type.bytes;
    int64_t entries = 0;
    for (const std::vector<Bytes>& own : parts) {
      Require(own[i].size % entry_bytes == 0, "a message has no rows of width ", widths[i]);
      entries += own[i].size / entry_bytes;
    }
    const Shape shape = widths[i] == 0 ? Shape{entries} : Shape{entries, widths[i]};
    auto* out = static_cast<uint8_t*>(context.Output(i, type.code, type.bytes, shape));
    for (const std::vector<Bytes>& own : parts) out = std::copy(own[i].begin(), own[i].end(), out);
  }
}

[[maybe_unused]] const bool kRegistered[] = {
    RegisterOp({"MxrecPackMessages",
                {"receivers: int64", "tensors: N * T", "sizes: N * int64"},
                {"messages: M * T"},
                {"N: int >= 1", "M: int >= 1", "T: {int64, float}"}},
               Kernel<Pack>),
    RegisterOp({"MxrecUnpackMessages",
                {"widths: int64", "messages: M * T"},
                {"tensors: N * T"},
                {"N: int >= 1", "M: int >= 1", "T: {int64, float}"}},
               Kernel<Unpack>),
};

}  // namespace
}  // namespace mxrec
