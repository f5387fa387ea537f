#pragma once

#include <list>
#include <map>

#include "attention/expression.hpp"
#include "attention/routine.hpp"

namespace attn {

/// Turns expressions into routines, and holds their steps and tables.
class Compiler {
 public:
  /// Throws InputError if it needs more registers than that.
  Routine compile(const Term& root, int registers = kRegisters);
  /// Valid until the next compilation.
  std::span<const double> tables() const { return tables_; }

 private:
  int32_t place_of(const Table& table);

  std::list<std::vector<Step>> steps_;
  std::vector<double> tables_;
  std::map<uint64_t, int32_t> places_;
};

}  // namespace attn
