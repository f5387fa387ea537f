/* The interface between attn-check and an attention kernel.
 *
 * A plug-in is a shared library that exports attn_check_kernel(). Every struct begins with its own size and
 * grows only at its end, so a plug-in built against this header keeps working with later versions.
 * An option is set in a call only if the kernel declared its feature bit. */
#ifndef ATTN_CHECK_H
#define ATTN_CHECK_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ATTN_EXPORT __attribute__((visibility("default")))

typedef int32_t AttnStatus;
enum {
  ATTN_OK = 0,
  ATTN_REFUSED = 1,   /* The kernel does not take this call. No defect. */
  ATTN_ERROR = 2,     /* A launch failed. Return your own: each copy of cudart has its own last error. */
  ATTN_UNDECIDED = 3, /* Something unrelated to the kernel's correctness stopped it, such as full memory. */
  ATTN_INVALID_OUTPUT = 4, /* What a wrapped kernel returned cannot be its `out`. */
  ATTN_RAISED = 5,         /* An exception that is no refusal. The message has its traceback from line 2. */
  ATTN_OK_REUSED = 6,      /* As ATTN_OK, but `out` took the memory that the previous call returned. */
  ATTN_NEEDS_RESTART = 7,  /* Earlier calls left state that is no fault, but is in this call's way. */
  ATTN_NO_BACKWARD = 8     /* From `backward`: a wrapped kernel turns out to have none. */
};

enum {
  ATTN_F32 = 0,
  ATTN_F16 = 1,
  ATTN_BF16 = 2,
  ATTN_E4M3 = 3,
  ATTN_BOOL = 4,
  ATTN_I32 = 5,
  ATTN_F64 = 6,
  ATTN_E5M2 = 7
};
/* Only the codes and scales of a cache have these. Each element is a byte. */
enum {
  ATTN_I8 = 64,
  ATTN_E2M1_PAIR = 65, /* Two fp4 codes, the low nibble first. Sizes and strides count pairs. */
  ATTN_E8M0 = 66       /* 2^(byte - 127); 255 is NaN. */
};
enum { ATTN_CPU = 0, ATTN_CUDA = 1 };
enum { ATTN_FORWARD = 0, ATTN_BACKWARD = 1 };
enum { ATTN_OUT = 0, ATTN_LSE = 1, ATTN_DQ = 2, ATTN_DK = 3, ATTN_DV = 4, ATTN_DBIAS = 5, ATTN_DSINKS = 6 };
enum { ATTN_GRAD_ENABLED = 0, ATTN_NO_GRAD = 1, ATTN_INFERENCE = 2 };

/* Bits of AttnInfo.features. */
enum {
  ATTN_CAUSAL = 1 << 0,
  ATTN_TOP_LEFT = 1 << 1,     /* The alignments that the kernel follows. With neither bit, attn-check */
  ATTN_BOTTOM_RIGHT = 1 << 2, /* finds out which one it follows, and holds it to that. */
  ATTN_WINDOW = 1 << 3,
  ATTN_SCALE = 1 << 4, /* Without it, scale is always 1/sqrt(head_dim). */
  ATTN_SOFTCAP = 1 << 5,
  ATTN_BIAS = 1 << 6,
  ATTN_BOOL_MASK = 1 << 7,
  ATTN_GROUPED_HEADS = 1 << 8,
  ATTN_V_DIM = 1 << 9, /* v_dim may differ from head_dim. */
  ATTN_DROPOUT = 1 << 10,
  ATTN_WRITES_LSE = 1 << 11,
  ATTN_LSE_BASE_2 = 1 << 12,
  ATTN_ALIBI = 1 << 13,
  ATTN_SINKS = 1 << 14,
  ATTN_VARLEN = 1 << 15,
  ATTN_PAGED = 1 << 16,
  ATTN_SEQUSED = 1 << 17,
  ATTN_OWN_OUTPUTS = 1 << 18,   /* The kernel allocates its results, and hands them to AttnHost.deliver. */
  ATTN_INTERLEAVED = 1 << 19,   /* AttnCall.nested */
  ATTN_GRAD_MODES = 1 << 20,    /* AttnCall.grad_mode and AttnCall.frozen */
  ATTN_SAME_OBJECTS = 1 << 21,  /* AttnCall.series and AttnTensor.contents */
  ATTN_BIAS_GRADIENT = 1 << 22, /* AttnCall.dbias */
  ATTN_SINK_GRADIENT = 1 << 23, /* AttnCall.dsinks */
  ATTN_DIAGONAL = 1 << 24,
  ATTN_MASK_MOD = 1 << 25,
  ATTN_SCORE_MOD = 1 << 26,
  ATTN_CHUNK = 1 << 27,
  ATTN_LATENT = 1 << 28,
  ATTN_KV_DTYPE = 1 << 29, /* K and V may be in fp8, with their descale factors, under a wider Q. */
  ATTN_APPEND = 1 << 30
};
/* Further bits, for which an enumeration of C has no room. */
#define ATTN_NEW_ROWS (UINT64_C(1) << 31)     /* With ATTN_APPEND: AttnCall.k_new, v_new and new_slots */
#define ATTN_KV_CODES (UINT64_C(1) << 32)     /* With ATTN_KV_DTYPE: AttnCall.k_scales and v_scales */
#define ATTN_SLOT_LISTS (UINT64_C(1) << 33)   /* AttnCall.slot_lists */
#define ATTN_BLOCK_LISTS (UINT64_C(1) << 34)  /* AttnCall.block_lists */
#define ATTN_LIST_COUNTS (UINT64_C(1) << 35)  /* Lanes past a list's count may name keys. Otherwise -1. */
#define ATTN_LIST_PADDING (UINT64_C(1) << 36) /* Lanes before the count may hold -1, and be in any order. */
#define ATTN_MERGE (UINT64_C(1) << 37)        /* AttnCall.merge_parts */

/* Bits of AttnInfo.needs. Calls that break one are never made. */
enum {
  ATTN_NEEDS_CONTIGUOUS = 1 << 0,
  ATTN_NEEDS_UNIT_COLUMN_STRIDE = 1 << 1,
  ATTN_NEEDS_SAME_LENGTH = 1 << 2,
  ATTN_NEEDS_VARLEN = 1 << 3,
  ATTN_NEEDS_PAGED = 1 << 4,
  ATTN_NEEDS_ROW_MAJOR_HEADS = 1 << 5, /* "Contiguous" means (batch, row, head, column) order. */
  ATTN_NEEDS_LATENT = 1 << 6,
  ATTN_NEEDS_APPEND = 1 << 7,
  ATTN_NEEDS_SLOT_LISTS = 1 << 8,
  ATTN_NEEDS_BLOCK_LISTS = 1 << 9,
  ATTN_NEEDS_MERGE = 1 << 10
};

/* A borrowed view. The axes are always (batch, head, row, column); strides count elements and may be 0. */
typedef struct AttnTensor {
  size_t struct_size;
  void* data;
  int32_t dtype;
  int64_t size[4];
  int64_t stride[4];
  uint64_t contents; /* Of an input in a series of calls: changes when its elements do. Otherwise 0. */
} AttnTensor;

/* A mask or score function of the batch entry, the query head, the row and the key. Rows and keys count from
 * the start of their sequence. */
typedef struct AttnFunction {
  size_t struct_size;
  const void* self;
  uint64_t id; /* The same for two calls with the same function. */
  /* On the host, on any thread, for `count` keys of one row. A score function finds the scaled products in
   * `values`, and replaces them; `slopes`, unless NULL, gets its derivatives. A mask function sets them to 1
   * for a key that is seen, and to 0 otherwise. */
  void (*evaluate)(const struct AttnFunction* function, int64_t batch, int64_t head, int64_t row,
                   int64_t first_key, int64_t count, double* values, double* slopes);
} AttnFunction;

/* What attn-check offers to a kernel. The functions stay valid while the plug-in is loaded, on any thread. */
typedef struct AttnHost {
  size_t struct_size;
  void* self;
  /* Nonzero when this call should take its own device memory from `allocate`, to be guarded and poisoned. */
  int32_t wants_allocations;
  void* (*allocate)(void* self, size_t bytes, size_t alignment); /* NULL when memory is full. */
  void (*release)(void* self, void* data);                       /* May be called with work still queued. */
  /* Validates a result, and queues a copy of it on the call's stream. NULL says that it is missing. A
   * backward pass may deliver out and lse again, to show that it left them alone. */
  AttnStatus (*deliver)(void* self, int32_t output, const AttnTensor* tensor);
  /* Says that the last `seconds` went into compiling, so that they count against no timeout. */
  void (*compiling)(void* self, double seconds);
  /* A sentence for the report, free of sizes, on something that the call leaves unbound or unjudged. */
  void (*remark)(void* self, const char* text);
} AttnHost;

/* One call. Absent tensors are NULL. With d = 0 (top-left) or kv_len - q_len (bottom-right) of a sequence,
 * query i sees key j if  j <= i + d (causal)  and  i + d - window_left <= j <= i + d + window_right.
 * The scaled product goes through score_mod and then softcap, and the bias and ALiBi are added last. */
typedef struct AttnCall {
  size_t struct_size;
  int32_t device;
  int32_t device_index; /* Already the current device. */
  void* stream;         /* The cudaStream_t to launch on; NULL on the CPU. */
  const AttnHost* host;
  char* message; /* Write the reason here with any status but ATTN_OK. */
  size_t message_size;
  void* workspace;
  size_t workspace_size;

  int64_t batch, heads, kv_heads;
  int64_t q_len, kv_len; /* With variable lengths, no sequence is longer. */
  int64_t head_dim, v_dim;
  int32_t causal;
  int32_t bottom_right;
  int64_t window_left, window_right; /* -1 is unbounded. */
  double scale;
  double softcap; /* 0 is off. */
  double dropout;
  uint64_t dropout_seed, dropout_offset;
  int32_t backward_follows; /* In a forward call: backward will be called next, for the same tensors. */

  const AttnTensor* q;    /* (batch, heads, q_len, head_dim); with cu_seqlens_q, (1, heads, tokens, ...) */
  const AttnTensor* k;    /* (batch, kv_heads, kv_len, head_dim); paged, (pages, kv_heads, page size, ...) */
  const AttnTensor* v;    /* As k, with v_dim columns. */
  const AttnTensor* bias; /* (batch, heads, q_len, kv_len); additive, or ATTN_BOOL where true keeps. */
  const AttnTensor* out;  /* As q, with v_dim columns; bf16 for fp8 inputs. An input of backward. */
  const AttnTensor* lse;  /* As q, with 1 column; fp32. An input of backward. */
  const AttnTensor* dout;
  const AttnTensor* dq; /* Gradient rows that belong to no sequence must be set to 0. */
  const AttnTensor* dk;
  const AttnTensor* dv; /* NULL with ATTN_NEEDS_LATENT: V's gradient is added to the first columns of dk. */

  const AttnTensor* alibi_slopes; /* (batch, heads, 1, 1) fp32 */
  const AttnTensor* sinks;        /* (1, heads, 1, 1) fp32 */
  const AttnTensor* cu_seqlens_q; /* (1, 1, 1, batch + 1) int32, dense */
  const AttnTensor* cu_seqlens_k;
  const AttnTensor* seqused_k;   /* (1, 1, 1, batch) int32, dense */
  const AttnTensor* block_table; /* (batch, 1, 1, pages per sequence) int32, dense */
  const AttnTensor* q_descale;   /* (batch, kv_heads, 1, 1) fp32; each is there if its input is in fp8 */
  const AttnTensor* k_descale;
  const AttnTensor* v_descale;

  int32_t nested;    /* Both passes of this call come between the two of another, which has other memory. */
  int32_t grad_mode; /* Backward follows only ATTN_GRAD_ENABLED. */
  uint32_t frozen;   /* 1 << ATTN_DQ | ...: gradients that are not wanted, and not looked at. */
  uint64_t series;   /* Calls with one number, unless 0, get the same tensor objects for the same memory. */

  /* Results of backward, set in both passes when they are wanted. */
  const AttnTensor* dbias;  /* As bias. Where it has size 1, the bias has stride 0, and the sum is wanted. */
  const AttnTensor* dsinks; /* As sinks. */
  const int64_t* diagonal;  /* d for every sequence, whatever `bottom_right` says. May be NULL. */
  const AttnFunction* mask_mod;
  const AttnFunction* score_mod;
  int64_t chunk;  /* Unless 0, query i sees only keys j with floor(j / chunk) = floor((i + d) / chunk). */
  int64_t latent; /* Unless 0, it equals v_dim, and v is a view of so many leading columns of k. */
  /* The cache's format as --kv-dtype spells it, or NULL. It is "fp8" or "e5m2" unless `k_scales` is set. */
  const char* kv_dtype;
  /* The last keys of each sequence, one for each query, are new, and the lengths count them. Without
   * ATTN_NEW_ROWS they are in k and v already: a wrapper takes them out and spoils their slots. Either way,
   * the call must leave the old rows with the new ones in k and v, and change no other slot. */
  int32_t append;

  /* Unless 0, q, k and v are NULL, and the call merges so many partial results into out and lse. */
  int64_t merge_parts;
  const AttnTensor* part_out; /* As out, with the batch entries of one part after those of the one before. */
  const AttnTensor* part_lse; /* As lse, likewise. Where a part has no key, it is -inf and part_out is 0. */

  /* Slot s of k or v is row s % size[2] of page or batch entry s / size[2]. Tables of int32 are dense. */
  const AttnTensor* k_new;     /* As q, with kv_heads heads and the dtype of k. Its slots in k hold NaN. */
  const AttnTensor* v_new;     /* Likewise, with v_dim columns. */
  const AttnTensor* new_slots; /* As q, with 1 head and 1 column; int32. -1 for a row of no sequence. */

  /* With these, k and v hold codes, and an element is its code times its scale times the global scale. They
   * are as k and v, with one column for each block. An axis that shares its scales has a stride of 0. */
  const AttnTensor* k_scales; /* fp32; ATTN_E8M0 for mxfp8 and mxfp4; ATTN_E4M3 for nvfp4. */
  const AttnTensor* v_scales;
  double k_global_scale, v_global_scale; /* 1, but for nvfp4. */

  /* (batch, 1, 1, lanes) int32. Each sequence has at most one query, which sees just these slots.
   * cu_seqlens_k, seqused_k and block_table are NULL. */
  const AttnTensor* slot_lists;
  /* (batch, heads, lists, lanes) int32, in the place of mask_mod. Row i of a sequence has list i / list_rows,
   * and entry n shows it the list_keys keys from n * list_keys on, unless another option hides them. */
  const AttnTensor* block_lists;
  const AttnTensor* list_counts; /* As either, with 1 column: the lanes that count. */
  int64_t list_rows, list_keys;
} AttnCall;

/* Zeroed by attn-check and filled by `describe`. A limit left at 0 is no limit. */
typedef struct AttnInfo {
  size_t struct_size;
  const char* summary;
  uint32_t devices; /* 1 << ATTN_CPU | 1 << ATTN_CUDA */
  uint32_t dtypes;  /* 1 << ATTN_BF16 | ... */
  uint64_t features;
  uint64_t needs;
  int64_t alignment; /* Bytes, of every base address and every stride but the column's. */
  int64_t length_multiple;
  int64_t head_dim_multiple;
  int64_t max_head_dim;
  const char* const* variants;  /* "name: what it is" for each variant, then NULL. May be NULL. */
  int64_t list_rows, list_keys; /* The only ones that it takes in block lists. */
} AttnInfo;

typedef struct AttnKernel {
  size_t struct_size;
  void* self;
  void (*describe)(void* self, AttnInfo* info); /* Must work without a GPU. */
  /* Bytes of scratch memory for one pass. Sizes and strides are set; `data` is not yet. May be NULL. */
  size_t (*workspace_size)(void* self, const AttnCall* call, int32_t pass);
  AttnStatus (*forward)(void* self, const AttnCall* call);
  AttnStatus (*backward)(void* self, const AttnCall* call); /* May be NULL. */
  /* For kernels that Python can call: writes to `message` the source of a function `attention(q, k, v, ...)`
   * that makes this call. It takes (batch, head, row, column) tensors, and the others by the names of their
   * fields here, and returns `out` or `(out, lse)`. May be NULL. */
  AttnStatus (*python_source)(void* self, const AttnCall* call);
  /* Whether the kernel still refers to a tensor of an earlier call that begins in this range. Such memory
   * stays mapped, and is not given out again. Never asked between two passes. May be NULL. */
  int32_t (*holds)(void* self, const void* begin, size_t bytes);
} AttnKernel;

/* `variant` is what follows "+" in the kernel's name, or "". Returns NULL for an unknown variant. */
ATTN_EXPORT const AttnKernel* attn_check_kernel(const char* variant);

#ifdef __cplusplus
}
#endif

#endif
