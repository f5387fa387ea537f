#include "io/process.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstring>
#include <fstream>
#include <sstream>
#include <thread>

#include "core/environment.hpp"
#include "core/error.hpp"

namespace attn {
namespace {

std::vector<std::string> environment_for(const Command& command) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!command.environment.contains(text.substr(0, text.find('=')))) entries.push_back(text);
  }
  for (const auto& [name, value] : command.environment) entries.push_back(fmt::format("{}={}", name, value));
  return entries;
}

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

Ending Ending::from_wait_status(int status) {
  return WIFSIGNALED(status) ? Ending{0, WTERMSIG(status)} : Ending{WEXITSTATUS(status), 0};
}

std::string Ending::describe() const {
  return signal != 0 ? fmt::format("signal {} ({})", signal, strsignal(signal))
                     : fmt::format("exit code {}", code);
}

Process::Process(const Command& command) : own_group_(command.own_group) {
  // All is allocated before the fork, since other threads may hold the allocator's locks.
  std::vector<std::string> words = command.words;
  std::vector<std::string> environment = environment_for(command);
  const std::vector<char*> argv = pointers_to(words);
  const std::vector<char*> envp = pointers_to(environment);
  std::array<int, 2> failure{};  // Carries errno back if exec fails.
  if (pipe2(failure.data(), O_CLOEXEC) != 0)
    throw Inconclusive(fmt::format("cannot make a pipe: {}", strerror(errno)));

  id_ = fork();
  if (id_ == 0) {
    if (!command.outlives_us) prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (own_group_) setpgid(0, 0);
    const int report = fcntl(failure[1], F_DUPFD_CLOEXEC, 64);
    for (const auto& [theirs, ours] : command.descriptors) {
      dup2(ours, theirs);
      fcntl(theirs, F_SETFD, 0);
    }
    execvpe(argv[0], argv.data(), envp.data());
    const int cause = errno;
    _exit(write(report, &cause, sizeof cause) > 0 ? 127 : 126);
  }
  int cause = errno;
  close(failure[1]);
  const bool failed = id_ < 0 || read(failure[0], &cause, sizeof cause) > 0;
  close(failure[0]);
  if (!failed) return;
  if (id_ > 0) wait();
  throw InputError(fmt::format("cannot run {}: {}", command.words[0], strerror(cause)));
}

Process::~Process() {
  signal(SIGKILL);
  wait();
}

void Process::signal(int number) const {
  if (!ending_) kill(own_group_ ? -id_ : id_, number);
}

std::optional<Ending> Process::wait_for(double seconds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  while (!ending_) {
    int status = 0;
    if (waitpid(id_, &status, WNOHANG) != 0) {
      ending_ = Ending::from_wait_status(status);
    } else if (std::chrono::steady_clock::now() >= deadline) {
      break;
    } else {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }
  return ending_;
}

Ending Process::wait() {
  int status = 0;
  while (!ending_) {
    if (waitpid(id_, &status, 0) >= 0 || errno != EINTR) ending_ = Ending::from_wait_status(status);
  }
  return *ending_;
}

std::optional<std::filesystem::path> find_program(const std::string& word) {
  std::istringstream folders(word.find('/') == word.npos ? variable("PATH") : ".");
  for (std::string folder; std::getline(folders, folder, ':');) {
    const std::filesystem::path path = std::filesystem::path(folder) / word;
    std::error_code ignored;
    if (std::filesystem::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0)
      return std::filesystem::absolute(path);
  }
  return std::nullopt;
}

int64_t resident_bytes(pid_t process) {
  int64_t mapped = 0;
  int64_t resident = 0;
  std::ifstream(fmt::format("/proc/{}/statm", process)) >> mapped >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

std::filesystem::path package_folder() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&package_folder), &self);
  return std::filesystem::weakly_canonical(self.dli_fname).parent_path();
}

std::filesystem::path own_program() { return package_folder() / "bin" / "attn-check"; }

std::string python_interpreter(const std::string& stated) {
  if (!stated.empty()) return stated;
  if (const char* chosen = std::getenv("ATTN_CHECK_PYTHON")) return chosen;
  if (const char* active = std::getenv("VIRTUAL_ENV")) return std::string(active) + "/bin/python";
  return "python3";
}

}  // namespace attn
