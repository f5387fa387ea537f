#pragma once

// What a kernel leaves unsaid, and is then held to.

#include "explore/pins.hpp"
#include "trial/runner.hpp"

namespace attn {

/// A function with no parameter for one of this problem's options is taken to have it built in.
void declare_built_in(Runner& runner, const Problem& problem, Report& report);

/// Gives the problem the alignment and LSE base that the kernel follows, unless `stated` has them. A kernel
/// that declares no alignment is tried with both, on problems like this one, and held to the one that it fits
/// fully. Returns false if it fits neither; the problem then has the nearer one.
bool follow_conventions(Runner& runner, const ProblemFlags& stated, Problem& problem, Report& report);

/// Tries each feature that is only guessed on the plain problem, and takes away those that the function was
/// evidently not written for.
void settle_guesses(Runner& runner, const Pins& pins, const Problem& plain, Report& report);

}  // namespace attn
