#include "tests/kernels/call.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <filesystem>
#include <numeric>
#include <sstream>

namespace attn::kernels::test {
namespace {

Shape with_columns(Shape rows, int64_t columns) { return {rows[0], rows[1], rows[2], columns}; }

}  // namespace

Plugin::Plugin(const std::string& name, const std::string& variant) {
  const auto build = std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
  void* library = dlopen((build / "lib/attn_check/kernels" / (name + ".so")).c_str(), RTLD_NOW);
  if (library == nullptr) throw std::runtime_error(dlerror());
  kernel =
      reinterpret_cast<decltype(&attn_check_kernel)>(dlsym(library, "attn_check_kernel"))(variant.c_str());
  if (kernel != nullptr) kernel->describe(kernel->self, &info);
}

Scenario Scenario::random(const Plugin& plugin, uint32_t seed) {
  std::mt19937 random(seed);
  const auto pick = [&]<class T>(std::initializer_list<T> choices) {
    return choices.begin()[random() % choices.size()];
  };
  const auto sometimes = [&](uint64_t feature) { return plugin.has(feature) && random() % 4 == 0; };
  const auto length = [&] { return pick({0, 1, 2, 7, 16, 33, 63, 64, 65, 97, 128, 129, 200, 300}); };
  const auto head_size = [&] {
    const int64_t step = std::max<int64_t>(plugin.info.head_dim_multiple, 1);
    const int64_t size = (pick({1, 5, 16, 24, 64, 64, 75, 128, 136, 256}) + step - 1) / step * step;
    return plugin.info.max_head_dim > 0 ? std::min(size, plugin.info.max_head_dim) : size;
  };
  Scenario s{.odd_layouts = random() % 4 != 0, .seed = seed};
  do s.dtype = static_cast<DType>(random() % 4);
  while ((plugin.info.dtypes >> static_cast<int>(s.dtype) & 1) == 0);
  s.batch = pick({1, 2, 3});
  s.kv_heads = pick({1, 2});
  s.heads = s.kv_heads * (sometimes(ATTN_GROUPED_HEADS) ? pick({2, 3}) : 1);
  s.q_len = length();
  s.kv_len = random() % 3 == 0 ? s.q_len : length();
  s.head_dim = head_size();
  s.v_dim = sometimes(ATTN_V_DIM) ? head_size() : s.head_dim;
  s.causal = random() % 2 == 0;
  s.bottom_right = random() % 2 == 0;
  if (sometimes(ATTN_WINDOW)) s.window_left = pick({0, 5, 70, 1 << 30});
  if (sometimes(ATTN_WINDOW)) s.window_right = pick({0, 5, 70, 1 << 30});
  s.scale = (sometimes(ATTN_SCALE) ? pick({0., -1., 3.}) : 1) / std::sqrt(s.head_dim);
  if (sometimes(ATTN_SOFTCAP)) s.softcap = 1.5;
  if (sometimes(ATTN_DROPOUT)) s.dropout = 0.17;
  if (sometimes(ATTN_ALIBI)) s.alibi = true;
  if (sometimes(ATTN_SINKS)) s.sinks = true;
  if (sometimes(ATTN_VARLEN)) s.varlen = true;
  if (sometimes(ATTN_SEQUSED)) s.seqused = true;
  if (sometimes(ATTN_BIAS) && !s.varlen) s.bias = pick({DType::f32, DType::bf16, DType::boolean});
  if (sometimes(ATTN_PAGED)) s.page_size = pick({1, 16, 48, 256});
  if (s.dtype != DType::e4m3 && random() % 8 == 0) s.logit_shift = pick({-1e5, -2e3, 1e5});
  if (sometimes(ATTN_CHUNK)) s.chunk = pick({1, 24, 64});
  s.backward = plugin.kernel->backward != nullptr && s.page_size == 0 && s.dtype != DType::e4m3;
  return s;
}

std::string Scenario::text() const {
  std::ostringstream text;
  text << "seed " << seed << ", dtype " << static_cast<int>(dtype) << ", batch " << batch << ", heads "
       << heads << "/" << kv_heads << ", " << q_len << " x " << kv_len << ", head size " << head_dim << "/"
       << v_dim << ", causal " << causal << ", window " << window_left << "," << window_right << ", scale "
       << scale << ", dropout " << dropout << ", varlen " << varlen << ", seqused " << seqused
       << ", page size " << page_size << ", shift " << logit_shift;
  return text.str();
}

Call::Call(const Plugin& plugin, const Scenario& recipe)
    : scenario(recipe), plugin_(plugin), random_(recipe.seed) {
  const Scenario& s = scenario;
  divide_into_sequences();
  const DType result = s.dtype == DType::e4m3 ? DType::bf16 : s.dtype;
  q = lay_out(s.dtype, with_columns(q_rows_, s.head_dim), true);
  k = lay_out(s.dtype, with_columns(kv_rows_, s.head_dim), true);
  v = lay_out(s.dtype, with_columns(kv_rows_, s.v_dim), true);
  out = lay_out(result, with_columns(q_rows_, s.v_dim), true);
  lse = lay_out(DType::f32, with_columns(q_rows_, 1), false);
  if (s.backward) {
    dout = lay_out(result, out.size(), true);
    dq = lay_out(result, q.size(), true);
    dk = lay_out(result, k.size(), true);
    dv = lay_out(result, v.size(), true);
  }
  fill_inputs();
}

Array Call::lay_out(DType dtype, Shape size, bool restricted) {
  const bool odd = scenario.odd_layouts;
  const bool unit_column = restricted && (plugin_.info.needs & ATTN_NEEDS_UNIT_COLUMN_STRIDE) != 0;
  const int64_t unit = restricted ? std::max<int64_t>(plugin_.info.alignment / size_of(dtype), 1) : 1;
  std::array order{3, 2, 1, 0};
  if (odd) std::shuffle(order.begin() + (unit_column ? 1 : 0), order.end(), random_);
  Shape stride{};
  int64_t span = 1;
  for (const int axis : order) {
    stride[axis] = span;
    span = (span * size[axis] + unit - 1) / unit * unit + (odd ? random_() % 2 * unit : 0);
  }
  return {dtype, size, stride, 64 + (odd ? static_cast<int64_t>(random_() % 3) * unit : 0)};
}

Array Call::table(const std::vector<int64_t>& entries, int64_t rows) {
  const int64_t width = std::ssize(entries) / rows;
  Array array(DType::i32, {rows, 1, 1, width}, {width, width, width, 1}, 4);
  array.for_each([&](Shape index) { array.set(index, entries[index[0] * width + index[3]]); });
  return array;
}

Array Call::uniform(DType dtype, Shape size, double low, double high) {
  Array array = lay_out(dtype, size, false);
  array.for_each([&](Shape index) { array.set(index, std::uniform_real_distribution(low, high)(random_)); });
  return array;
}

void Call::divide_into_sequences() {
  const Scenario& s = scenario;
  const auto shorten = [&](std::vector<int64_t>& lengths) {
    for (int64_t& length : lengths) length = random_() % 5 == 0 ? 0 : length - random_() % (length / 2 + 1);
  };
  const auto pack = [&](std::vector<int64_t>& lengths, Shape& rows) {
    shorten(lengths);
    std::vector<int64_t> offsets{static_cast<int64_t>(random_() % 2)};
    for (const int64_t length : lengths) offsets.push_back(offsets.back() + length);
    rows = {1, rows[1], offsets.back() + 2};
    return table(offsets);
  };
  q_lens.assign(s.batch, s.q_len);
  kv_lens.assign(s.batch, s.kv_len);
  q_rows_ = {s.batch, s.heads, s.q_len};
  kv_rows_ = {s.batch, s.kv_heads, s.kv_len};
  if (s.varlen) cu_seqlens_q_ = pack(q_lens, q_rows_);
  if (s.varlen && s.page_size == 0) cu_seqlens_k_ = pack(kv_lens, kv_rows_);
  if (s.seqused) shorten(kv_lens);
  if (s.seqused || s.page_size > 0) seqused_k_ = table(kv_lens);
  if (s.page_size == 0) return;
  const int64_t width = s.kv_len / s.page_size + 1;
  std::vector<int64_t> pages(s.batch * width);
  std::iota(pages.begin(), pages.end(), 0);
  std::shuffle(pages.begin(), pages.end(), random_);
  for (int64_t i = 0; i < std::ssize(pages); ++i) {
    if (i % width * s.page_size >= kv_lens[i / width]) pages[i] = 1 << 30;
  }
  block_table_ = table(pages, s.batch);
  kv_rows_ = {s.batch * width, s.kv_heads, s.page_size};
}

Shape Call::query(int64_t sequence, int64_t head, int64_t row, int64_t column) const {
  if (!cu_seqlens_q_.present()) return {sequence, head, row, column};
  return {0, head, std::lround(cu_seqlens_q_.get({0, 0, 0, sequence})) + row, column};
}

Shape Call::key(int64_t sequence, int64_t kv_head, int64_t row, int64_t column) const {
  if (const int64_t size = scenario.page_size; size > 0) {
    return {std::lround(block_table_.get({sequence, 0, 0, row / size})), kv_head, row % size, column};
  }
  if (!cu_seqlens_k_.present()) return {sequence, kv_head, row, column};
  return {0, kv_head, std::lround(cu_seqlens_k_.get({0, 0, 0, sequence})) + row, column};
}

void Call::fill_inputs() {
  const Scenario& s = scenario;
  std::normal_distribution normal;
  const auto fill_row = [&](Array& array, Shape index, double first) {
    for (; index[3] < array.size()[3]; ++index[3]) {
      array.set(index, index[3] == 0 && first != 0 ? first : normal(random_));
    }
  };
  const double root = std::sqrt(std::abs(s.logit_shift));
  for (int64_t b = 0; b < s.batch; ++b) {
    for (int64_t i = 0; i < s.heads * q_lens[b]; ++i) {
      fill_row(q, query(b, i % s.heads, i / s.heads), root);
      fill_row(dout, query(b, i % s.heads, i / s.heads), 0);
    }
    for (int64_t i = 0; i < s.kv_heads * kv_lens[b]; ++i) {
      fill_row(k, key(b, i % s.kv_heads, i / s.kv_heads), std::copysign(root, s.logit_shift));
      fill_row(v, key(b, i % s.kv_heads, i / s.kv_heads), 0);
    }
  }
  if (s.bias) {
    bias = uniform(*s.bias, {s.batch, s.heads, s.q_len, s.kv_len}, -2, 2);
    bias.for_each([&](Shape index) {
      if (index[2] % 7 == 3 || random_() % 3 == 0) bias.set(index, s.bias == DType::boolean ? 0 : -INFINITY);
    });
  }
  if (s.alibi) slopes = uniform(DType::f32, {s.batch, s.heads, 1, 1}, 0, 0.3);
  if (s.sinks) sinks = uniform(DType::f32, {1, s.heads, 1, 1}, -1, 4);
  if (s.dtype != DType::e4m3) return;
  for (Array* factors : {&q_descale, &k_descale, &v_descale}) {
    *factors = uniform(DType::f32, {s.batch, s.kv_heads, 1, 1}, 0.5, 2);
  }
}

AttnStatus Call::run_pass(AttnCall call, int32_t pass) {
  const AttnKernel& kernel = *plugin_.kernel;
  call.workspace_size = kernel.workspace_size(kernel.self, &call, pass);
  Array workspace(DType::boolean, {1, 1, 1, static_cast<int64_t>(call.workspace_size)}, {0, 0, 0, 1}, 256);
  call.workspace = workspace.send(plugin_.on_gpu())->data;
  const AttnStatus status = (pass == ATTN_FORWARD ? kernel.forward : kernel.backward)(kernel.self, &call);
  workspace.fetch();
  if (!workspace.gaps_intact()) throw std::runtime_error("the kernel wrote outside its workspace");
  return status;
}

AttnStatus Call::run(const std::function<void(AttnCall&)>& edit) {
  const Scenario& s = scenario;
  AttnCall call{.struct_size = sizeof call,
                .device = plugin_.on_gpu() ? ATTN_CUDA : ATTN_CPU,
                .message = message.data(),
                .message_size = message.size(),
                .batch = s.batch,
                .heads = s.heads,
                .kv_heads = s.kv_heads,
                .q_len = s.q_len,
                .kv_len = s.kv_len,
                .head_dim = s.head_dim,
                .v_dim = s.v_dim,
                .causal = s.causal,
                .bottom_right = s.bottom_right,
                .window_left = s.window_left,
                .window_right = s.window_right,
                .scale = s.scale,
                .softcap = s.softcap,
                .dropout = s.dropout,
                .dropout_seed = s.seed,
                .backward_follows = s.backward,
                .chunk = s.chunk};
  const std::pair<Array&, const AttnTensor*&> slots[] = {{q, call.q},
                                                         {k, call.k},
                                                         {v, call.v},
                                                         {bias, call.bias},
                                                         {out, call.out},
                                                         {lse, call.lse},
                                                         {dout, call.dout},
                                                         {dq, call.dq},
                                                         {dk, call.dk},
                                                         {dv, call.dv},
                                                         {slopes, call.alibi_slopes},
                                                         {sinks, call.sinks},
                                                         {cu_seqlens_q_, call.cu_seqlens_q},
                                                         {cu_seqlens_k_, call.cu_seqlens_k},
                                                         {seqused_k_, call.seqused_k},
                                                         {block_table_, call.block_table},
                                                         {q_descale, call.q_descale},
                                                         {k_descale, call.k_descale},
                                                         {v_descale, call.v_descale}};
  for (const auto& [array, slot] : slots) slot = array.send(plugin_.on_gpu());
  edit(call);
  AttnStatus status = run_pass(call, ATTN_FORWARD);
  if (status == ATTN_OK && s.backward) status = run_pass(call, ATTN_BACKWARD);
  for (const auto& slot : slots) slot.first.fetch();
  return status;
}

}  // namespace attn::kernels::test
