#pragma once

#include <functional>

#include "trial/runner.hpp"

namespace attn {

inline Observation passing() { return {.figures = {{.tensor = "out", .typical = 0.5, .elements = 100}}}; }

/// A wrong result whose error is this share of its norm.
inline Observation wrong(double error, Role role = Role::out, std::optional<Cause> cause = {}) {
  Observation observation{
      .finding = Finding{.message = "wrong",
                         .tensor = std::string(name_of(role)),
                         .pass = pass_of(role),
                         .size = Size{error, error, 100, 0.5}},
      .figures = {{.tensor = std::string(name_of(role)), .typical = 1000 * error, .elements = 100}}};
  if (cause) observation.finding->name_cause(*cause, "a cause");
  return observation;
}

inline Observation failing(Code code, Pass pass = Pass::forward) {
  return {.fatal = code == Code::crash || code == Code::hang,
          .finding = Finding{.code = code, .message = std::string(name_of(code)), .pass = pass}};
}

/// A kernel that is a function of the trial, and computes nothing.
class FakeRunner : public Runner {
 public:
  using Behaviour = std::function<Observation(const Trial&)>;
  explicit FakeRunner(Behaviour behaviour) : behaviour_(std::move(behaviour)) {}

  Observation run(const Trial& trial) override {
    if (const auto limit = broken_limit(abilities_, trial))
      return {.outcome = Outcome::skipped, .reason = *limit};
    trials.push_back(trial);
    in_process_.push_back(trial);
    return behaviour_(trial);
  }
  void restart() override {
    ++restarts;
    in_process_.clear();
  }
  std::vector<Trial> history() const override {
    return {in_process_.begin(), in_process_.end() - (in_process_.empty() ? 0 : 1)};
  }
  void set_patience(Patience given) override { patience = given; }
  Abilities& abilities() override { return abilities_; }
  bool on_gpu() const override { return has_gpu; }
  int64_t free_memory() const override { return 0; }
  double compile_seconds() const override { return 0; }

  std::vector<Trial> trials;
  bool has_gpu = false;
  int restarts = 0;
  Patience patience = Patience::usual;

 private:
  Behaviour behaviour_;
  std::vector<Trial> in_process_;
  Abilities abilities_{
      .dtypes = 1 << ATTN_F32 | 1 << ATTN_F16 | 1 << ATTN_BF16,
      .features = ATTN_CAUSAL | ATTN_TOP_LEFT | ATTN_WINDOW | ATTN_SCALE | ATTN_GROUPED_HEADS,
      .backward = true};
};

}  // namespace attn
