/* fp32 kernels that each take one serving form and no other call. -DFAULT=N plants a fault. */

#include <attn_check.h>
#include <math.h>
#include <string.h>

enum { NONE, READS_PAST_THE_LISTS, SORTS_IN_PLACE, READS_PADDING };
#ifndef FAULT
#define FAULT NONE
#endif

static float* at(const AttnTensor* tensor, int64_t batch, int64_t head, int64_t row, int64_t column) {
  const int64_t* stride = tensor->stride;
  return (float*)tensor->data + batch * stride[0] + head * stride[1] + row * stride[2] + column * stride[3];
}

/* A running softmax over the rows of some tensor of values. */
typedef struct {
  double largest, total, sum[1024];
} Row;

static void start(Row* row) { memset(row, 0, sizeof *row), row->largest = -INFINITY; }

static void add(Row* row, double logit, const AttnTensor* values, int64_t batch, int64_t head,
                int64_t index) {
  if (logit == -INFINITY) return;
  const double largest = fmax(row->largest, logit);
  const double shrink = exp(row->largest - largest), weight = exp(logit - largest);
  for (int64_t column = 0; column < values->size[3]; ++column)
    row->sum[column] = row->sum[column] * shrink + weight * *at(values, batch, head, index, column);
  row->total = row->total * shrink + weight;
  row->largest = largest;
}

static void attend(Row* row, const AttnCall* call, const int64_t* query, int64_t entry, int64_t key) {
  const int64_t kv_head = query[1] / (call->heads / call->kv_heads);
  double product = 0;
  for (int64_t column = 0; column < call->head_dim; ++column)
    product += (double)*at(call->q, query[0], query[1], query[2], column) *
               *at(call->k, entry, kv_head, key, column);
  add(row, product * call->scale, call->v, entry, kv_head, key);
}

static void by_slots(Row* row, const AttnCall* call, const int64_t* query) {
  const int64_t width = call->slot_lists->size[3], page = call->k->size[2];
  volatile int32_t* lanes = (int32_t*)call->slot_lists->data + query[0] * width;
  for (int64_t lane = 0; lane < width; ++lane) {
    if (lanes[lane] >= 0) attend(row, call, query, lanes[lane] / page, lanes[lane] % page);
    if (FAULT == READS_PADDING && lanes[lane] < 0 && call->k->size[0] * page > 0)
      row->sum[0] += 0 * *at(call->v, 0, 0, 0, 0);
  }
  if (FAULT == READS_PAST_THE_LISTS) (void)lanes[width];
  if (FAULT == SORTS_IN_PLACE && lanes[0] < lanes[width - 1])
    lanes[0] = lanes[width - 1], lanes[width - 1] = -1;
}

static void by_blocks(Row* row, const AttnCall* call, const int64_t* query) {
  const int64_t* size = call->block_lists->size;
  const int64_t list = (query[0] * size[1] + query[1]) * size[2] + query[2] / 32;
  for (int32_t lane = 0; lane < ((const int32_t*)call->list_counts->data)[list]; ++lane) {
    const int64_t first = 8 * (int64_t)((const int32_t*)call->block_lists->data)[list * size[3] + lane];
    for (int64_t key = first; key < first + 8 && key < call->kv_len; ++key)
      attend(row, call, query, query[0], key);
  }
}

static void by_parts(Row* row, const AttnCall* call, const int64_t* query) {
  for (int64_t part = 0; part < call->merge_parts; ++part) {
    const int64_t entry = part * call->batch + query[0];
    add(row, *at(call->part_lse, entry, query[1], query[2], 0) * M_LN2, call->part_out, entry, query[1],
        query[2]);
  }
}

typedef struct {
  const char* name;
  void (*gather)(Row*, const AttnCall*, const int64_t*);
  uint64_t features, needs;
} Form;

static Form forms[] = {{"slots", by_slots, ATTN_SLOT_LISTS | ATTN_LIST_PADDING | ATTN_PAGED,
                        ATTN_NEEDS_SLOT_LISTS | ATTN_NEEDS_PAGED},
                       {"blocks", by_blocks, ATTN_BLOCK_LISTS | ATTN_LIST_COUNTS, ATTN_NEEDS_BLOCK_LISTS},
                       {"merge", by_parts, ATTN_MERGE | ATTN_LSE_BASE_2, ATTN_NEEDS_MERGE}};

static void describe(void* self, AttnInfo* info) {
  const Form* form = self;
  info->devices = 1U << ATTN_CPU;
  info->dtypes = 1U << ATTN_F32;
  info->features = form->features | ATTN_GROUPED_HEADS;
  info->needs = form->needs;
  info->max_head_dim = 64;
  if (form->gather == by_blocks && info->struct_size > offsetof(AttnInfo, list_keys))
    info->list_rows = 32, info->list_keys = 8;
}

static AttnStatus forward(void* self, const AttnCall* call) {
  for (int64_t i = 0; i < call->batch * call->heads * call->q_len; ++i) {
    const int64_t query[] = {i / call->q_len / call->heads, i / call->q_len % call->heads, i % call->q_len};
    Row row;
    start(&row);
    ((const Form*)self)->gather(&row, call, query);
    for (int64_t column = 0; column < call->v_dim; ++column)
      *at(call->out, query[0], query[1], query[2], column) =
          row.total == 0 ? 0 : (float)(row.sum[column] / row.total);
  }
  return ATTN_OK;
}

const AttnKernel* attn_check_kernel(const char* variant) {
  static AttnKernel kernel = {.struct_size = sizeof kernel, .describe = describe, .forward = forward};
  for (size_t i = 0; i < sizeof forms / sizeof *forms; ++i) {
    if (strcmp(variant, forms[i].name) == 0) kernel.self = &forms[i];
  }
  return kernel.self != NULL ? &kernel : NULL;
}
