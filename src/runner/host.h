/* The entry point of a process that hosts workers. Private to attn-check: its Python host calls it by ctypes.
 */
#ifndef ATTN_CHECK_HOST_H
#define ATTN_CHECK_HOST_H

#include "plugin/attn_check.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct AttnHostHooks {
  /* As fork(2). Called once for each worker, in a process that has not touched CUDA. */
  int (*fork)(void);
  /* Called in the new worker, with the KernelOptions of messages.hpp as a JSON object.
   * Returns ATTN_OK, sets `kernel` and writes to `message` a LoadAnswer, likewise; or writes the
   * reason there and returns ATTN_ERROR for bad usage (exit 2) or ATTN_UNDECIDED for something missing from
   * the machine (exit 3). No timeout runs meanwhile. */
  AttnStatus (*load)(const char* request, const AttnKernel** kernel, char* message, size_t message_size);
} AttnHostHooks;

/* Serves the supervisor on file descriptor 3 until it goes away. Workers never return from it. */
ATTN_EXPORT int attn_check_host(const AttnHostHooks* hooks);

#ifdef __cplusplus
}
#endif

#endif
