#include "cli/tracing.hpp"

#include <unistd.h>

#include "io/bytes.hpp"
#include "io/memory_file.hpp"
#include "io/process.hpp"

namespace attn {
namespace {

std::string ask_python(const std::string& python, const std::string& job, const std::string& name,
                       const std::string& detail) {
  constexpr int kAnswer = 3;
  const MemoryFile answer;
  const Ending ending =
      Process({.words = {python_interpreter(python), package_folder() / "_host.py", job, name, detail},
               .descriptors = {{STDOUT_FILENO, STDERR_FILENO}, {kAnswer, answer.get()}}})
          .wait();
  std::string text = answer.text();
  if (text.empty()) reject("{}: reading it ends Python with {}", name, ending.describe());
  if (ending.code == 3) throw Inconclusive(text);
  if (ending.code != 0) throw InputError(text);
  return text;
}

}  // namespace

std::string traced_function(const Option& option, const std::string& name, const std::string& python) {
  if (name == "none") return name;
  if (name.ends_with(".json")) return blaming(name, [&] { return std::string(map_file(name).text()); });
  return ask_python(python, "trace", name, option.name);
}

std::string described_task(const std::string& task, const std::string& workloads, const std::string& python) {
  return ask_python(python, "describe", task, workloads);
}

}  // namespace attn
