#pragma once

#include "attention/read_options.hpp"
#include "cli/arguments.hpp"
#include "explore/pins.hpp"

namespace attn {

/// The flags that state a problem. Only with `lists` may one have several values. `python` traces functions,
/// and must be the target of a flag that was declared earlier.
void declare_problem(Arguments& arguments, Pins& pins, bool lists, const std::string& python);

/// --layout, which files and Python kernels share.
void declare_layout(Arguments& arguments, std::optional<Layout>& layout);
/// --map, likewise.
void declare_map(Arguments& arguments, std::map<std::string, std::string>& names);
/// --layout, --map and --precision.
void declare_files(Arguments& arguments, ReadOptions& options);

/// Throws InputError if a flag gives a size or dtype, which files have of their own.
void reject_sizes(const Pins& pins);

}  // namespace attn
