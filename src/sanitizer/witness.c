// Notes which kernels a program launches. compute-sanitizer writes the same empty report for a clean program
// as for one that launched nothing, or whose kernels were all filtered out.
//
// The CUDA runtime finds the driver's functions through dlsym and cuGetProcAddress, so those are wrapped too.
// Each new kernel adds a line to the file $ATTN_CHECK_LAUNCHES: its mangled name, or nothing if that is not
// known. Names are looked up only if $ATTN_CHECK_LAUNCH_NAMES is not empty. Recording a graph, and
// describing a tensor to TMA, each make a file in the folder $ATTN_CHECK_MARKS.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

enum {
  kSuccess = 0,
  kNotFound = 500,
  kPerThreadStream = 2,
  kCaptureWithMode = 10010,
  kFirstUnknownVersion = 14000,
  kRemembered = 4093
};

typedef void* (*Lookup)(void*, const char*);

static Lookup real_dlsym(void) {
  static _Atomic(Lookup) found;
  // The first version of dlsym on x86-64, and on aarch64.
  if (found == NULL) found = (Lookup)dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
  if (found == NULL) found = (Lookup)dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.17");
  return found;
}

static void* in_driver(const char* name) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  return driver == NULL ? NULL : real_dlsym()(driver, name);
}

/// A launch takes a CUkernel or a CUfunction, and only the driver can tell which it is.
static const char* name_of(void* kernel) {
  const char* wanted = getenv("ATTN_CHECK_LAUNCH_NAMES");
  if (kernel == NULL || wanted == NULL || *wanted == '\0') return "";
  const char* queries[] = {"cuKernelGetName", "cuFuncGetName"};
  for (int i = 0; i < 2; ++i) {
    int (*query)(const char**, void*) = in_driver(queries[i]);
    const char* name = NULL;
    if (query != NULL && query(&name, kernel) == kSuccess && name != NULL) return name;
  }
  return "";
}

/// `kernel` is null for a graph.
static void note_launch(void* kernel) {
  static _Atomic(uintptr_t) recent[kRemembered];
  const uintptr_t mark = ~(uintptr_t)kernel;
  const char* path = getenv("ATTN_CHECK_LAUNCHES");
  if (path == NULL || atomic_exchange(&recent[mark % kRemembered], mark) == mark) return;
  const char* name = name_of(kernel);
  const int file = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0) return;
  // One write, so that the lines of several processes do not mix.
  const struct iovec line[] = {{(void*)name, strlen(name)}, {"\n", 1}};
  if (writev(file, line, 2) < 0) recent[mark % kRemembered] = 0;
  close(file);
}

static void leave_mark(const char* name) {
  const char* path = getenv("ATTN_CHECK_MARKS");
  const int folder = path == NULL ? -1 : open(path, O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) return;
  const int file = openat(folder, name, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  if (file >= 0) close(file);
  close(folder);
}

/// Nearly every program on Hopper has a matrix product that uses TMA, which says nothing of its own kernels.
static void note_tensor_map(const void* caller) {
  Dl_info from = {0};
  const int is_library =
      dladdr(caller, &from) != 0 && from.dli_fname != NULL &&
      (strstr(from.dli_fname, "libcublas") != NULL || strstr(from.dli_fname, "libcudnn") != NULL);
  leave_mark(is_library ? "library-tma" : "own-tma");
}

// The wrapper is exported too, for programs that link the driver. Those have looked nothing up.
#define WRAP(name, parameters, arguments, note)                        \
  static _Atomic(void*) real_##name;                                   \
  static int wrapped_##name parameters {                               \
    if (real_##name == NULL) real_##name = in_driver(#name);           \
    int(*launch) parameters = real_##name; /* NOLINT(*-parentheses) */ \
    const int status = launch == NULL ? kNotFound : launch arguments;  \
    if (status == kSuccess) (note);                                    \
    return status;                                                     \
  }                                                                    \
  int name parameters __attribute__((alias("wrapped_" #name)));
#define WRAP_BOTH(name, ...) WRAP(name, __VA_ARGS__) WRAP(name##_ptsz, __VA_ARGS__)
#define GRID unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared

WRAP_BOTH(cuLaunchKernel, (void* kernel, GRID, void* stream, void** values, void** extra),
          (kernel, gx, gy, gz, bx, by, bz, shared, stream, values, extra), note_launch(kernel))
WRAP_BOTH(cuLaunchCooperativeKernel, (void* kernel, GRID, void* stream, void** values),
          (kernel, gx, gy, gz, bx, by, bz, shared, stream, values), note_launch(kernel))
WRAP_BOTH(cuLaunchKernelEx, (const void* config, void* kernel, void** values, void** extra),
          (config, kernel, values, extra), note_launch(kernel))
WRAP_BOTH(cuGraphLaunch, (void* graph, void* stream), (graph, stream), note_launch(NULL))
WRAP_BOTH(cuStreamBeginCapture_v2, (void* stream, int mode), (stream, mode), leave_mark("captured"))
WRAP(cuTensorMapEncodeTiled,
     (void* map, int type, unsigned rank, void* data, const void* sizes, const void* strides, const void* box,
      const void* steps, int interleave, int swizzle, int promotion, int fill),
     (map, type, rank, data, sizes, strides, box, steps, interleave, swizzle, promotion, fill),
     note_tensor_map(__builtin_return_address(0)))

static void* wrap(const char* name, const char* suffix, void* real);

/// cuGetProcAddress takes a base name, and picks a variant by the version and the flags.
static int wrap_answer(int status, const char* name, void** address, int version, uint64_t flags) {
  if (status != kSuccess) return status;
  const char* suffix = (flags & kPerThreadStream) != 0 ? "_ptsz" : "";
  if (strcmp(name, "cuGetProcAddress") == 0) suffix = version >= 12000 ? "_v2" : "";
  if (strcmp(name, "cuTensorMapEncodeTiled") == 0) suffix = "";
  if (strcmp(name, "cuStreamBeginCapture") == 0 && version >= kCaptureWithMode)
    name = "cuStreamBeginCapture_v2";
  // A driver newer than this file may answer with a variant that takes other parameters.
  if (version < kFirstUnknownVersion) *address = wrap(name, suffix, *address);
  return status;
}

static _Atomic(void*) real_cuGetProcAddress;
static int wrapped_cuGetProcAddress(const char* name, void** address, int version, uint64_t flags) {
  int (*find)(const char*, void**, int, uint64_t) = real_cuGetProcAddress;
  return wrap_answer(find(name, address, version, flags), name, address, version, flags);
}

static _Atomic(void*) real_cuGetProcAddress_v2;
static int wrapped_cuGetProcAddress_v2(const char* name, void** address, int version, uint64_t flags,
                                       void* outcome) {
  int (*find)(const char*, void**, int, uint64_t, void*) = real_cuGetProcAddress_v2;
  return wrap_answer(find(name, address, version, flags, outcome), name, address, version, flags);
}

#define ENTRY(name) {#name, &real_##name, wrapped_##name}

/// Returns what the caller should use in place of `real`.
static void* wrap(const char* name, const char* suffix, void* real) {
  static const struct {
    const char* name;
    _Atomic(void*)* real;
    void* wrapper;
  } entries[] = {
      ENTRY(cuLaunchKernel),
      ENTRY(cuLaunchKernel_ptsz),
      ENTRY(cuLaunchCooperativeKernel),
      ENTRY(cuLaunchCooperativeKernel_ptsz),
      ENTRY(cuLaunchKernelEx),
      ENTRY(cuLaunchKernelEx_ptsz),
      ENTRY(cuGraphLaunch),
      ENTRY(cuGraphLaunch_ptsz),
      ENTRY(cuStreamBeginCapture_v2),
      ENTRY(cuStreamBeginCapture_v2_ptsz),
      ENTRY(cuTensorMapEncodeTiled),
      ENTRY(cuGetProcAddress),
      ENTRY(cuGetProcAddress_v2),
  };
  const size_t length = strlen(name);
  for (size_t i = 0; real != NULL && i < sizeof entries / sizeof entries[0]; ++i) {
    if (strncmp(entries[i].name, name, length) != 0 || strcmp(entries[i].name + length, suffix) != 0)
      continue;
    if (real != entries[i].wrapper) *entries[i].real = real;
    return entries[i].wrapper;
  }
  return real;
}

void* dlsym(void* restrict handle, const char* restrict name) {
  const Lookup lookup = real_dlsym();
  if (handle != RTLD_NEXT && handle != RTLD_DEFAULT && strncmp(name, "cu", 2) == 0) {
    return wrap(name, "", lookup(handle, name));
  }
  // Those two handles mean something else to each caller, which a tail call keeps.
  return lookup(handle, name);
}
