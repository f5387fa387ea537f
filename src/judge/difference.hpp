#pragma once

#include "device/device.hpp"
#include "io/saved_case.hpp"
#include "trial/report.hpp"

namespace attn {

/// Compares two saved sets, tensor by tensor. Results that differ on the same inputs are judged against the
/// reference on `device`, to tell rounding from a wrong side.
void diff_sets(Device& device, const std::array<std::filesystem::path, 2>& paths, const ReadOptions& options,
               Report& report);

}  // namespace attn
