#include "capture/hooks.hpp"

#include <fmt/format.h>
#include <pthread.h>

#include <algorithm>
#include <sstream>

#include "capture/operators.hpp"
#include "capture/quiet.hpp"
#include "capture/session.hpp"
#include "core/error.hpp"

namespace attn::capture {
namespace {

struct Process {
  std::mutex mutex;
  std::shared_ptr<Session> session;  ///< Made when there is something to say: most processes have nothing.
  bool gave_up = false;
};

// Neither is ever destroyed, since operators run during exit too.
std::atomic<const Settings*> current_settings = nullptr;
Process* const process = new Process;
std::atomic<Locator> current_locator = nullptr;

/// Attention calls that are open on this thread. One call passes through up to three operators.
thread_local int depth = 0;
thread_local int64_t calls_begun = 0;

struct Open {
  std::shared_ptr<Session> session;
  const Operator* known = nullptr;
  bool is_nested = false;
  bool holds_depth = false;
  std::optional<Session::Watched> watched;
  std::string suspect;  ///< The name of an operator that is not known, but sounds like attention.
  int64_t calls_before = 0;
};

thread_local int functions_open = 0;

std::shared_ptr<Session> session() {
  const Settings* settings = current_settings;
  const std::lock_guard lock(process->mutex);
  if (settings == nullptr || process->gave_up || process->session) return process->session;
  try {
    process->session = std::make_shared<Session>(*settings);
  } catch (const std::exception& error) {
    process->gave_up = true;
    tell(fmt::format("this process is not watched: {}", error.what()));
  }
  return process->session;
}

void guarded(const std::function<void()>& work) noexcept {
  try {
    try {
      work();
    } catch (const std::exception& error) {
      if (const auto current = session())
        current->process_report().doubt(fmt::format("watching failed: {}", error.what()));
    }
  } catch (...) {  // NOLINT(bugprone-empty-catch): with no memory even to say so, the program still goes on.
  }
}

/// Handlers run last to first, and ours must run while CUDA still works: so again once a GPU is in use.
void finish_at_exit(bool on_gpu) {
  static std::array<std::atomic<bool>, 2> registered{};
  if (!registered.at(on_gpu ? 1 : 0).exchange(true)) std::atexit([] { finish_watching(false); });
}

int32_t wants(const char* name) {
  if (current_settings == nullptr) return 0;
  const std::string_view text = name;
  if (belongs_to_scaler(text)) take_note(text.starts_with("aten::_amp_update_scale") ? "step" : "scaler", "");
  return find_operator(text) != nullptr || sounds_like_attention(text) ? 1 : 0;
}

Place locate() {
  Place place;
  const Locator locator = current_locator;
  if (locator == nullptr) return place;
  std::array<char, sizeof(Place)> answer{};
  locator(answer.data(), answer.size());
  std::istringstream lines(answer.data());
  std::string text;
  if (!std::getline(lines, text) || !(lines >> place.step)) return {};
  place.module = text;
  if (std::getline(lines >> std::ws, text, '\0')) place.stack = text;
  return place;
}

void watch(Open& open, const AttnSeenCall& seen, bool backward) {
  std::optional<Call> call;
  try {
    call = read_call(seen, open.known);
  } catch (const Inconclusive& obstacle) {
    return open.session->pass_over(backward, fmt::format("they came with {}", obstacle.what()));
  }
  if (!backward) call->place = locate();
  open.watched = open.session->begin(*call);
  finish_at_exit(call->device.is_cuda());
}

std::unique_ptr<Open> open_call(const AttnSeenCall& seen) {
  auto open = std::make_unique<Open>();
  const bool is_function = seen.kernel != nullptr;
  open->known = is_function ? nullptr : find_operator(seen.name);
  const bool is_attention = is_function || open->known != nullptr;
  const bool backward = is_function ? seen.backward != 0 : is_attention && open->known->backward;
  const std::span arguments(seen.arguments, seen.count);
  calls_begun += is_attention ? 1 : 0;
  if (std::ranges::count(arguments, ATTN_SEEN_STAND_IN, &AttnSeenValue::kind) > 0) return nullptr;
  open->is_nested = depth > 0;
  if (open->is_nested && (functions_open == 0 || backward || !is_attention)) return nullptr;
  open->session = session();
  if (!open->session) return nullptr;
  if (!is_attention) {
    // Helpers of an attention library take fewer tensors than Q, K and V. An autograd function shows none.
    if (!arguments.empty() && std::ranges::count(arguments, ATTN_SEEN_TENSOR, &AttnSeenValue::kind) < 3)
      return nullptr;
    open->suspect = seen.name;
    open->calls_before = calls_begun;
    return open;
  }
  if (open->is_nested) {
    if (is_function) open->session->ignore(seen.pair);
    return open;
  }
  watch(*open, seen, backward);
  // A function's backward pass ends in another autograd node, which an exception would keep from running.
  open->holds_depth = !(is_function && backward);
  depth += open->holds_depth ? 1 : 0;
  functions_open += open->holds_depth && is_function ? 1 : 0;
  return open;
}

void close_call(Open& open, std::span<const AttnSeenValue> results) {
  ProcessReport& process_report = open.session->process_report();
  depth -= open.holds_depth ? 1 : 0;
  functions_open -= open.holds_depth && open.known == nullptr ? 1 : 0;
  if (!open.suspect.empty() && calls_begun == open.calls_before) {
    process_report.count(
        kBlindSpots, open.suspect + " sounds like attention, but is not known: --watch can wrap its caller");
  }
  if (open.is_nested && open.known != nullptr && results.size() > 1) open.session->ignore(results[1].storage);
  if (!open.watched) return;
  Call& call = open.watched->call;
  read_results(call, open.known, results);
  if (results.empty()) {
    for (const Role role : kOutputs) {
      if (!call.reads(role)) call.tensors[role] = {};  // Its buffers were never filled.
    }
  }
  if (open.known != nullptr && open.known->kernel == "torch:math") {
    process_report.count(
        kBlindSpots, "PyTorch's math back end has no backward operator, so only its forward pass is watched");
  }
  open.session->end(*open.watched, results.empty());
}

void* begin(const AttnSeenCall* seen) {
  std::unique_ptr<Open> open;
  if (current_settings != nullptr) guarded([&] { open = open_call(*seen); });
  return open.release();
}

void end(void* open, const AttnSeenValue* results, size_t count) {
  const std::unique_ptr<Open> owned(static_cast<Open*>(open));
  guarded([&] { close_call(*owned, {results, count}); });
}

}  // namespace

bool start_watching() noexcept {
  guarded([] {
    // A forked child has no reader thread and no GPU. It starts a session of its own if it needs one.
    // The parent's is abandoned, not destroyed: that would wait for the thread.
    [[maybe_unused]] static const int kAtFork =
        pthread_atfork(nullptr, nullptr, [] { std::construct_at(process); });
    auto settings = std::make_unique<Settings>(Settings::from_environment());
    if (current_settings == nullptr && !settings->journals.empty()) current_settings = settings.release();
    finish_at_exit(false);
  });
  return is_watching();
}

void finish_watching(bool for_good) noexcept {
  guarded([&] {
    std::unique_lock lock(process->mutex);
    const std::shared_ptr<Session> current = process->session;
    if (for_good) {
      current_settings = nullptr;
      process->session.reset();
      process->gave_up = false;
    }
    lock.unlock();
    if (current) current->finish();
  });
}

bool is_watching() noexcept { return current_settings != nullptr; }

void set_locator(Locator locator) noexcept { current_locator = locator; }

const AttnObserverHooks& observer_hooks() {
  static constexpr AttnObserverHooks kHooks{wants, begin, end};
  return kHooks;
}

void take_note(std::string_view kind, const char* text) noexcept {
  guarded([&] {
    const std::shared_ptr<Session> current = session();
    if (!current) return;
    ProcessReport& process_report = current->process_report();
    if (kind == "blind") process_report.count(kBlindSpots, text);
    if (kind == "unseen" && depth == 0) process_report.count(kUnseen, text);
    if (kind == "assume") process_report.edit([&](Report& report) { report.assume(text); });
    if (kind == "doubt") process_report.doubt(text);
    if (kind == "graph") current->replays().begin_graph(std::stoll(text));
    if (kind == "replay")
      current->replays().count_replay(std::stoll(text), std::stoll(std::strchr(text, ' ')));
    if (kind == "rank") process_report.set_rank(std::stoll(text));
    if (kind == "scaler" || kind == "step") current->notice_scaler(kind == "step");
  });
}

}  // namespace attn::capture
