// Runs the file from export.py on chunks of any length, and carries its state from each chunk to the next.
// Usage: stream FILE, with one chunk of numbers on each line of standard input.

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

#include "litert_api.h"

#define CHECK(call)                         \
  do {                                      \
    if ((call) != kLiteRtStatusOk) {        \
      std::cerr << "failed: " #call "\n";   \
      std::exit(1);                         \
    }                                       \
  } while (false)

// Inputs and outputs are in the order that `hlo-export inspect` shows, and the state follows each.
constexpr size_t kSignature = 0, kChunk = 0, kAverage = 0, kState = 1;

LiteRtTensorBuffer NewBuffer(LiteRtEnvironment environment, const LiteRtLayout& layout) {
  size_t bytes = sizeof(float);
  for (unsigned axis = 0; axis < layout.rank; ++axis) bytes *= layout.dimensions[axis];
  const LiteRtRankedTensorType type{kLiteRtElementTypeFloat32, layout};
  LiteRtTensorBuffer buffer;
  CHECK(LiteRtCreateManagedTensorBuffer(environment, kLiteRtTensorBufferTypeHostMemory, &type, bytes, &buffer));
  return buffer;
}

void Write(LiteRtTensorBuffer buffer, const std::vector<float>& values) {
  void* memory;
  CHECK(LiteRtLockTensorBuffer(buffer, &memory, kLiteRtTensorBufferLockModeWrite));
  std::copy(values.begin(), values.end(), static_cast<float*>(memory));
  CHECK(LiteRtUnlockTensorBuffer(buffer));
}

std::vector<float> Read(LiteRtTensorBuffer buffer) {
  void* memory;
  size_t bytes;
  CHECK(LiteRtGetTensorBufferPackedSize(buffer, &bytes));
  CHECK(LiteRtLockTensorBuffer(buffer, &memory, kLiteRtTensorBufferLockModeRead));
  std::vector<float> values(static_cast<float*>(memory), static_cast<float*>(memory) + bytes / sizeof(float));
  CHECK(LiteRtUnlockTensorBuffer(buffer));
  return values;
}

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: stream FILE < CHUNKS\n";
    return 2;
  }
  LiteRtEnvironment environment;
  LiteRtModel file;
  LiteRtOptions options;
  LiteRtCompiledModel model;
  CHECK(LiteRtCreateEnvironment(0, nullptr, &environment));
  CHECK(LiteRtCreateModelFromFile(environment, argv[1], &file));
  CHECK(LiteRtCreateOptions(&options));
  CHECK(LiteRtSetOptionsHardwareAccelerators(options, kLiteRtHwAcceleratorCpu));
  CHECK(LiteRtCreateCompiledModel(environment, file, options, &model));

  std::vector<float> state = {0, 0};
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    const std::vector<float> chunk{std::istream_iterator<float>(words), {}};
    if (chunk.empty()) continue;

    // Resize, and only then ask for the shapes of the buffers.
    const int shape[] = {static_cast<int>(chunk.size())};
    CHECK(LiteRtCompiledModelResizeInputTensor(model, kSignature, kChunk, shape, 1));
    LiteRtLayout input_layout, output_layouts[2];
    LiteRtTensorBuffer inputs[2], outputs[2];
    CHECK(LiteRtGetCompiledModelOutputTensorLayouts(model, kSignature, 2, output_layouts, true));
    for (size_t i = 0; i < 2; ++i) {
      CHECK(LiteRtGetCompiledModelInputTensorLayout(model, kSignature, i, &input_layout));
      inputs[i] = NewBuffer(environment, input_layout);
      outputs[i] = NewBuffer(environment, output_layouts[i]);
    }

    // Call. The file itself refuses a size that is out of range.
    Write(inputs[kChunk], chunk);
    Write(inputs[kState], state);
    CHECK(LiteRtRunCompiledModel(model, kSignature, 2, inputs, 2, outputs));
    for (float value : Read(outputs[kAverage])) std::cout << value << ' ';
    std::cout << '\n';

    // Feed the state back.
    state = Read(outputs[kState]);
    for (LiteRtTensorBuffer buffer : {inputs[0], inputs[1], outputs[0], outputs[1]}) {
      LiteRtDestroyTensorBuffer(buffer);
    }
  }
  LiteRtDestroyCompiledModel(model);
  LiteRtDestroyOptions(options);
  LiteRtDestroyModel(file);
  LiteRtDestroyEnvironment(environment);
}
