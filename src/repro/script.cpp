// States a trial in the terms of runtime.py, which does the rest.
#include "repro/script.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <set>

#include "attention/arithmetic.hpp"
#include "attention/computes.hpp"
#include "attention/python_source.hpp"
#include "attention/slots.hpp"
#include "stage/inputs.hpp"

namespace attn {
namespace {

constexpr std::string_view kRuntime =
#include "runtime.inc"
    ;
constexpr std::string_view kFunction = "def attention(";

std::string literal(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

constexpr auto number = python_number;

template <class Numbers>
std::string tuple(const Numbers& numbers) {
  return fmt::format("({})", fmt::join(numbers, ", "));
}

/// The arguments of one Python call.
class Arguments {
 public:
  void add(std::string text) { items_.push_back(std::move(text)); }
  void add_if(bool wanted, std::string_view name, std::string_view value = "True") {
    if (wanted) add(fmt::format("{}={}", name, value));
  }
  void add_unless(double usual, std::string_view name, double value) {
    add_if(value != usual, name, number(value));
  }
  bool empty() const { return items_.empty(); }
  std::string in_a_line(std::string_view callee) const {
    return fmt::format("{}({})", callee, fmt::join(items_, ", "));
  }
  std::string in_lines(std::string_view callee, size_t indent) const {
    const std::string margin = "\n" + std::string(indent, ' ');
    return fmt::format("{}({}    {},{})", callee, margin, fmt::join(items_, "," + margin + "    "), margin);
  }

 private:
  std::vector<std::string> items_;
};

std::string draw_of(const Distribution& d) {
  constexpr std::array kMasks{"", "random", "causal", "last keys", "first keys", "some rows"};
  Arguments arguments;
  arguments.add(fmt::to_string(d.seed));
  arguments.add_if(d.kind == Distribution::Kind::uniform, "uniform");
  arguments.add_unless(1, "scale", d.scale);
  arguments.add_if(d.offset != 0 || std::signbit(d.offset), "offset", fmt::format("{:#}", double{d.offset}));
  arguments.add_if(d.row_period > 0, "row_period", fmt::to_string(d.row_period));
  arguments.add_unless(0, "outlier_scale", d.outlier_scale);
  arguments.add_if(d.fix_column_0, "column_0",
                   tuple(std::array{number(d.column_0), number(d.column_0_slope)}));
  arguments.add_if(d.mask != MaskPattern::none, "mask",
                   fmt::format("({}, {}, {})", literal(kMasks.at(static_cast<size_t>(d.mask))), d.mask_edge,
                               number(d.masked_value)));
  return arguments.in_a_line("Draw");
}

std::string change_of(Role role, const Dims& index, double value) {
  return fmt::format("({}, {}, {})", literal(name_of(role)), tuple(index), number(value));
}

/// A script draws no codes. The steps of a stepwise trial follow from the recipe, whatever a file holds of
/// the last.
bool reads_file(const Trial& trial) {
  return (trial.subject.source || trial.problem().is_coded()) && !trial.stepwise;
}

std::string input_of(const Trial& trial, Role role, const std::string& case_file) {
  const Problem& p = trial.problem();
  const TensorView view = view_of(trial, role);
  Arguments arguments;
  arguments.add(tuple(view.size));
  arguments.add(fmt::format("torch.{}", torch_name_of(view.dtype)));
  if (view.dtype == DType::i32) {
    arguments.add(fmt::format("[{}]", fmt::join(p.indices(role), ", ")));
  } else {
    arguments.add(reads_file(trial) ? literal(case_file)
                                    : draw_of(distribution_of(p, trial.subject.recipe, role)));
  }
  // A kernel may branch on the stride of an axis of size 1, so that one is kept too.
  arguments.add_if(view.stride != dense_strides(view.size), "stride", tuple(view.stride));
  const int64_t offset = site_of(trial, role).offset % 4096;
  arguments.add_if(offset != 0, "offset", fmt::to_string(offset));
  const Guard guard = trial.placements[role].guard;
  arguments.add_if(guard != Guard::none, "guard", guard == Guard::end ? "\"end\"" : "\"start\"");
  return arguments.in_a_line("Input");
}

/// The makers of a script's functions.
class Functions {
 public:
  /// Returns the source that gives the function.
  std::string add(std::string_view kind, const Term& term, std::span<const Op> leaves) {
    const std::string name = fmt::format("make_{}_{:04x}", kind, term->hash >> 48);
    const PythonSource source = python_source(term, name, leaves);
    makers.insert(source.maker);
    return fmt::format("{}({})", name, source.tables);
  }

  std::set<std::string> makers;
};

/// Of the coarsest operation on the way to a logit.
double roughness_of(const Term& score) {
  double roughness = 0;
  for (const Term& term : nodes_of(score)) {
    if (term->op == Op::tanh) roughness = std::max(roughness, arithmetic::kTanhError);
    if (!term->table && term->op != Op::input && size_of(term->dtype) == 2)
      roughness = std::max(roughness, unit_roundoff(term->dtype));
  }
  return roughness;
}

void add_problem(Arguments& arguments, const Problem& p, Functions& functions) {
  constexpr std::array kLeaves{Op::score, Op::batch, Op::head, Op::row, Op::key, Op::offset};
  Program program = lower(p);
  program.mask_the_score();
  arguments.add_if(true, "scale", number(p.softmax_scale()));
  arguments.add_if(true, "logit", functions.add("logit", program.score, kLeaves));
  arguments.add_unless(0, "roughness", roughness_of(program.score));
  arguments.add_if(program.band.diagonal.has_value(), "diagonal",
                   fmt::to_string(program.band.diagonal.value_or(0)));
  arguments.add_if(program.sink.has_value(), "sink", literal(name_of(program.sink.value_or(Role::q))));
  arguments.add_unless(0, "dropout", p.dropout);
  arguments.add_if(p.latent > 0, "latent");
  arguments.add_if(p.has_joint_gradient(), "joint_gradient");
  const auto [qk, weights, values] = computes_of(p);
  arguments.add_unless(0, "score_error", qk.roundoff / 2 + qk.step / 2);
  arguments.add_unless(0, "weight_error",
                       weights.roundoff + values.roundoff + 2 * (weights.step + values.step));
  const std::vector<int64_t> freed = freed_keys(p);
  arguments.add_if(std::ranges::count(freed, 0) < p.batch, "freed",
                   fmt::format("[{}]", fmt::join(freed, ", ")));
  arguments.add_if(p.lse_base_2, "lse_base_2");
  arguments.add_if(p.kv_head_modulo, "kv_head_modulo");
  Arguments learned;
  for (const Role role : kParameterGradients)
    learned.add_if(p.uses(role), name_of(rule_of(role).gradient_of.value()), tuple(p.shape_of(role)));
  arguments.add_if(!learned.empty(), "learned", learned.in_a_line("dict"));
  Arguments given;
  for (const Option* option : kOptions) {
    if (option->form() != Option::Form::function || !option->is_on(p)) continue;
    const Function& function = option->function_in(p);
    given.add_if(true, option->name, functions.add(option->name, function.term.value(), leaves_of(function)));
  }
  arguments.add_if(!given.empty(), "functions", given.in_a_line("dict"));
}

std::string call_of(const Trial& trial, const std::string& function, const std::string& case_file,
                    Functions& functions) {
  const Problem& p = trial.problem();
  const Case& subject = trial.subject;
  constexpr size_t kIndent = 8;
  Arguments inputs;
  for (const Role role : kRoles) {
    if (is_input(role) && role != Role::dropout_keep && p.uses(role))
      inputs.add_if(true, name_of(role), input_of(trial, role, case_file));
  }
  Arguments arguments;
  arguments.add(function);
  arguments.add(inputs.in_lines("dict", kIndent + 4));
  add_problem(arguments, p, functions);

  std::vector<std::string> edits;
  for (int64_t edit = 0; edit < subject.edits && !reads_file(trial); ++edit) {
    std::vector<std::string> changes;
    for (const auto& [role, index, value] : changes_of(subject.recipe, edit, views_of(trial)))
      changes.push_back(change_of(role, index, value));
    edits.push_back(fmt::format("[{}]", fmt::join(changes, ", ")));
  }
  if (subject.nan)
    edits.push_back(fmt::format("[{}]", change_of(subject.nan->role, subject.nan->index, NAN)));
  arguments.add_if(!edits.empty(), "edits", fmt::format("[{}]", fmt::join(edits, ", ")));
  arguments.add_if(trial.stepwise, "stepwise");

  const int slots = trial.poison[Area::slots];
  arguments.add_if(p.ragged() && slots > 0, "unused_byte", fmt::to_string(slots));
  arguments.add_if(trial.grad_mode != GradMode::enabled, "mode",
                   trial.grad_mode == GradMode::no_grad ? "torch.no_grad" : "torch.inference_mode");
  std::vector<std::string> frozen;
  frozen.reserve(trial.frozen.size());
  for (const Role role : trial.frozen) frozen.push_back(literal(name_of(role)));
  arguments.add_if(!frozen.empty(), "frozen", fmt::format("[{}]", fmt::join(frozen, ", ")));
  arguments.add_if(trial.interleaved, "interleaved");
  arguments.add_if(trial.launch != Launch::plain, "launch",
                   trial.launch == Launch::graph ? "\"graph\"" : "\"late producer\"");
  return arguments.in_lines("Call", kIndent);
}

/// The name of the function in runtime.py that looks for the failure.
const char* check_for(const ScriptGoal& goal) {
  switch (goal.code) {
    case Code::launch_failed:
    case Code::exception:
    case Code::hang:
    case Code::invalid_output:
    case Code::missing_gradient:
      return "check_shapes";
    case Code::non_finite_output:
      return "check_finite";
    case Code::nan_swallowed:
      return "check_nan_arrives";
    case Code::input_modified:
      return "check_untouched";
    case Code::history_dependent:
      return "check_own_memory";
    case Code::bad_dropout:
      return "check_dropout";
    case Code::wrong_mask:
      return "check_mask";
    default:
      return "check_values";
  }
}

std::string case_of(const Trial& trial, const std::vector<std::string>& calls, const ScriptRequest& request) {
  const ScriptGoal& goal = request.goal;
  const Problem& p = trial.problem();
  Arguments arguments;
  arguments.add("device");
  arguments.add(check_for(goal));
  for (const std::string& call : calls) arguments.add(call);
  const bool at_key = goal.tensor && has_key_rows(*goal.tensor);
  const std::array first{goal.index[kBatch], at_key ? goal.index[kHead] : p.kv_head_of(goal.index[kHead])};
  arguments.add_if(first != std::array<int64_t, 2>{}, "first_head", tuple(first));
  arguments.add_if(!trial.subject.source && trial.subject.recipe.family == Family::normal, "independent");
  arguments.add_if(trial.gradients_only, "gradients_only");
  arguments.add_if(trial.same_objects, "same_objects");
  arguments.add_if(goal.loud, "loud");
  arguments.add_unless(0, "timeout", goal.timeout);
  arguments.add_if(trial.reruns.count > 0, "runs",
                   fmt::to_string(std::max<int64_t>(trial.reruns.count, 1000)));
  arguments.add_if(trial.poison[Area::own_memory] > 0 || goal.code == Code::unwritten_output, "soiled");
  return fmt::format("def case(device=\"{}\"):\n    return {}\n", request.on_gpu ? "cuda" : "cpu",
                     arguments.in_lines("Case", 4));
}

}  // namespace

std::string standalone_script(const Trial& trial, const ScriptRequest& request) {
  std::vector<std::string> blocks{request.source_of(trial)};
  if (blocks[0].empty()) return {};
  Functions functions;
  std::vector<std::string> calls;
  for (const Trial& earlier : trial.earlier) {
    // What stands before the function loads the kernel, which must keep its state from call to call.
    Trial call = earlier;
    call.same_objects = trial.same_objects;
    const std::string source = request.source_of(call);
    const size_t start = source.find(kFunction);
    if (start == std::string::npos) return {};
    std::string name = "attention";
    if (!blocks[0].ends_with(source.substr(start))) {
      name = fmt::format("earlier_attention_{}", calls.size());
      blocks.push_back(fmt::format("def {}({}", name, source.substr(start + kFunction.size())));
    }
    calls.push_back(call_of(call, name, request.case_file, functions));
  }
  calls.push_back(call_of(trial, "attention", request.case_file, functions));
  blocks.insert(blocks.end(), functions.makers.begin(), functions.makers.end());
  blocks.push_back(case_of(trial, calls, request));
  return fmt::format("# {}\n# {}\n# Exits with 1 while the fault shows.\n{}\n\n{}\n\nmain(case())\n",
                     literal(request.headline), describe(trial.problem()), fmt::join(blocks, "\n\n"),
                     kRuntime);
}

}  // namespace attn
