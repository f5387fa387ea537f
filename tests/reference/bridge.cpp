// compute_reference() for reference_bridge.py. Each function returns null, or the text of an error.

#include <nlohmann/json.hpp>

#include "attention/json.hpp"
#include "reference/reference.hpp"

#define EXPORT extern "C" [[gnu::visibility("default")]] const char*

namespace {

struct State {
  std::unique_ptr<attn::Device> device;
  attn::Problem problem;
  attn::Tensors inputs;
  attn::ErrorModel model;
  attn::Reference reference;
  std::string error;
};

State& state = *new State;  // Never destroyed: the driver may be gone by then.

template <class Work>
const char* attempt(const Work& work) {
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return (state.error = error.what()).c_str();
  }
}

}  // namespace

/// Releases all memory, and takes this device.
EXPORT bridge_open(const char* device) {
  return attempt([&] {
    state.reference = {};
    state.device = attn::open_device(attn::parse_device(device));
  });
}

/// `views` are the inputs whose roles are in `names`.
EXPORT bridge_prepare(const char* problem_json, const char* const* names, const attn::TensorView* views,
                      int count, bool replay) {
  return attempt([&] {
    state.problem = nlohmann::json::parse(problem_json).get<attn::Problem>();
    attn::validate(state.problem);
    state.inputs = {};
    for (int i = 0; i < count; ++i) state.inputs[attn::parse_role(names[i]).value()] = views[i];
    state.model = attn::ErrorModel::standard(state.problem);
    state.model.replay = replay;
  });
}

EXPORT bridge_compute() {
  return attempt([&] {
    state.reference = {};
    state.reference = attn::compute_reference(*state.device, state.problem, state.inputs, state.model);
  });
}

/// Copies the value, and the typical and worst allowances.
EXPORT bridge_fetch(const char* name, const attn::TensorView* to) {
  return attempt([&] {
    const attn::Expected& expected = state.reference.expected[attn::parse_role(name).value()];
    state.device->copy(to[0], expected.value);
    state.device->copy(to[1], expected.typical);
    state.device->copy(to[2], expected.worst);
    state.device->synchronize();
  });
}
