#pragma once

#include "capture/call.hpp"
#include "capture/extract.hpp"
#include "capture/settings.hpp"
#include "trial/finding.hpp"

namespace attn::capture {

/// A call's tensors in host memory.
struct HostCopy {
  Tensors tensors;
  Selection selection{};
};

/// Writes `stem`[-rankR]-callN-PASS-1.h5 into the output folder. Throws, with the cause.
std::filesystem::path save_call(const Settings& settings, const Call& made, const HostCopy& copy,
                                std::optional<int64_t> rank, const std::string& stem, const std::string& why);

/// A finding that names the call, its pass and its rank.
Finding finding_about(const Call& call, std::optional<int64_t> rank, Code code, const std::string& message);

/// Gives the finding a case file and a replay line, or a note that says why it has none.
void add_case(Finding& finding, const Settings& settings, const Call& made, const HostCopy& copy);

}  // namespace attn::capture
