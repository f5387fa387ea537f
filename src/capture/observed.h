/* How the LibTorch observer and attn_check.watch describe a call. Private to attn-check; _watch.py mirrors
 * it. */
#ifndef ATTN_CHECK_OBSERVED_H
#define ATTN_CHECK_OBSERVED_H

#include <stddef.h>
#include <stdint.h>

enum {
  ATTN_SEEN_NOTHING = 0,
  ATTN_SEEN_NUMBER = 1,
  ATTN_SEEN_TENSOR = 2,
  ATTN_SEEN_STAND_IN = 3,  /* A fake, meta or wrapping tensor. If a real call follows, it is seen too. */
  ATTN_SEEN_UNREADABLE = 4 /* On another kind of device, of a rank above 4, or outside its storage. */
};

/* An argument or a result. */
typedef struct AttnSeenValue {
  const char* name; /* NULL if it is known by its position. After a "?": it is set, and not understood. */
  int32_t kind;
  double number;
  void* data;
  int32_t dtype; /* As in the plug-in header; -1 for another. */
  int32_t element_size;
  int32_t device; /* The GPU's index; -1 for the CPU. */
  int32_t rank;
  int64_t size[4];
  int64_t stride[4];
  int64_t offset;   /* Elements from the start of its storage. */
  uint64_t storage; /* Differs between any two storages, even after one is freed; 0 if not known. */
} AttnSeenValue;

typedef struct AttnSeenCall {
  const char* name;
  const AttnSeenValue* arguments;
  size_t count;
  void* stream;
  /* The rest is for a watched function; `kernel` is NULL for an operator. */
  const char* kernel; /* What --kernel would call it, or "". */
  const char* layout;
  int32_t backward;
  uint64_t pair;      /* The same in a forward call and its backward call. */
  uint64_t functions; /* By which the tracer knows its mask and score functions, or 0. */
} AttnSeenCall;

/* None of these fails. What `begin` returns, unless NULL, must go to `end`: with no results if the call
 * threw. */
typedef struct AttnObserverHooks {
  int32_t (*wants)(const char* name);
  void* (*begin)(const AttnSeenCall* call);
  void (*end)(void* open, const AttnSeenValue* results, size_t count);
} AttnObserverHooks;

#endif
