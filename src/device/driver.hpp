// Asks NVIDIA's driver directly, so the answers hold for any GPU and any build of ours.
#pragma once

namespace attn {

/// Throws Inconclusive if a driver is installed and fails to start. That it finds no GPU is no failure.
void require_sound_driver();
/// Throws Inconclusive unless the driver starts and finds a GPU.
void require_gpu();

}  // namespace attn
