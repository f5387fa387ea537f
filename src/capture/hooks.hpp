#pragma once

// The watched process's side of a capture. Nothing here throws: a failure of ours must not end the program.

#include <string_view>

#include "capture/observed.h"

namespace attn::capture {

/// Takes the settings from the environment. Returns false if they ask for no capture.
bool start_watching() noexcept;
/// Waits for the last outcomes. With `for_good`, releases all, and start_watching may be called again.
void finish_watching(bool for_good) noexcept;
bool is_watching() noexcept;

const AttnObserverHooks& observer_hooks();

/// Tells where the calling thread is, as its module, its step and its frames, each in a line of `text`.
using Locator = void (*)(char* text, size_t size);
/// It is asked at each forward call, until null takes its place.
void set_locator(Locator locator) noexcept;

/// What the Python side has seen. `kind` is "blind" or "unseen" (with what), "assume" or "doubt" (with a
/// sentence), "rank" (with a number), "scaler", "step", "graph" (with a number for the one whose recording
/// begins) or "replay" (with that number and the step).
void take_note(std::string_view kind, const char* text) noexcept;

}  // namespace attn::capture
