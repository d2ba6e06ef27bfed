// Stands in for libcuda: it keeps the state that the binding must look after, and shows what a launch was given.
#include <cstdint>
#include <cstring>

namespace {
constexpr int kInvalidValue = 1, kNotFound = 500, kForbiddenInCapture = 900;
constexpr int kRelaxed = 2;
constexpr std::uintptr_t kCapturingStream = 0xCA97;

std::intptr_t context, outer_context;  // device n's primary context is 100 + n
int capture_mode, shared_limit;
}  // namespace

extern "C" {
struct {
  long long context, blocks, shared_bytes, stream, first_int;
} last_launch;
void (*on_launch)(const void* params);

int cuInit(unsigned) { return 0; }
int cuGetErrorName(int, const char** name) { return *name = "FAKE_ERROR", 0; }
int cuGetErrorString(int status, const char** text) { return *text = status == kNotFound ? "not found" : "refused", 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDevicePrimaryCtxRetain(std::intptr_t* primary, int device) { return *primary = 100 + device, 0; }
int cuCtxGetCurrent(std::intptr_t* current) { return *current = context, 0; }
int cuCtxSetCurrent(std::intptr_t current) { return context = current, 0; }
int cuCtxPushCurrent_v2(std::intptr_t pushed) { return outer_context = context, context = pushed, 0; }
int cuCtxPopCurrent_v2(std::intptr_t*) { return context = outer_context, 0; }
int cuStreamIsCapturing(std::uintptr_t stream, int* status) { return *status = stream == kCapturingStream, 0; }

int cuThreadExchangeStreamCaptureMode(int* mode) {
  const int previous = capture_mode;
  capture_mode = *mode;
  *mode = previous;
  return 0;
}

int cuModuleLoadData(std::intptr_t* module, const void*) {
  *module = context;
  return capture_mode == kRelaxed ? 0 : kForbiddenInCapture;
}

int cuModuleGetFunction(std::intptr_t* function, std::intptr_t module, const char* name) {
  *function = module;
  return std::strcmp(name, "other") == 0 ? kNotFound : 0;
}

int cuFuncSetAttribute(std::intptr_t, int attribute, int value) {
  shared_limit = value;
  return attribute == 8 ? 0 : kInvalidValue;
}

long long last_map[10];
int cuTensorMapEncodeTiled(void*, int type, int rank, long long data, const long long* sizes, const long long* strides,
                           const int* box, const int*, int interleave, int swizzle, int promotion, int fill) {
  const long long seen[] = {type, rank, data, sizes[3], strides[2], box[1], interleave, swizzle, promotion, fill};
  std::memcpy(last_map, seen, sizeof seen);
  return context ? 0 : kInvalidValue;
}

int cuDriverGetVersion(int* version) { return *version = 12000, 0; }
int cuLaunchKernelEx() { return 801; }  // not supported, and not needed with a driver this old

int cuLaunchKernel(std::intptr_t function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                   int shared_bytes, long long stream, void** arguments, void**) {
  if (function != context || threads > 1024 || shared_bytes > shared_limit) return kInvalidValue;
  last_launch = {context, blocks, shared_bytes, stream, *static_cast<int*>(arguments[0])};
  if (on_launch) on_launch(arguments[0]);
  return 0;
}
}
