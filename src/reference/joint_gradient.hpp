#pragma once

#include "reference/reference.hpp"

namespace attn::reference {

/// Adds dv and its allowances to the first columns of dk, allows for rounding that sum, and takes dv away. It
/// works on the host.
void join_gradients(Device& device, const ErrorModel& model, Reference& reference);

}  // namespace attn::reference
