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
  /* Called in the new worker, with a JSON object:
   *   {"kernel": "file.py:f", "device": "cuda:0", "layout": "bshd" or "", "call": "q,k,v,out" or "",
   *    "args": ["NAME=VALUE", ...]}
   * Returns ATTN_OK, sets `kernel` and writes to `message` a JSON object of library versions; or writes the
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
