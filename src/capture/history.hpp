#pragma once

#include "capture/call.hpp"

namespace attn::capture {

/// The largest |q|, |k| and |v| of each layer, step by step. Its size is bounded: older steps are joined.
class History {
 public:
  /// Without an optimizer, each call of a layer counts as a step.
  void add(const Place& place, const std::array<float, 3>& peaks);
  /// In the order of their first calls.
  const std::vector<Peaks>& layers() const { return layers_; }
  /// A few of the layer's steps as a table, if it has had more than one.
  std::optional<Note> note_on(const Place& place) const;

 private:
  std::vector<Peaks> layers_;
};

}  // namespace attn::capture
