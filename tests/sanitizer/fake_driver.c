// Stands in for libcuda.so.1. A kernel's handle is its name, and a launch fails if the grid is empty.

#include <stdlib.h>
#include <string.h>

static int is_started = 0;

int cuInit(unsigned flags) {
  is_started = 1;
  if (getenv("FAKE_BROKEN_DRIVER") != NULL) return 999;
  return flags == 0 && getenv("FAKE_NO_GPU") == NULL ? 0 : 100;
}

int cuDeviceGetCount(int* count) {
  *count = 1;
  return is_started ? 0 : 3;
}

// The CUDA runtime asks this before it starts the driver.
int cuDriverGetVersion(int* version) {
  *version = 13000;
  return 0;
}

int cuFuncGetName(const char** name, void* kernel) {
  *name = kernel;
  return 0;
}

int cuLaunchKernel(void* kernel, unsigned blocks) { return kernel != NULL && blocks > 0 ? 0 : 1; }

int cuStreamBeginCapture_v2(void* stream, int mode) { return stream == NULL && mode == 0 ? 0 : 1; }

int cuTensorMapEncodeTiled(void* map) { return map == NULL ? 0 : 1; }

int cuGetProcAddress_v2(const char* name, void** address) {
  *address = strcmp(name, "cuLaunchKernel") == 0 ? (void*)cuLaunchKernel : NULL;
  if (strcmp(name, "cuInit") == 0) *address = (void*)cuInit;
  if (strcmp(name, "cuGetProcAddress") == 0) *address = (void*)cuGetProcAddress_v2;
  if (strcmp(name, "cuDriverGetVersion") == 0) *address = (void*)cuDriverGetVersion;
  if (strcmp(name, "cuStreamBeginCapture") == 0) *address = (void*)cuStreamBeginCapture_v2;
  if (strcmp(name, "cuTensorMapEncodeTiled") == 0) *address = (void*)cuTensorMapEncodeTiled;
  return 0;
}
