#pragma once

#include <deque>
#include <filesystem>
#include <shared_mutex>

#include "commands/session.hpp"
#include "io/memory_file.hpp"
#include "runner/crew.hpp"

namespace attn {

/// A standalone script for one finding.
struct Script {
  std::filesystem::path path;
  std::string source;
  ScriptGoal goal;
  Trial trial;
  bool is_fatal = false;  ///< It faults, hangs or ends its process.
  std::optional<std::string> obstacle = "the run was interrupted before it could be tried";
};

/// Runs scripts before they are handed over.
class Rehearsal {
 public:
  Rehearsal(Session& session, Crew& crew) : session_(session), crew_(crew) {}

  /// Starts Python for so many scripts, as far as there are helpers. Importing torch takes longer than most
  /// scripts, and needs no device.
  void expect(int64_t scripts);
  /// Writes each and runs it. One that shows its fault loses its obstacle, and the others are removed again.
  void run(const std::vector<Script*>& scripts);

 private:
  /// A Python that imports torch and what else the kernel is slow to import, and then waits for its script.
  struct Interpreter {
    explicit Interpreter(const Session& session);
    /// Returns what speaks against the script.
    std::optional<std::string> run(const Script& script, const Session& session, std::shared_mutex& device);

    MemoryFile order;
    MemoryFile output;
    Channel gate;
    std::optional<Process> process;
  };
  void try_script(Script& script, std::optional<Interpreter>& interpreter);

  Session& session_;
  Crew& crew_;
  std::deque<std::optional<Interpreter>> interpreters_;
  std::shared_mutex device_;
};

/// Gives the finding its script, or the reason why it has none.
void hand_over(const Script& script, Finding& finding);

}  // namespace attn
