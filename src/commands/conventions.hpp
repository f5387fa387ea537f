#pragma once

// What a kernel leaves unsaid, and is then held to.

#include "commands/investigator.hpp"

namespace attn {

/// A Python function with no parameter for one of this problem's options is taken to have it built in.
void declare_built_in(Session& session, const Problem& problem);

/// Gives the problem the alignment and LSE base that the kernel follows, unless `stated` has them. A kernel
/// that declares no alignment is tried with both, on a problem like this one, and held to what it does.
void follow_conventions(Session& session, const ProblemFlags& stated, Problem& problem);

/// Puts the kernel's own summary and its device in the report, and in the case files to come.
void describe_kernel(Session& session);

}  // namespace attn
