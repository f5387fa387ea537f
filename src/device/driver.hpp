// Asks NVIDIA's driver directly, so the answers hold for any GPU and any build of ours.
#pragma once

#include <filesystem>

namespace attn {

/// Whether the folder has a card's node that we may open. `visible` is CUDA_VISIBLE_DEVICES, or null.
bool has_visible_card(const std::filesystem::path& devices, const char* visible);
/// Throws Inconclusive if a driver is installed and fails to start, or if it has lost a card that is there.
void require_sound_driver();
/// Throws Inconclusive unless the driver starts and finds a GPU.
void require_gpu();

}  // namespace attn
