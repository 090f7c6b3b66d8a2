// What it takes to write a TensorFlow op on the C API.
//
// TensorFlow 1.15 cannot read attributes through that API, so ops take every setting as an input:
// text as a uint8 vector, and an absent optional value as an empty tensor. They declare no output
// shapes; the Python side sets them.
#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <vector>

#include "core/base/error.h"
#include "core/base/span.h"
#include "ops/tf_api.h"

namespace mxrec {

using Shape = std::vector<int64_t>;

template <class T>
inline constexpr TF_DataType kDataType = TF_DataType{};
template <>
inline constexpr TF_DataType kDataType<float> = TF_FLOAT;
template <>
inline constexpr TF_DataType kDataType<int32_t> = TF_INT32;
template <>
inline constexpr TF_DataType kDataType<int64_t> = TF_INT64;
template <>
inline constexpr TF_DataType kDataType<uint8_t> = TF_UINT8;

struct TfDeleter {
  void operator()(TF_Tensor* tensor) const { Tf().TF_DeleteTensor(tensor); }
  void operator()(TF_Status* status) const { Tf().TF_DeleteStatus(status); }
};
using Tensor = std::unique_ptr<TF_Tensor, TfDeleter>;
using Status = std::unique_ptr<TF_Status, TfDeleter>;

// Turns a failed status into an Error.
void CheckStatus(const Status& status);

// One run of a kernel. The views that it hands out last as long as it does.
class Context {
 public:
  explicit Context(TF_OpKernelContext* context);

  int num_inputs() const { return Tf().TF_NumInputs(context_); }
  // The same for all kernels in one run of a session or function.
  int64_t step() const { return Tf().TF_StepId(context_); }
  Shape shape(int index);
  const TF_Tensor* tensor(int index);
  // Another reference to an input, which may outlast this run.
  Tensor Keep(int index);

  // An input's elements, whatever its shape.
  template <class T>
  Span<const T> Input(int index) {
    const TF_Tensor* input = tensor(index);
    return {static_cast<const T*>(Tf().TF_TensorData(input)),
            static_cast<int64_t>(Tf().TF_TensorByteSize(input) / sizeof(T))};
  }

  template <class T>
  T Scalar(int index, const char* what) {
    const Span<const T> values = Input<T>(index);
    Require(values.size == 1, what, " must be a scalar, got ", values.size, " values");
    return values[0];
  }

  std::string String(int index);

  template <class T>
  T* Output(int index, const Shape& shape) {
    return static_cast<T*>(Output(index, kDataType<T>, sizeof(T), shape));
  }
  void* Output(int index, TF_DataType type, int64_t element_bytes, const Shape& shape);
  void SetOutput(int index, Tensor tensor);

 private:
  TF_OpKernelContext* context_;
  Status status_;
  std::vector<Tensor> inputs_;
  std::vector<Tensor> outputs_;
};

// The exception being handled. None may cross into TensorFlow, so it ends in FailKernel.
Error CurrentError();
void FailKernel(TF_OpKernelContext* context, const Error& error) noexcept;

using Compute = void (*)(void*, TF_OpKernelContext*);

template <void (*Body)(Context&)>
void Kernel(void*, TF_OpKernelContext* raw) noexcept {
  try {
    Context context(raw);
    Body(context);
  } catch (const std::exception&) {
    FailKernel(raw, CurrentError());
  }
}

struct OpSpec {
  const char* name;
  std::vector<const char*> inputs;
  std::vector<const char*> outputs;
  std::vector<const char*> attrs = {};
  bool stateful = true;
};

// Call these from a static initializer: tf.load_op_library wraps the ops that are registered while
// it loads the file. A failure is kept for RegistrationError(), since nothing could catch it there.
bool RegisterOp(const OpSpec& spec, Compute compute) noexcept;
bool RegisterOp(const OpSpec& spec, TF_KernelBuilder* (*make_kernel)(const char* name)) noexcept;
const std::string& RegistrationError();

}  // namespace mxrec
