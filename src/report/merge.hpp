#pragma once

#include "trial/report.hpp"

namespace attn {

/// Adds the findings, sentences and coverage of `part`. The command, subject, summary and shard of `whole`
/// stay, as do the keys already in its environment.
void merge_into(Report& whole, const Report& part);

struct NamedReport {
  std::string name;
  Report report;
};

/// The report that one run would have given. It is inconclusive if a shard is missing or the parts come from
/// different runs. Throws InputError if a shard is there twice.
Report merge_run(std::vector<NamedReport> parts);

}  // namespace attn
