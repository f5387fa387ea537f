#pragma once

#include <sys/types.h>

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace attn {

struct Command {
  std::vector<std::string> words;                  ///< The first is looked up in PATH.
  std::map<std::string, std::string> environment;  ///< Added to ours.
  std::map<int, int> descriptors;                  ///< The child's descriptor to ours.
  bool own_group = false;    ///< Keeps Ctrl-C from it, and lets `signal` reach its children.
  bool outlives_us = false;  ///< It goes on if this process is killed.
};

/// How a process ended.
struct Ending {
  int code = 0;
  int signal = 0;

  static Ending from_wait_status(int status);
  /// As a shell gives it: 128 + N for signal N.
  int shell_code() const { return signal != 0 ? 128 + signal : code; }
  /// "exit code 3", "signal 11 (Segmentation fault)"
  std::string describe() const;
};

/// A child process. It is killed when this object, or the thread that made it, goes away.
class Process {
 public:
  /// Throws InputError if the program cannot be started.
  explicit Process(const Command& command);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t id() const { return id_; }
  void signal(int number) const;
  /// Nothing if it still runs after `seconds`.
  std::optional<Ending> wait_for(double seconds);
  Ending wait();

 private:
  pid_t id_ = -1;
  bool own_group_;
  std::optional<Ending> ending_;
};

/// The file that a shell would run for this word, or nothing.
std::optional<std::filesystem::path> find_program(const std::string& word);
/// 0 if the process is gone.
int64_t resident_bytes(pid_t process);

/// The folder of libattn_check.so, which is the Python package's and also holds bin/, kernels/ and torch/.
std::filesystem::path package_folder();
/// The attn-check program.
std::filesystem::path own_program();
/// `stated` if not empty; otherwise $ATTN_CHECK_PYTHON, the active environment's interpreter, or python3.
std::string python_interpreter(const std::string& stated);

}  // namespace attn
