#include <fmt/format.h>

#include "core/error.hpp"
#include "core/text.hpp"
#include "probes/registry.hpp"

namespace attn {

const std::vector<Probe>& all_probes() {
  // Cheap ones that often find something come first.
  static const std::vector<Probe> probes{{.name = "reference",
                                          .question = "are the results of ordinary calls right?",
                                          .derive = [](const Trial& base, const Scope& /*scope*/,
                                                       Random& /*random*/) { return std::vector{base}; },
                                          .share = 14,
                                          .in_check = true},
                                         mask_probe(),
                                         values_probe(),
                                         options_probe(),
                                         bounds_probe(),
                                         poison_probe(),
                                         layout_probe(),
                                         history_probe(),
                                         calls_probe(),
                                         dropout_probe(),
                                         far_probe(),
                                         race_probe(),
                                         stream_probe(),
                                         batch_probe(),
                                         empty_probe(),
                                         pages_probe(),
                                         sizes_probe(),
                                         limits_probe(),
                                         large_probe(),
                                         queries_probe()};
  return probes;
}

const Probe& probe_named(std::string_view name) {
  std::vector<std::string> names;
  for (const Probe& probe : all_probes()) {
    if (probe.name == name) return probe;
    names.emplace_back(probe.name);
  }
  throw InputError(fmt::format("there is no probe '{}'; the probes are {}", name, listed(names)));
}

Observation examine(Runner& runner, const Trial& trial) {
  const Probe& probe = probe_named(trial.probe);
  return probe.examine != nullptr ? probe.examine(runner, trial) : runner.run(trial);
}

}  // namespace attn
