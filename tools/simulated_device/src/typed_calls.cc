#include "typed_calls.h"

#include <ffi.h>

#include <map>
#include <typeindex>

#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_context.h"
#include "support.h"

namespace simulated {
namespace {

using phi::AttributeType;
using phi::DenseTensor;
using phi::KernelContext;
using Inputs = std::vector<const DenseTensor*>;

// How an argument is passed, and how it is added to a context. libffi gives the address of each argument.
struct Argument {
  ffi_type* type;
  void (*add)(void* address, KernelContext* context);
};

template <typename T>
T& Referenced(void* address) {
  return **static_cast<T**>(address);
}

template <typename T>
Argument ByValue(ffi_type* type) {
  return {type, [](void* address, KernelContext* context) { context->EmplaceBackAttr(*static_cast<T*>(address)); }};
}

template <typename T>
Argument ByReference() {
  return {&ffi_type_pointer,
          [](void* address, KernelContext* context) { context->EmplaceBackAttr(Referenced<T>(address)); }};
}

void AddInput(void* address, KernelContext* context) { context->EmplaceBackInput(&Referenced<DenseTensor>(address)); }

void AddOptionalInput(void* address, KernelContext* context) {
  context->EmplaceBackInput(Referenced<paddle::optional<DenseTensor>>(address).get_ptr());
}

void AddInputs(void* address, KernelContext* context) {
  const auto& inputs = Referenced<Inputs>(address);
  context->EmplaceBackInputs({inputs.begin(), inputs.end()});
}

void AddOptionalInputs(void* address, KernelContext* context) {
  const auto& inputs = Referenced<paddle::optional<Inputs>>(address);
  if (!inputs) return context->EmplaceBackInput(nullptr);
  context->EmplaceBackInputs({inputs->begin(), inputs->end()});
}

void AddOutput(void* address, KernelContext* context) {
  context->EmplaceBackOutput(*static_cast<DenseTensor**>(address));
}

void AddOutputs(void* address, KernelContext* context) {  // C++ passes a vector "by value" as the address of a copy.
  const auto& outputs = Referenced<std::vector<DenseTensor*>>(address);
  context->EmplaceBackOutputs({outputs.begin(), outputs.end()});
}

const std::map<std::type_index, Argument> kTensors = {
    {typeid(DenseTensor), {&ffi_type_pointer, AddInput}},
    {typeid(paddle::optional<DenseTensor>), {&ffi_type_pointer, AddOptionalInput}},
    {typeid(Inputs), {&ffi_type_pointer, AddInputs}},
    {typeid(std::vector<const phi::TensorBase*>), {&ffi_type_pointer, AddInputs}},
    {typeid(paddle::optional<Inputs>), {&ffi_type_pointer, AddOptionalInputs}},
    {typeid(DenseTensor*), {&ffi_type_pointer, AddOutput}},
    {typeid(std::vector<DenseTensor*>), {&ffi_type_pointer, AddOutputs}},
};

const std::map<AttributeType, Argument> kAttributes = {
    {AttributeType::BOOL, ByValue<bool>(&ffi_type_uint8)},
    {AttributeType::INT32, ByValue<int>(&ffi_type_sint32)},
    {AttributeType::INT64, ByValue<int64_t>(&ffi_type_sint64)},
    {AttributeType::FLOAT32, ByValue<float>(&ffi_type_float)},
    {AttributeType::FLOAT64, ByValue<double>(&ffi_type_double)},
    {AttributeType::DATA_TYPE, ByValue<phi::DataType>(&ffi_type_sint32)},
    {AttributeType::DATA_LAYOUT, ByValue<phi::DataLayout>(&ffi_type_sint32)},
    {AttributeType::STRING, ByReference<std::string>()},
    {AttributeType::SCALAR, ByReference<phi::Scalar>()},
    {AttributeType::INT_ARRAY, ByReference<phi::IntArray>()},
    {AttributeType::BOOLS, ByReference<std::vector<bool>>()},
    {AttributeType::INT32S, ByReference<std::vector<int>>()},
    {AttributeType::INT64S, ByReference<std::vector<int64_t>>()},
    {AttributeType::FLOAT32S, ByReference<std::vector<float>>()},
    {AttributeType::FLOAT64S, ByReference<std::vector<double>>()},
    {AttributeType::STRINGS, ByReference<std::vector<std::string>>()},
    {AttributeType::SCALARS, ByReference<std::vector<phi::Scalar>>()},
};

void SetDeviceContext(void* address, KernelContext* context) {
  context->SetDeviceContext(&Referenced<phi::DeviceContext>(address));
}

// Empty if any argument is of a type that is not listed above.
std::vector<Argument> Describe(const phi::KernelArgsDef& arguments) {
  std::vector<Argument> described = {{&ffi_type_pointer, SetDeviceContext}};
  auto add = [&](const auto& definitions, const auto& known) {
    for (const auto& definition : definitions) {
      if (!known.count(definition.type_index)) return false;
      described.push_back(known.at(definition.type_index));
    }
    return true;
  };
  bool complete = add(arguments.input_defs(), kTensors) && add(arguments.attribute_defs(), kAttributes) &&
                  add(arguments.output_defs(), kTensors);
  return complete ? described : std::vector<Argument>();
}

struct TypedFunction {
  std::vector<Argument> arguments;
  phi::KernelFn kernel;
  std::vector<ffi_type*> types;
  ffi_cif signature;
};

void Call(ffi_cif*, void*, void** addresses, void* data) {
  const auto& function = *static_cast<TypedFunction*>(data);
  KernelContext context;
  for (size_t i = 0; i < function.arguments.size(); ++i) function.arguments[i].add(addresses[i], &context);
  function.kernel(&context);
}

}  // namespace

bool HasPlainArguments(const phi::KernelArgsDef& arguments) { return !Describe(arguments).empty(); }

void* MakeTypedFunction(const phi::KernelArgsDef& arguments, phi::KernelFn kernel) {
  auto* function = new TypedFunction{Describe(arguments), std::move(kernel)};
  for (const Argument& argument : function->arguments) function->types.push_back(argument.type);
  void* code = nullptr;
  auto* closure = static_cast<ffi_closure*>(ffi_closure_alloc(sizeof(ffi_closure), &code));
  auto& types = function->types;
  if (!closure || ffi_prep_cif(&function->signature, FFI_DEFAULT_ABI, types.size(), &ffi_type_void, types.data()) ||
      ffi_prep_closure_loc(closure, &function->signature, Call, function, code)) {
    Abort("libffi cannot make a kernel's function.");
  }
  return code;
}

}  // namespace simulated
