#include "commands/session.hpp"

#include "plugin/loader.hpp"

namespace attn {

void describe_kernel(Session& session) {
  const Loaded& loaded = session.supervisor.loaded();
  session.report.environment["device"] = loaded.device_description;
  session.report.environment["kernel"] = session.filing.request.kernel;
  session.report.environment["call"] = loaded.abilities.summary;
  session.report.environment.insert(loaded.versions.begin(), loaded.versions.end());
  if (loaded.lacks_gpu) session.report.assume("no usable GPU was found, so the kernel ran on the CPU");
  if (needs_python(session.filing.request.kernel))
    session.report.results.push_back({"call", loaded.abilities.summary});
  for (const auto& [name, value] : session.report.environment)
    session.filing.request.environment[name] = value;
}

}  // namespace attn
