#include "ops/kernel.h"

#include <new>

#include "core/base/buffer.h"

namespace mxrec {
namespace {

// Below this size, malloc recycles memory by itself.
constexpr int64_t kRecycledBytes = 32 << 10;

std::string& FirstRegistrationError() {
  static std::string message;
  return message;
}

template <class MakeKernel>
bool Register(const OpSpec& spec, MakeKernel make_kernel) noexcept {
  try {
    const TfApi& tf = Tf();
    const Status status(tf.TF_NewStatus());
    TF_OpDefinitionBuilder* op = tf.TF_NewOpDefinitionBuilder(spec.name);
    for (const char* input : spec.inputs) tf.TF_OpDefinitionBuilderAddInput(op, input);
    for (const char* output : spec.outputs) tf.TF_OpDefinitionBuilderAddOutput(op, output);
    for (const char* attr : spec.attrs) tf.TF_OpDefinitionBuilderAddAttr(op, attr);
    tf.TF_OpDefinitionBuilderSetIsStateful(op, spec.stateful);
    tf.TF_OpDefinitionBuilderSetShapeInferenceFunction(op,
                                                       tf.TF_ShapeInferenceContextSetUnknownShape);
    tf.TF_RegisterOpDefinition(op, status.get());
    CheckStatus(status);
    tf.TF_RegisterKernelBuilder(spec.name, make_kernel(spec.name), status.get());
    CheckStatus(status);
    return true;
  } catch (const std::exception& error) {
    if (FirstRegistrationError().empty()) FirstRegistrationError() = error.what();
    return false;
  }
}

}  // namespace

void CheckStatus(const Status& status) {
  const TF_Code code = Tf().TF_GetCode(status.get());
  if (code != TF_OK) Fail(static_cast<Code>(code), Tf().TF_Message(status.get()));
}

Context::Context(TF_OpKernelContext* context)
    : context_(context), status_(Tf().TF_NewStatus()), inputs_(num_inputs()) {}

const TF_Tensor* Context::tensor(int index) {
  Tensor& input = inputs_.at(index);
  if (!input) input = Keep(index);
  return input.get();
}

Tensor Context::Keep(int index) {
  TF_Tensor* fetched = nullptr;
  Tf().TF_GetInput(context_, index, &fetched, status_.get());
  Tensor input(fetched);
  CheckStatus(status_);
  return input;
}

Shape Context::shape(int index) {
  const TF_Tensor* input = tensor(index);
  Shape shape(Tf().TF_NumDims(input));
  for (size_t axis = 0; axis < shape.size(); ++axis) shape[axis] = Tf().TF_Dim(input, axis);
  return shape;
}

std::string Context::String(int index) {
  const Span<const uint8_t> bytes = Input<uint8_t>(index);
  return std::string(bytes.begin(), bytes.end());
}

// TF_AllocateOutput is no use: 1.15 needs TF_SetOutput after it, and later releases abort on that.
void* Context::Output(int index, TF_DataType type, int64_t element_bytes, const Shape& shape) {
  int64_t bytes = element_bytes;
  for (const int64_t extent : shape) {
    Require(extent >= 0 && !__builtin_mul_overflow(bytes, extent, &bytes),
            "an output cannot have an axis of length ", extent);
  }
  const auto release = [](void* data, size_t size, void*) { ReleaseBuffer(data, size); };
  Tensor output(bytes < kRecycledBytes
                    ? Tf().TF_AllocateTensor(type, shape.data(), shape.size(), bytes)
                    : Tf().TF_NewTensor(type, shape.data(), shape.size(), AcquireBuffer(bytes),
                                        bytes, release, nullptr));
  if (!output) throw std::bad_alloc();
  void* data = Tf().TF_TensorData(output.get());
  SetOutput(index, std::move(output));
  return data;
}

void Context::SetOutput(int index, Tensor tensor) {
  Tf().TF_SetOutput(context_, index, tensor.get(), status_.get());
  CheckStatus(status_);
  outputs_.push_back(std::move(tensor));
}

Error CurrentError() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return Error(Code::kResourceExhausted, "out of memory");
  } catch (const std::exception& error) {
    return Error(Code::kInternal, error.what());
  }
}

void FailKernel(TF_OpKernelContext* context, const Error& error) noexcept {
  const Status status(Tf().TF_NewStatus());
  Tf().TF_SetStatus(status.get(), static_cast<TF_Code>(error.code()), error.what());
  Tf().TF_OpKernelContext_Failure(context, status.get());
}

bool RegisterOp(const OpSpec& spec, Compute compute) noexcept {
  return Register(spec, [compute](const char* name) {
    return Tf().TF_NewKernelBuilder(name, "CPU", nullptr, compute, nullptr);
  });
}

bool RegisterOp(const OpSpec& spec, TF_KernelBuilder* (*make_kernel)(const char* name)) noexcept {
  return Register(spec, make_kernel);
}

const std::string& RegistrationError() { return FirstRegistrationError(); }

}  // namespace mxrec
