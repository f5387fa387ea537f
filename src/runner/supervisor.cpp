#include "runner/supervisor.hpp"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <csignal>
#include <utility>

#include "core/error.hpp"
#include "core/stopwatch.hpp"
#include "plugin/loader.hpp"
#include "runner/interrupt.hpp"

namespace attn {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();
constexpr double kUsualStart = 1;
constexpr double kGenerous = 3;  ///< Times the usual timeout.
constexpr size_t kLongestHistory = 256;
/// Far more than a kernel needs for the few elements of a far trial.
constexpr int64_t kFilledSpan = int64_t{256} << 20;

bool is_far(const Trial& trial) {
  return std::ranges::any_of(trial.placements.items, [](const Placement& at) { return at.far_axis >= 0; });
}

/// Each position along a far axis is mapped by itself, and each such step waits for a GPU's other contexts.
bool maps_much(const Trial& trial) {
  constexpr int64_t kFewPositions = 16;
  return std::ranges::any_of(kRoles, [&](Role role) {
    const int axis = trial.placements[role].far_axis;
    return axis >= 0 && trial.problem().shape_of(role)[axis] > kFewPositions;
  });
}

bool is_provoking(const Trial& trial) {
  constexpr int64_t kPastGrid = 65536;
  const Problem& p = trial.problem();
  return trial.placements != PerRole<Placement>{} || trial.own_memory_guard != Guard::none ||
         !trial.earlier.empty() || p.batch * p.q_len * p.kv_len == 0 ||
         std::max(p.batch, p.heads) >= kPastGrid;
}

/// Such a call's fault is the kind that stalls a driver, so not even the first runs beside other work.
bool is_misaligned(const Trial& trial) {
  return std::ranges::any_of(kRoles, [&](Role role) {
    const Placement& at = trial.placements[role];
    return (at.offset | at.pad) * size_of(trial.problem().dtype_of(role)) % 16 != 0;
  });
}

/// The allocators of frameworks, drivers and the system say so only in words.
bool says_out_of_memory(const std::string& reason) {
  return std::ranges::any_of(std::array{"memory", "Memory", "ALLOC_FAILED", "bad_alloc"},
                             [&](const char* mark) { return reason.find(mark) != std::string::npos; });
}

Observation hang_in(Pass pass, double timeout) {
  return {.fatal = true,
          .finding = Finding{.code = Code::hang,
                             .message = fmt::format("the {} pass does not end within {:.3g} s", name_of(pass),
                                                    timeout),
                             .pass = pass},
          .timeout = timeout};
}

/// A kernel may change the worker's current folder.
Trial with_absolute_paths(Trial trial) {
  if (trial.subject.source) {
    for (std::string& file : trial.subject.source->files) file = std::filesystem::absolute(file);
  }
  for (Trial& earlier : trial.earlier) earlier = with_absolute_paths(earlier);
  return trial;
}

}  // namespace

Supervisor::Supervisor(const KernelOptions& options, const std::string& python, std::optional<double> timeout)
    : pool_(std::make_shared<WorkerPool>(options, python)),
      hosts_python_(needs_python(options.kernel)),
      timeout_(timeout) {
  worker();
  abilities_ = loaded_.abilities;
  abilities_.is_function = hosts_python_ && !options.kernel.starts_with("torch:");
  abilities_.is_ours = options.kernel.starts_with("torch:") || is_shipped(options.kernel);
}

Supervisor::~Supervisor() {
  for (const Seat* each : {&plain_, &patching_}) {
    if (each->worker) pool_->discard(each->worker->id);
  }
}

std::unique_ptr<Supervisor> Supervisor::make_helper() const {
  std::unique_ptr<Supervisor> helper(new Supervisor);
  helper->pool_ = pool_;
  helper->is_helper_ = true;
  helper->loaded_ = loaded_;
  helper->timeout_ = timeout_;
  return helper;
}

void Supervisor::discard_workers() {
  plain_ = {};
  patching_ = {};
  is_delayed_ = false;
  pool_->discard_all_but(-1);
}

void Supervisor::reload(const std::string& axes) {
  if (axes == loaded_.axes.at(0)) return;
  discard_workers();
  pool_->set_axes(axes);
  // Only the first worker chose the device.
  const bool lacks_gpu = std::exchange(loaded_, {}).lacks_gpu;
  worker();
  loaded_.lacks_gpu = lacks_gpu;
  abilities_ = loaded_.abilities;
  abilities_.is_function = true;
}

Worker& Supervisor::worker() {
  std::optional<Worker>& worker = seat().worker;
  if (!worker) {
    Loaded again;
    worker = is_delayed_ ? pool_->take_patching() : pool_->take(loaded_.device.empty() ? loaded_ : again);
    seat().used = false;
  }
  return *worker;
}

void Supervisor::vacate(Seat& seat) {
  if (!seat.worker || !seat.used) return;
  pool_->discard(seat.worker->id);
  seat.worker.reset();
}

void Supervisor::restart() {
  vacate(plain_);
  if (is_delayed_) vacate(patching_);
}

std::vector<Trial> Supervisor::history() const {
  const std::deque<Trial>& calls = (is_delayed_ ? patching_ : plain_).history;
  return calls.empty() ? std::vector<Trial>{} : std::vector<Trial>(calls.begin(), calls.end() - 1);
}

Observation Supervisor::run_delayed(const Trial& trial) {
  try {
    if (!no_delays_) worker();
  } catch (const Interrupted&) {
    throw;
  } catch (const std::runtime_error& error) {
    no_delays_ = error.what();
  }
  if (no_delays_) return {.outcome = Outcome::undecided, .reason = *no_delays_};
  bool lost_solitude = false;
  const Observation observation = run_once(trial, lost_solitude);
  if (observation.shows(Code::hang)) no_delays_ = "a call ran out of time under them";
  return observation;
}

Observation Supervisor::run(const Trial& trial) {
  if (const auto limit = broken_limit(abilities_, trial))
    return {.outcome = Outcome::skipped, .reason = *limit};
  if (std::exchange(has_raised_, false)) vacate(seat());
  is_delayed_ = trial.reruns.delays.has_value();
  if (is_delayed_) return run_delayed(trial);
  bool lost_solitude = false;
  Observation observation = run_once(trial, lost_solitude);
  if (observation.out_of_memory && is_helper_) throw Inconclusive(observation.reason);
  const bool was_crowded = observation.out_of_memory
                               ? makes_room()
                               : lost_solitude && observation.passed() && !observation.finding;
  if (!was_crowded) return observation;
  const Observation crowded = std::exchange(observation, run_once(trial, lost_solitude));
  observation.compile_seconds += crowded.compile_seconds;
  // Its allocator would keep the memory, and the helpers that found none would be dropped for good.
  if (crowded.out_of_memory && hold_helpers_ && !observation.finding) {
    vacate(seat());
    pool_->settle();
  }
  return observation;
}

bool Supervisor::makes_room() {
  if (hold_helpers_) hold_helpers_();
  patching_ = {};
  // A helper that is held or dropped discards its own worker.
  if (!pool_->discard_all_but(plain_.worker ? plain_.worker->id : -1) && !hold_helpers_) return false;
  pool_->settle();
  return true;
}

Observation Supervisor::run_once(const Trial& trial, bool& lost_solitude) {
  const Stopwatch watch;
  const bool is_large = bytes_of(trial) > kLargeTrialBytes;
  const bool fresh = !seat().used || !seat().worker;
  std::deque<Trial>& history = seat().history;
  const pid_t id = worker().id;
  const double started = watch.seconds();
  Sharing& sharing = pool_->sharing();
  std::optional<Sharing::Hazard> hazard;
  if (is_misaligned(trial) || sharing.may_fault(is_provoking(trial))) hazard.emplace(sharing);
  const bool needs_solitude = trial.alone || trial.reruns.count > 0;
  // The next trial unmaps what this one maps.
  const bool remaps =
      on_gpu() && (maps_much(trial) || (!fresh && !history.empty() && maps_much(history.back())));
  std::optional<Sharing::Alone> alone;
  if (needs_solitude || is_large || remaps || hazard) alone.emplace(sharing, id);
  if (is_large || hazard) pool_->settle();
  const double waited = watch.seconds();
  worker().channel.send(Message::run, encode(with_absolute_paths(trial)));
  // The host imports slow modules before it forks the second worker, and a user's module may compile.
  if (fresh) compile_seconds_ += std::max(started - kUsualStart, 0.0);
  if (!std::exchange(seat().used, true)) history.clear();
  history.insert(history.end(), trial.earlier.begin(), trial.earlier.end());
  history.push_back(trial);
  while (history.size() > kLongestHistory) history.pop_front();

  Observation observation = await(trial, alone);
  // With no helpers, there were none to crowd it. But a first launch loads code, which may wipe shared memory
  // too.
  lost_solitude =
      (needs_solitude && !alone && !is_large && (is_helper_ || hold_helpers_)) || (trial.alone && fresh);
  // Before the others go on, so that the next call that may fault waits for this worker's end.
  if (observation.fatal && observation.finding) sharing.note_fault(is_provoking(trial));
  if (observation.fatal) vacate(seat());
  alone.reset();
  hazard.reset();
  spdlog::debug("{:.1f} ms, {:.1f} waiting, {:.1f} compiling, {} {}, {}: {}: {}", 1e3 * watch.seconds(),
                1e3 * waited, 1e3 * observation.compile_seconds, fresh ? "new" : "same",
                is_delayed_ ? "patcher" : (is_helper_ ? "helper" : "worker"), trial.probe,
                describe(trial.problem()),
                observation.finding ? observation.finding->message : observation.reason);
  observation.out_of_memory =
      observation.outcome == Outcome::undecided && says_out_of_memory(observation.reason);
  compile_seconds_ += observation.compile_seconds;
  if (!is_delayed_ && work_of(trial.problem()) < 1e8 && observation.outcome == Outcome::called)
    recent_seconds_ =
        std::max(0.9 * recent_seconds_, observation.kernel_seconds - observation.compile_seconds);
  has_raised_ = on_gpu() && observation.shows(Code::exception);
  // What stood in the way may have been left by the worker's earlier calls.
  if (observation.fatal && observation.outcome == Outcome::undecided && !fresh)
    return run_once(trial, lost_solitude);
  return observation;
}

double Supervisor::timeout_for(const Trial& trial) const {
  // Time enough for a plain loop on one core, or for one thread to a row on a GPU.
  const double for_the_work = work_of(trial.problem()) / (on_gpu() ? 2e10 : 5e7);
  const double usual = timeout_.value_or(10 + for_the_work);
  if (patience_ == Patience::generous || is_delayed_) return kGenerous * usual;
  return patience_ == Patience::brief ? std::min(usual, 1 + 10 * recent_seconds_ + for_the_work) : usual;
}

Observation Supervisor::await(const Trial& trial, std::optional<Sharing::Alone>& alone) {
  const double timeout = timeout_for(trial);
  // On a GPU the driver may compile a module inside the first launch, which it does not tell us.
  const double until_launched = on_gpu() && !timeout_ && patience_ != Patience::brief
                                    ? timeout * (patience_ == Patience::usual ? 6 : 3)
                                    : timeout;
  const bool far = !on_gpu() && is_far(trial);
  const int64_t resident = far ? resident_bytes(worker().id) : 0;
  std::optional<Pass> pass;
  double patience = kNever;
  double compiling = 0;
  for (;;) {
    Channel::Received message{Message::timed_out};
    // Time for which another worker has stopped this one does not count.
    for (double left = patience; left > 0 && message.kind == Message::timed_out;) {
      const double stopped = pool_->sharing().stopped_seconds();
      message = worker().channel.receive(left);
      left = alone ? 0 : pool_->sharing().stopped_seconds() - stopped;
    }
    switch (message.kind) {
      case Message::forward:
      case Message::backward:
        pass = message.kind == Message::forward ? Pass::forward : Pass::backward;
        patience = until_launched;
        break;
      case Message::launched:
        patience = timeout;
        break;
      case Message::left:
        pass.reset();
        patience = kNever;
        break;
      case Message::compiling:
        compiling += std::stod(message.body);
        alone.reset();
        break;
      case Message::answer: {
        auto observation = decode<Observation>(message.body);
        observation.compile_seconds = std::max(observation.compile_seconds, compiling);
        return observation;
      }
      case Message::input_error:
        throw InputError(message.body);
      case Message::inconclusive:
        return {.outcome = Outcome::undecided, .reason = message.body};
      case Message::timed_out:
        // A right kernel may fill a buffer that has a tensor's strides, as the gradient of as_strided does.
        if (far && resident_bytes(worker().id) - resident > kFilledSpan) {
          return {.outcome = Outcome::refused,
                  .reason = "it runs out of time while it fills the memory that far strides span",
                  .fatal = true};
        }
        return hang_in(pass.value(), patience);
      default:
        return lose_worker(pass);
    }
  }
}

Observation Supervisor::lose_worker(std::optional<Pass> pass) {
  const Ending ending = pool_->reap(worker().id);
  seat().worker.reset();
  if (!pass || ending.signal == SIGKILL) {
    const char* cause = ending.signal == SIGKILL ? ", as when memory runs out" : " outside the kernel";
    return {.outcome = Outcome::undecided,
            .reason = fmt::format("the worker ended with {}{}", ending.describe(), cause),
            .fatal = true};
  }
  return {.fatal = true,
          .finding = Finding{.code = Code::crash,
                             .message = fmt::format("the {} pass ends the process with {}", name_of(*pass),
                                                    ending.describe()),
                             .pass = pass}};
}

Dump Supervisor::dump(const Trial& trial, const DumpRequest& request) {
  is_delayed_ = trial.reruns.delays && patching_.worker;
  DumpOrder order{with_absolute_paths(trial), request};
  order.request.folder = std::filesystem::absolute(request.folder);
  worker().channel.send(Message::dump, encode(order));
  const Channel::Received answer = worker().channel.receive();
  if (answer.kind == Message::answer) {
    auto dump = decode<Dump>(answer.body);
    dump.case_file = request.folder / std::filesystem::path(dump.case_file).filename();
    return dump;
  }
  if (answer.kind == Message::input_error) throw InputError(answer.body);
  seat().used = true;
  vacate(seat());
  throw Inconclusive("the case file could not be written: " +
                     (answer.body.empty() ? "the worker ended" : answer.body));
}

}  // namespace attn
