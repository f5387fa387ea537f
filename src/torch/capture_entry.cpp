// What a watched process calls: the preloaded library in a C++ program, and the Python package in a script.

#include <dlfcn.h>

#include "capture/call.hpp"
#include "capture/hooks.hpp"
#include "capture/run.hpp"
#include "plugin/attn_check.h"
#include "report/formats.hpp"
#include "torch/entry_point.hpp"

extern "C" int attn_check_adapter(const char* torch, const char* part, const char** text);

namespace {

using namespace attn;

void (*observe)(const AttnObserverHooks*) = nullptr;

/// Returns the reason for a failure, or null.
const char* load_observer(const char* torch) {
  const char* text = nullptr;
  if (attn_check_adapter(torch, "observer", &text) != 0) return text;
  void* observer = dlopen(text, RTLD_NOW | RTLD_LOCAL);
  if (observer != nullptr)
    observe = reinterpret_cast<decltype(observe)>(dlsym(observer, "attn_torch_observe"));
  return observe == nullptr ? dlerror() : nullptr;
}

}  // namespace

extern "C" {

/// Starts to watch, if the environment asks for it. `torch` is the folder that holds PyTorch's lib and
/// include.
ATTN_EXPORT void attn_check_capture_attach(const char* torch) {
  if (!capture::start_watching()) return;
  if (const char* failure = observe == nullptr ? load_observer(torch) : nullptr) {
    return capture::take_note("doubt",
                              (std::string("PyTorch's operators are not watched: ") + failure).c_str());
  }
  observe(&capture::observer_hooks());
}

ATTN_EXPORT void attn_check_capture_finish(int for_good) {
  if (for_good != 0 && observe != nullptr) observe(nullptr);
  capture::finish_watching(for_good != 0);
}

ATTN_EXPORT void attn_check_capture_note(const char* kind, const char* text) {
  capture::take_note(kind, text);
}

ATTN_EXPORT void attn_check_capture_locate_by(capture::Locator locator) { capture::set_locator(locator); }

ATTN_EXPORT void attn_check_capture_trace_by(capture::Tracer tracer) { capture::set_tracer(tracer); }

ATTN_EXPORT void* attn_check_capture_begin(const AttnSeenCall* call) {
  return capture::observer_hooks().begin(call);
}

ATTN_EXPORT void attn_check_capture_end(void* open, const AttnSeenValue* results, size_t count) {
  capture::observer_hooks().end(open, results, count);
}

/// Answers with the environment of a new run, as NAME=VALUE entries that each end in a record separator
/// (0x1e). `mode` holds sync, the two ends of the calls to dump, verify and max_dump.
ATTN_EXPORT int attn_check_capture_prepare(const char* out, const int64_t* mode, const char** text) {
  return answer(text, [&] {
    capture::Settings settings{{}, out, mode[0] != 0, {mode[1], mode[2]}, mode[3], mode[4]};
    std::string entries;
    for (const auto& [name, value] : capture::prepare_run(settings))
      entries.append(name).append("=").append(value) += '\x1e';
    return entries;
  });
}

/// Answers with the JSON report of the run that the environment describes.
ATTN_EXPORT int attn_check_capture_gather(int failed, const char** text) {
  return answer(text, [&] {
    Report report{.command = "capture", .environment = {{"version", ATTN_CHECK_VERSION}}};
    capture::gather_run(capture::Settings::from_environment(), failed != 0, report);
    return render_json(report);
  });
}

}  // extern "C"
