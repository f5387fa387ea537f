#include "explore/questions.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "trial/abilities.hpp"

namespace attn {
namespace {

using Topics = std::vector<std::string>;

std::string probe_topic(const std::string& name) { return fmt::format("the {} probe", name); }
std::string pass_topic(Pass pass) { return fmt::format("the {} pass", name_of(pass)); }

Topics topics_of(const Trial& trial) {
  Topics topics = feature_names(features_of(trial.problem()));
  topics.insert(topics.begin(), {probe_topic(trial.probe), std::string(name_of(trial.problem().dtype))});
  return topics;
}

std::string topic_of(const Option& option, const Problem& problem) {
  return option.form() == Option::Form::on_off && option.is_on(problem) ? option.noun
                                                                        : option.spelled(problem);
}

/// Spelled as the flags that pin them.
Topics topics_of(const Pins& pins) {
  Topics topics;
  const auto add = [&](const char* flag, const auto& values) {
    for (const auto& value : values) {
      if constexpr (requires { value.size(); }) {
        topics.push_back(fmt::format("{} {}", flag, fmt::join(value, ",")));
      } else {
        topics.push_back(fmt::format("{} {}", flag, value));
      }
    }
  };
  add("--shape", pins.shapes);
  add("--kv-len", pins.kv_lens);
  add("--heads", pins.heads);
  add("--kv-heads", pins.kv_heads);
  add("--head-dim", pins.head_dims);
  add("--v-dim", pins.v_dims);
  add("--page-size", pins.page_sizes);
  for (const DType dtype : pins.dtypes) topics.emplace_back(name_of(dtype));
  for (const auto& [option, holder] : pins.options) {
    if (option->feature != 0) topics.push_back(topic_of(*option, holder));
  }
  return topics;
}

Topics pins_met_by(const Problem& p) {
  Topics topics = topics_of(Pins{{{p.batch, p.heads, p.q_len, p.head_dim}},
                                 {p.kv_len},
                                 {p.heads},
                                 {p.kv_heads},
                                 {p.head_dim},
                                 {p.v_dim},
                                 {p.page_size},
                                 {p.dtype}});
  for (const Option* option : kOptions) {
    if (option->feature != 0 && option->form() != Option::Form::none) topics.push_back(topic_of(*option, p));
  }
  return topics;
}

void answer_backward(const Observation& observation, Answer forward, Coverage& coverage) {
  const bool reached = (observation.finding && observation.finding->pass == Pass::backward) ||
                       std::ranges::any_of(observation.figures, [](const Figures& of) {
                         return is_gradient(parse_role(of.tensor).value());
                       });
  const bool refused = observation.backward_refused || forward == Answer::refused;
  const Answer answer = refused ? Answer::refused : (reached ? forward : Answer::open);
  coverage.answer(pass_topic(Pass::backward), answer, observation.reason);
}

}  // namespace

void pose_questions(const Trial& trial, Coverage& coverage) {
  coverage.ask({pass_topic(Pass::forward)});
  if (trial.problem().backward) coverage.ask({pass_topic(Pass::backward)});
  for (const std::string& topic : topics_of(trial)) coverage.ask({topic});
}

void require_pins(const Pins& pins, Coverage& coverage) {
  for (const std::string& topic : topics_of(pins)) coverage.ask({.topic = topic, .required = true});
  if (const auto backward = pins.settings_of(kBackward); !backward.empty() && backward[0].holder.backward)
    require_pass(Pass::backward, coverage);
}

void require_probe(const std::string& name, Coverage& coverage) {
  coverage.ask({.topic = probe_topic(name), .required = true});
}

void require_pass(Pass pass, Coverage& coverage) {
  coverage.ask({.topic = pass_topic(pass), .required = true});
}

void answer_questions(const Trial& trial, const Observation& observation, Coverage& coverage) {
  Answer answer = observation.outcome == Outcome::refused ? Answer::refused : Answer::open;
  std::string obstacle = observation.reason.substr(0, observation.reason.find('\n'));
  if (observation.outcome == Outcome::called) {
    const bool is_blunt = observation.blunt && !observation.failed();
    answer = is_blunt ? Answer::open : Answer::judged;
    obstacle = is_blunt ? "rounding alone could explain most of a result" : "";
  }
  Topics topics = topics_of(trial);
  for (const std::string& topic : pins_met_by(trial.problem())) topics.push_back(topic);
  topics.push_back(pass_topic(Pass::forward));
  for (const std::string& topic : topics) coverage.answer(topic, answer, obstacle);
  if (trial.problem().backward) answer_backward(observation, answer, coverage);

  // Each result that the kernel is seen to return becomes a question of its own.
  for (const Figures& of : observation.figures) {
    const bool is_blunt = 2 * of.unchecked > of.elements;
    coverage.ask(
        {of.tensor, is_blunt && !observation.failed() ? Answer::open : Answer::judged, false, obstacle});
  }
}

void answer_by_refusal(const Trial& trial, const Problem& plain, const Observation& observation,
                       Coverage& coverage) {
  if (observation.backward_refused)
    return coverage.ask({pass_topic(Pass::backward), Answer::refused, false, observation.reason});
  const Topics shared = topics_of(Trial{.subject = {plain}});
  for (const std::string& topic : topics_of(trial)) {
    if (observation.outcome == Outcome::refused && std::ranges::count(shared, topic) == 0)
      coverage.ask({topic, Answer::refused});
  }
}

}  // namespace attn
