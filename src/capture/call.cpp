#include "capture/call.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>

#include "core/reject.hpp"
#include "core/text.hpp"

namespace attn::capture {
namespace {

std::atomic<Tracer> current_tracer = nullptr;

std::string function_of(const Call& call, const Option& option) {
  const Tracer tracer = current_tracer;
  return tracer == nullptr ? "" : tracer(call.functions, std::string(option.name).c_str());
}

std::vector<int32_t> entries_of(const TensorView& table) {
  std::vector<int32_t> entries(table ? table.count() : 0);
  for (int64_t i = 0; i < std::ssize(entries); ++i) {
    entries[i] = static_cast<int32_t>(table.at(unflatten(i, table.size)));
  }
  return entries;
}

int64_t longest_of(const std::vector<int32_t>& offsets, int64_t stated) {
  if (stated > 0) return stated;
  int64_t longest = 0;
  for (size_t i = 1; i < offsets.size(); ++i)
    longest = std::max(longest, int64_t{offsets[i]} - offsets[i - 1]);
  return longest;
}

void read_tables(Problem& p, const Call& call, const Tensors& tensors) {
  p.cu_seqlens_q = entries_of(tensors[Role::cu_seqlens_q]);
  p.cu_seqlens_k = entries_of(tensors[Role::cu_seqlens_k]);
  p.seqused_k = entries_of(tensors[Role::seqused_k]);
  p.block_table = entries_of(tensors[Role::block_table]);
  if (!p.cu_seqlens_q.empty()) {
    p.batch = std::ssize(p.cu_seqlens_q) - 1;
    p.q_tokens = std::exchange(p.q_len, longest_of(p.cu_seqlens_q, call.longest_q));
  }
  if (tensors[Role::block_table]) {
    p.pages = tensors[Role::k].size[kBatch];
    p.page_size = std::exchange(p.kv_len, p.kv_len * tensors[Role::block_table].size[kColumn]);
    // FlashAttention 2 gives the lengths of paged sequences as offsets.
    for (size_t i = p.seqused_k.size() + 1; i < p.cu_seqlens_k.size(); ++i) {
      p.seqused_k.push_back(p.cu_seqlens_k[i] - p.cu_seqlens_k[i - 1]);
    }
    p.cu_seqlens_k.clear();
  } else if (!p.cu_seqlens_k.empty()) {
    p.kv_tokens = std::exchange(p.kv_len, longest_of(p.cu_seqlens_k, call.longest_kv));
  }
}

}  // namespace

void set_tracer(Tracer tracer) noexcept { current_tracer = tracer; }

Call with_functions_checked(Call call) {
  for (const Option* option : kOptions) {
    if (call.functions != 0 && option->form() == Option::Form::function && function_of(call, *option).empty())
      call.leave_out_functions(*option);
  }
  return call;
}

bool Call::has_tables() const {
  return std::ranges::any_of(kIndexInputs, [&](Role role) { return tensors[role].present; });
}

void Call::set(const Option& option, double value, size_t member) {
  try {
    Problem scratch;
    option.read(option.members[member], value, scratch);
    require(number_count < std::ssize(numbers), "too many options");
    const auto index = static_cast<uint8_t>(std::ranges::find(kOptions, &option) - kOptions.begin());
    numbers.at(number_count++) = {index, static_cast<uint8_t>(member), value};
  } catch (const InputError&) {
    unmodelled = option.name;
  }
}

std::optional<double> Call::stated(const Option& option) const {
  std::optional<double> last;
  for (const Number& given : std::span(numbers).first(number_count)) {
    if (kOptions.at(given.option) == &option && given.member == 0) last = given.value;
  }
  return last;
}

std::string title_of(const Call& call) {
  if (call.number < 0) return "a backward call whose forward call is not known";
  std::string place = call.place.module.empty() ? "" : " in " + call.place.module.text();
  if (call.place.step >= 0) place += fmt::format(" at step {}", call.place.step);
  if (call.place.replay > 0)
    place += fmt::format("{} in replay {} of its graph", place.empty() ? "" : ",", call.place.replay);
  return fmt::format("call {} ({}{}{})", call.number, name_of(call.pass()), place.empty() ? "" : ",", place);
}

std::optional<Where> Place::where() const {
  if (module.empty() && step < 0 && stack.empty() && replay == 0) return std::nullopt;
  Where found{module.text(), step < 0 ? std::nullopt : std::optional(step)};
  for (const std::string_view frame : parts_of(stack.letters.data(), '\n'))
    found.stack.emplace(found.stack.begin(), frame);
  if (replay > 0) found.replay = replay;
  return found;
}

Problem problem_of(const Call& call, const Tensors& tensors) {
  const Dims& q = tensors[Role::q].size;
  const Dims& v = tensors[Role::v].size;
  Problem p{tensors[Role::q].dtype, q[kBatch], q[kHead], v[kHead], q[kRow], v[kRow], q[kColumn], v[kColumn]};
  read_tables(p, call, tensors);
  for (const auto& [option, member, value] : std::span(call.numbers).first(call.number_count))
    kOptions.at(option)->read(kOptions.at(option)->members[member], value, p);
  if (p.window_right == 0 && p.window_left < 0) p.causal = true;
  if (p.causal) p.window_right = -1;
  for (const Option* option : kOptions) {
    if (option->form() == Option::Form::none && option->tensor && tensors[*option->tensor])
      option->read(option->members[0], 1, p);
    if (option->form() == Option::Form::function && call.functions != 0)
      option->read({.text = function_of(call, *option)}, p);
  }
  if (tensors[Role::bias]) p.bias = tensors[Role::bias].dtype;
  p.backward = call.backward;

  std::array<uint64_t, 2> state = call.dropout_state;
  if (const TensorView& offset = tensors[kSeedOffset]) memcpy(&state[1], offset.data, sizeof state[1]);
  if (const TensorView& seed = tensors[kSeed]) memcpy(state.data(), seed.data, seed.span_bytes());
  p.dropout_seed = state[0];
  p.dropout_offset = state[1];
  return p;
}

bool has_standard_lse(const Problem& problem) {
  return !problem.bias && !problem.alibi && !problem.alignment_matters() && problem.kv_len > 0;
}

}  // namespace attn::capture
