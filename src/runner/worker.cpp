#include "runner/worker.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <fstream>
#include <mutex>

#include "core/error.hpp"
#include "device/driver.hpp"
#include "io/process.hpp"
#include "judge/evidence.hpp"
#include "plugin/loader.hpp"
#include "runner/messages.hpp"

namespace attn {
namespace {

/// Tells the supervisor, and the patcher if there is one, when the kernel has control.
class Reporter final : public Listener {
 public:
  Reporter(const Channel& channel, std::string sanitizer_log, delays::Patcher* patcher)
      : channel_(channel), sanitizer_log_(std::move(sanitizer_log)), patcher_(patcher) {}

  void entering(Pass pass, const Trial& trial, const Tensors& tensors) override {
    if (!sanitizer_log_.empty())
      std::ofstream(sanitizer_log_, std::ios::app) << sanitizer_log_line(trial.problem(), tensors);
    inside_ = pass;
    if (patcher_ != nullptr) patcher_->set_inside(true);
    send(pass == Pass::forward ? Message::forward : Message::backward);
  }
  void launched() override { send(Message::launched); }
  void left() override {
    inside_.reset();
    if (patcher_ != nullptr) patcher_->set_inside(false);
    send(Message::left);
  }
  void compiling(double seconds) override { send(Message::compiling, std::to_string(seconds)); }

  void send(Message kind, const std::string& body = {}) {
    const std::scoped_lock lock(mutex_);
    channel_.send(kind, body);
  }
  std::optional<Pass> inside() const { return inside_; }

 private:
  const Channel& channel_;
  std::string sanitizer_log_;
  delays::Patcher* patcher_;
  std::mutex mutex_;
  std::optional<Pass> inside_;
};

bool runs_on(const Abilities& abilities, DeviceId::Kind kind) {
  return (abilities.devices >> static_cast<int>(kind) & 1U) != 0;
}

struct Hosted {
  AttnKernel kernel;
  LoadAnswer answer;
  bool lacks_gpu = false;
};

Hosted load_through(const AttnHostHooks& hooks, const KernelOptions& options) {
  const AttnKernel* table = nullptr;
  std::vector<char> message(64 << 10);
  const AttnStatus status =
      hooks.load(load_request(options).c_str(), &table, message.data(), message.size() - 1);
  if (status == ATTN_ERROR) throw InputError(message.data());
  if (status != ATTN_OK) throw Inconclusive(message.data());
  return {checked_table(*table, options.kernel), load_answer(message.data())};
}

/// Fills in the device, if none was named.
Hosted load(const AttnHostHooks& hooks, KernelOptions& options) {
  const auto choose_device = [&](bool cpu, bool cuda) {
    if (options.device.empty()) options.device = cuda && (!cpu || cuda_device_count() > 0) ? "cuda:0" : "cpu";
  };
  const std::string named = options.device;
  if (hooks.load != nullptr) choose_device(true, true);
  Hosted hosted = hooks.load != nullptr ? load_through(hooks, options)
                                        : Hosted{load_kernel(options.kernel, package_folder() / "kernels")};
  options.device = named;
  const Abilities abilities = abilities_of(hosted.kernel);
  choose_device(runs_on(abilities, DeviceId::Kind::cpu), runs_on(abilities, DeviceId::Kind::cuda));
  // On the CPU it would be another kernel, whose pass says nothing of the one that was meant.
  hosted.lacks_gpu = named.empty() && options.device == "cpu" && runs_on(abilities, DeviceId::Kind::cuda);
  if (hosted.lacks_gpu) require_sound_driver();
  return hosted;
}

Observation after_fault(const DeviceFault& fault, std::optional<Pass> pass) {
  const std::string text = fault.what();
  if (!pass)
    return {.outcome = Outcome::undecided,
            .reason = "the device was lost outside the kernel: " + text,
            .fatal = true};
  Finding finding{.code = Code::crash, .pass = pass};
  const std::string what = text.substr(text.rfind(": ") == std::string::npos ? 0 : text.rfind(": ") + 2);
  if (text.find("illegal memory access") != std::string::npos) finding.code = Code::out_of_bounds;
  if (text.find("misaligned") != std::string::npos) finding.code = Code::misaligned;
  finding.message = fmt::format("the {} pass faults on the device: {}", name_of(*pass), what);
  return {.fatal = true, .finding = finding};
}

/// It is never freed, since the driver reports to it until the process ends.
delays::Patcher* start_patching(const delays::Tools& tools) {
  // Otherwise all of a framework's modules would load, and be patched, together with ours.
  setenv("CUDA_MODULE_LOADING", "LAZY", 1);
  return new delays::Patcher(delays::load_sanitizer_api(tools.library), package_folder() / "patches.fatbin");
}

/// Once a kernel is loaded it ends the process with nothing destroyed, since the device may be lost.
void serve(const Channel& channel, const AttnHostHooks& hooks) {
  const Channel::Received first = channel.receive();
  if (first.kind != Message::load) return;
  auto options = decode<KernelOptions>(first.body);
  delays::Patcher* patcher = options.patches_with ? start_patching(*options.patches_with) : nullptr;
  const auto [kernel, answer, lacks_gpu] = load(hooks, options);
  Abilities abilities = abilities_of(kernel);
  abilities.guessed = answer.guessed;
  for (const std::string& item : answer.requirements) add_requirement(abilities, item);
  for (const std::string& item : options.requirements) add_requirement(abilities, item);
  const DeviceId id = parse_device(options.device);
  if (!runs_on(abilities, id.kind)) {
    throw Inconclusive(fmt::format("{} does not run on {}", options.kernel,
                                   id.is_cuda() ? "a GPU" : "the CPU, and needs a GPU"));
  }
  if (patcher != nullptr) patcher->set_inside(false);
  const std::unique_ptr<Device> device = open_device(id);
  std::optional<delays::Delayer> delayer;
  if (patcher != nullptr) delayer.emplace(*patcher, *device, options.patches_with->disassembler);
  Reporter reporter(channel, options.sanitizer_log, patcher);
  Instrument instrument(*device, kernel, abilities, reporter,
                        {!options.sanitizer_log.empty(), options.exact, delayer ? &*delayer : nullptr});
  reporter.send(Message::answer,
                encode(Loaded{abilities, name_of(id), device->description(), device->free_memory(),
                              answer.versions, answer.axes, lacks_gpu, answer.imports}));

  for (Channel::Received order = channel.receive(); order.kind != Message::closed;
       order = channel.receive()) {
    try {
      if (order.kind == Message::dump) {
        const auto [trial, request] = decode<DumpOrder>(order.body);
        reporter.send(Message::answer, encode(instrument.dump(trial, request)));
      } else {
        Observation observation = instrument.run(decode<Trial>(order.body));
        if (!answer.axes.empty() && answer.axes[0] == "bshd") advise_from_bshd(observation);
        std::fflush(nullptr);
        reporter.send(Message::answer, encode(observation));
      }
    } catch (const DeviceFault& fault) {
      if (order.kind == Message::dump) reporter.send(Message::inconclusive, fault.what());
      reporter.send(Message::answer, encode(after_fault(fault, reporter.inside())));
      break;
    } catch (const InputError& error) {
      reporter.send(Message::input_error, error.what());
    } catch (const std::exception& error) {
      if (!reporter.inside()) {
        reporter.send(Message::inconclusive, error.what());
        continue;
      }
      const Finding finding{.code = Code::crash,
                            .message = fmt::format("the kernel throws: {}", error.what())};
      reporter.send(Message::answer, encode(Observation{.fatal = true, .finding = finding}));
      break;
    }
  }
  std::fflush(nullptr);
  _exit(0);
}

}  // namespace

void serve_as_worker(const Channel& channel, const AttnHostHooks& hooks) {
  try {
    serve(channel, hooks);
  } catch (const InputError& error) {
    channel.send(Message::input_error, error.what());
  } catch (const std::exception& error) {
    channel.send(Message::inconclusive, error.what());
  }
  _exit(0);
}

}  // namespace attn
