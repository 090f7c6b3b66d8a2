// The one op by which tensors cross between ranks.
#include <algorithm>
#include <cstdlib>
#include <functional>
#include <future>
#include <string>
#include <utility>

#include "exchange/engine.h"
#include "ops/collective.h"
#include "ops/kernel.h"

namespace mxrec {
namespace {

enum Input { kName, kSignature, kAgreed, kSerial, kSizes, kSplitCount, kTensors };
enum Output { kSerialOut, kSizesOut, kTensorsOut };

const OpSpec kExchangeOp = {
    "MxrecExchange",
    // The first `split_count` tensors are dealt out by `sizes`; every rank gets all of the others.
    // `sizes` has a value for each rank, or k such runs, which the dealt tensors take in turn.
    // With none dealt, only its length counts: it is k, unless it is 0 and k is 1.
    // `signature` and `agreed` must be the same on all ranks.
    {"label: uint8", "signature: uint8", "agreed: int64", "serial: int64", "sizes: int64",
     "split_count: int64", "tensors: T"},
    // `received_sizes` are those of the first k tensors, a run for each.
    {"own_serial: int64", "received_sizes: int64", "received: T"},
    {"T: list(type) >= 1"}};

std::string Advice(const Error& error) {
  if (error.code() != Code::kDeadlineExceeded || ExchangesAreAsync()) return "";
  return ". On this TensorFlow each waiting exchange holds a thread, so make the session with "
         "config=mxrec.session_config()";
}

class TensorExchange final : public Exchange {
 public:
  TensorExchange(TF_OpKernelContext* raw, int ranks, std::function<void()> done)
      : raw_(raw), context_(raw), done_(std::move(done)) {
    Context& context = *context_;
    name = context.String(kName);
    signature = context.String(kSignature);
    for (const int64_t value : context.Input<int64_t>(kAgreed)) signature += Text(" ", value);
    serial = context.Scalar<int64_t>(kSerial, "serial");
    Require(serial >= kNextSerial, "serial must be -1 or an earlier exchange's, got ", serial);
    step = context.step();
    const int64_t split_count = context.Scalar<int64_t>(kSplitCount, "split_count");
    const Span<const int64_t> sizes = context.Input<int64_t>(kSizes);
    const int64_t count = context.num_inputs() - kTensors;
    runs_ = split_count > 0 ? sizes.size / ranks : std::max<int64_t>(sizes.size, 1);
    Require(runs_ >= 1 && runs_ <= count && (split_count <= 0 || sizes.size == runs_ * ranks), "<",
            name, ">: sizes must have one value for each of ", ranks, " ranks, got ", sizes.size);
    for (int column = 0; column < count; ++column) {
      AddColumn(kTensors + column, ranks,
                column < split_count ? &sizes[column % runs_ * ranks] : nullptr);
    }
  }

  char* Allocate(int column, const std::vector<int64_t>& entries) override {
    Context& context = *context_;
    const int64_t ranks = entries.size();
    if (column == 0) {
      *context.Output<int64_t>(kSerialOut, {}) = serial;
      received_sizes_ = context.Output<int64_t>(kSizesOut, {runs_ * ranks});
    }
    if (column < runs_) std::copy(entries.begin(), entries.end(), received_sizes_ + column * ranks);
    Shape shape = context.shape(kTensors + column);
    shape[0] = 0;
    for (const int64_t count : entries) shape[0] += count;
    const TF_DataType type = Tf().TF_TensorType(context.tensor(kTensors + column));
    return static_cast<char*>(
        context.Output(kTensorsOut + column, type, Tf().TF_DataTypeSize(type), shape));
  }

  void Finish(const std::optional<Error>& error) noexcept override {
    if (error) {
      FailKernel(raw_, Error(error->code(), error->what() + Advice(*error)));
    } else {
      context_.reset();  // With our references gone, later ops may reuse the tensors in place.
    }
    std::exchange(done_, nullptr)();
  }

 private:
  // `sizes` has a value for each rank, or is null if every rank gets the whole.
  void AddColumn(int input, int ranks, const int64_t* sizes) {
    Context& context = *context_;
    const TF_Tensor* tensor = context.tensor(input);
    const Shape shape = context.shape(input);
    Column column{static_cast<int64_t>(Tf().TF_DataTypeSize(Tf().TF_TensorType(tensor))), {}};
    Require(column.entry_bytes > 0 && !shape.empty(), "<", name,
            ">: only numeric tensors with at least one axis can be exchanged");
    for (size_t axis = 1; axis < shape.size(); ++axis) {
      Require(!__builtin_mul_overflow(column.entry_bytes, shape[axis], &column.entry_bytes), "<",
              name, ">: an entry is too large");
    }
    const char* data = static_cast<const char*>(Tf().TF_TensorData(tensor));
    if (sizes != nullptr) {
      int64_t dealt = 0;
      for (const int64_t size : Span<const int64_t>(sizes, ranks)) {
        Require(size >= 0 && size <= shape[0] - dealt, "<", name, ">: cannot send ", size,
                " more entries after ", dealt, " of ", shape[0]);
        column.parts.push_back({data + dealt * column.entry_bytes, size});
        dealt += size;
      }
    } else {
      column.parts.assign(ranks, {data, shape[0]});
    }
    columns.push_back(std::move(column));
  }

  TF_OpKernelContext* const raw_;
  std::optional<Context> context_;
  std::function<void()> done_;
  int64_t runs_ = 1;
  int64_t* received_sizes_ = nullptr;
};

// Returns at once, and calls `done` when the outputs or a failure are set.
void StartExchange(TF_OpKernelContext* raw, const std::function<void()>& done) noexcept {
  try {
    Engine* engine = Engine::Current();
    if (engine == nullptr) {
      Fail(Code::kFailedPrecondition, "this graph was built for several ranks, but there is one");
    }
    engine->Start(std::make_shared<TensorExchange>(raw, engine->ranks(), done));
  } catch (const std::exception&) {
    AbandonStep(Tf().TF_StepId(raw));
    FailKernel(raw, CurrentError());
    done();
  }
}

// TensorFlow's opaque callback is a std::function on the caller's stack, so it has to be copied.
// That is its C++ ABI, which any release may change, so only tested releases get this kernel.
void ComputeAsync(void*, TF_OpKernelContext* raw, void* done) noexcept {
  StartExchange(raw, *static_cast<const std::function<void()>*>(done));
}

void ComputeBlocking(void*, TF_OpKernelContext* raw) noexcept {
  const auto done = std::make_shared<std::promise<void>>();
  std::future<void> finished = done->get_future();
  StartExchange(raw, [done] { done->set_value(); });
  finished.wait();
}

using NewAsyncKernelBuilder = TF_KernelBuilder* (*)(const char*, const char*,
                                                    void* (*)(TF_OpKernelConstruction*),
                                                    decltype(&ComputeAsync), void (*)(void*));

// The test matrix runs ComputeAsync on these.
constexpr const char* kTestedReleases[] = {"2.16.", "2.22."};

bool IsTestedRelease() {
  const auto version = reinterpret_cast<const char* (*)()>(FindTfFunction("TF_Version"));
  const std::string release = version == nullptr ? "" : version();
  // A nightly build or a candidate, such as 2.22.0-rc1, is not its release.
  if (release.find_first_not_of("0123456789.") != std::string::npos) return false;
  return std::any_of(std::begin(kTestedReleases), std::end(kTestedReleases),
                     [&](const char* tested) { return release.rfind(tested, 0) == 0; });
}

// Null where the blocking kernel is to be used.
NewAsyncKernelBuilder FindAsyncKernelBuilder() {
  const char* forced = std::getenv("MXREC_BLOCKING_EXCHANGES");
  if ((forced != nullptr && std::string(forced) == "1") || !IsTestedRelease()) return nullptr;
  return reinterpret_cast<NewAsyncKernelBuilder>(FindTfFunction("TF_NewAsyncKernelBuilder"));
}

const NewAsyncKernelBuilder kNewAsync = FindAsyncKernelBuilder();

const bool kRegistered = RegisterOp(
    kExchangeOp, +[](const char* name) {
      return kNewAsync ? kNewAsync(name, "CPU", nullptr, ComputeAsync, nullptr)
                       : Tf().TF_NewKernelBuilder(name, "CPU", nullptr, ComputeBlocking, nullptr);
    });

}  // namespace

bool ExchangesAreAsync() { return kNewAsync != nullptr; }

void AbandonStep(int64_t step) noexcept {
  if (Engine* engine = Engine::Current()) engine->Abandon(step, CurrentError());
}

}  // namespace mxrec
