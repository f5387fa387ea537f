#include "cli/tracing.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include "io/bytes.hpp"
#include "io/descriptor.hpp"
#include "runner/process.hpp"

namespace attn {

std::string traced_function(const Option& option, const std::string& name, const std::string& python) {
  constexpr int kAnswer = 3;
  if (name == "none") return name;
  if (name.ends_with(".json")) return blaming(name, [&] { return std::string(map_file(name).text()); });
  const Descriptor answer(memfd_create("attn-check function", MFD_CLOEXEC));
  const Ending ending =
      Process({.words = {python_interpreter(python), package_folder() / "_host.py", option.name, name},
               .descriptors = {{STDOUT_FILENO, STDERR_FILENO}, {kAnswer, answer.get()}}})
          .wait();
  std::string text(map_file(fmt::format("/proc/self/fd/{}", answer.get())).text());
  if (text.empty()) reject("{}: tracing it ends Python with {}", name, ending.describe());
  if (ending.code == 3) throw Inconclusive(text);
  if (ending.code != 0) throw InputError(text);
  return text;
}

}  // namespace attn
