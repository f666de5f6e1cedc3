// A mock of NVIDIA's driver, with what Triton calls. It loads any module and runs no kernel.
//
// MOCK_LIBCUDA_LOG names a file that gets a line for each launch: the kernel, its stream, and its first argument.
// MOCK_LIBCUDA_FAULT is "refuse" (an old driver), "crash" or "hang". MOCK_LIBCUDA_VERSION is the driver's.

#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { kSuccess = 0, kInvalidValue = 1, kInvalidImage = 200 };
enum { kWarpSize = 10, kMostSharedMemory = 97, kMostThreads = 0 };

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
} LaunchConfig;

static int HasFault(const char* name) {
  const char* fault = getenv("MOCK_LIBCUDA_FAULT");
  return fault && !strcmp(fault, name);
}

int cuDriverGetVersion(int* version) {
  const char* given = getenv("MOCK_LIBCUDA_VERSION");
  *version = given ? atoi(given) : 12080;
  return kSuccess;
}

int cuGetErrorString(int error, const char** text) {
  *text = error == kInvalidImage ? "device kernel image is invalid" : "invalid argument";
  return kSuccess;
}

int cuCtxGetCurrent(void** context) {
  *context = context;
  return kSuccess;
}

int cuDeviceGet(int* device, int number) {
  *device = number;
  return kSuccess;
}

int cuDeviceGetAttribute(int* value, int attribute) {
  *value = attribute == kWarpSize ? 32 : attribute == kMostSharedMemory ? 227 * 1024 : 132;
  return kSuccess;
}

int cuModuleLoadData(void** module) {
  *module = module;
  return HasFault("refuse") ? kInvalidImage : kSuccess;
}

int cuModuleGetFunction(void** function, void* module, const char* name) {
  *function = strdup(name);
  return kSuccess;
}

int cuFuncGetAttribute(int* value, int attribute) {
  *value = attribute == kMostThreads ? 1024 : 0;
  return kSuccess;
}

// The simulated device's addresses have this bit, and the host's do not.
int cuPointerGetAttribute(uint64_t* value, int attribute, uint64_t address) {
  *value = address;
  return address >> 55 & 1 ? kSuccess : kInvalidValue;
}

int cuLaunchKernelEx(const LaunchConfig* config, const char* name, uint64_t** arguments) {
  if (HasFault("crash")) raise(SIGSEGV);
  if (HasFault("hang")) pause();
  const char* path = getenv("MOCK_LIBCUDA_LOG");
  FILE* log = path ? fopen(path, "a") : NULL;
  if (!log) return kSuccess;
  fprintf(log, "%s %lu %lu\n", name, (uint64_t)config->stream, *arguments[0]);
  return fclose(log);
}

int cuCtxGetDevice() { return kSuccess; }
int cuCtxGetLimit() { return kSuccess; }
int cuCtxSetCurrent() { return kSuccess; }
int cuCtxSetLimit() { return kSuccess; }
int cuDevicePrimaryCtxRetain() { return kSuccess; }
int cuFuncSetAttribute() { return kSuccess; }
int cuFuncSetCacheConfig() { return kSuccess; }
int cuModuleUnload() { return kSuccess; }
int cuTensorMapEncodeTiled() { return kSuccess; }
