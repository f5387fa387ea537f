// The right values of one result in the wrong places: zeroed, scaled by head, or moved.
#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "core/text.hpp"
#include "diagnose/causes.hpp"

namespace attn::diagnosis {
namespace {

/// The result and its reference are held on the host. Shrinking brings a case down to this.
constexpr int64_t kMostElements = 1 << 23;
/// A pattern leaves no more of the squared error, or it may fit by chance.
constexpr double kShareLeft = 0.02;
constexpr int64_t kNowhere = -1;

/// "column 7", "columns 64 to 79", "8 columns from 1 to 15", of a sorted list.
std::string named(const std::string& noun, const std::vector<int64_t>& numbers) {
  const int64_t first = numbers.front();
  const int64_t last = numbers.back();
  if (first == last) return fmt::format("{} {}", noun, with_commas(first));
  const std::string range = fmt::format("{} to {}", with_commas(first), with_commas(last));
  return last - first + 1 == std::ssize(numbers)
             ? fmt::format("{}s {}", noun, range)
             : fmt::format("{} from {}", counted(std::ssize(numbers), noun), range);
}

std::vector<int64_t> distinct(std::vector<int64_t> numbers) {
  std::ranges::sort(numbers);
  numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
  return numbers;
}

/// One result beside its reference. A line is one row of one head of one batch entry.
class Sheet {
 public:
  Sheet(Reading reading, Role role) : name_(name_of(role)), size_(reading.tensors[role].size) {
    reading.keep_results({role});
    const Reference reference = reading.compute();
    const Expected& expected = reference.expected[role];
    actual_ = host_values(*reading.device, reading.tensors[role]);
    expected_ = host_values(*reading.device, expected.value);
    allowance_ = host_values(*reading.device, expected.worst);
    const std::vector<double> typical = host_values(*reading.device, expected.typical);
    for (size_t i = 0; i < typical.size(); ++i) {
      const bool is_judged = allowance_[i] >= 0 && std::isfinite(expected_[i]);
      allowance_[i] = is_judged ? std::max(allowance_[i], typical[i]) : HUGE_VAL;
    }
    for (int64_t line = 0; line < count_of(size_) / columns(); ++line) {
      if (!holds(line, line)) wrong_.push_back(line);
    }
  }

  std::optional<Diagnosis> find() const {
    if (wrong_.empty()) return std::nullopt;
    for (const auto test : {&Sheet::zeros, &Sheet::factors, &Sheet::other_heads, &Sheet::moved_rows,
                            &Sheet::moved_columns, &Sheet::shuffled_tiles}) {
      if (std::optional<Diagnosis> found = (this->*test)()) return found;
    }
    return std::nullopt;
  }

 private:
  int64_t columns() const { return size_[kColumn]; }
  int64_t rows() const { return size_[kRow]; }
  double actual(int64_t line, int64_t column) const { return actual_[line * columns() + column]; }

  /// Whether an element of the result is `factor` times another of the reference, which must be checked.
  bool is_like(int64_t at, int64_t source, double factor = 1) const {
    const double room = std::max(1.0, 2 * std::abs(factor)) * allowance_[source];
    return std::isinf(room) ? at == source : std::abs(actual_[at] - factor * expected_[source]) <= room;
  }
  bool holds(int64_t line, int64_t source, double factor = 1) const {
    for (int64_t column = 0; column < columns(); ++column) {
      if (!is_like(line * columns() + column, source * columns() + column, factor)) return false;
    }
    return true;
  }
  bool is_zero(int64_t line) const {
    return std::ranges::all_of(std::span(actual_).subspan(line * columns(), columns()),
                               [](double value) { return value == 0; });
  }
  /// Whether the wrong lines lie far nearer to predicted(number among them, column) than to the reference.
  bool explains(const std::function<double(size_t, int64_t)>& predicted) const {
    double before = 0;
    double after = 0;
    for (size_t i = 0; i < wrong_.size(); ++i) {
      for (int64_t column = 0; column < columns(); ++column) {
        const int64_t at = wrong_[i] * columns() + column;
        if (std::isinf(allowance_[at])) continue;
        before += std::pow(actual_[at] - expected_[at], 2);
        after += std::pow(actual_[at] - predicted(i, column), 2);
      }
    }
    return after <= kShareLeft * before;
  }
  bool explains(const std::vector<int64_t>& sources) const {
    return explains([&](size_t i, int64_t column) {
      return sources[i] == kNowhere ? 0 : expected_[sources[i] * columns() + column];
    });
  }

  std::vector<int64_t> wrong_along(int axis) const {
    std::vector<int64_t> numbers;
    numbers.reserve(wrong_.size());
    for (const int64_t line : wrong_) numbers.push_back(unflatten(line * columns(), size_)[axis]);
    return distinct(std::move(numbers));
  }
  /// " in heads 1 to 3", or nothing where all are wrong.
  std::string where(std::initializer_list<int> axes) const {
    constexpr std::array kNouns{"batch", "head", "row"};
    std::vector<std::string> parts;
    for (const int axis : axes) {
      const std::vector<int64_t> numbers = wrong_along(axis);
      if (std::ssize(numbers) == size_[axis]) continue;
      parts.push_back(axis == kBatch && numbers.size() > 1 ? "some batch entries"
                                                           : named(kNouns.at(axis), numbers));
    }
    return parts.empty() ? "" : " in " + listed(parts);
  }

  std::optional<Diagnosis> zeros() const {
    std::vector<int64_t> zeroed;
    int64_t elements = 0;
    for (int64_t column = 0; column < columns(); ++column) {
      const int64_t wrong = std::ranges::count_if(wrong_, [&](int64_t line) {
        return !is_like(line * columns() + column, line * columns() + column);
      });
      const bool all_zero =
          std::ranges::all_of(wrong_, [&](int64_t line) { return actual(line, column) == 0; });
      if (wrong > 0 && !all_zero) return std::nullopt;
      if (all_zero) zeroed.push_back(column);
      elements += wrong;
    }
    // Values below the dtype's range are zero too.
    if (elements < 4) return std::nullopt;
    const std::string place = where({kRow, kHead, kBatch});
    if (std::ssize(zeroed) < columns()) {
      return Diagnosis{Cause::zeroed_columns, fmt::format("{} is zero in {}{}, and right elsewhere", name_,
                                                          named("column", zeroed), place)};
    }
    if (!place.empty())
      return Diagnosis{Cause::zeroed_rows, fmt::format("{} is zero{}, and right elsewhere", name_, place)};
    // A head that is narrower than a tile is all tail.
    return Diagnosis{Cause::zeroed_columns, fmt::format("{} is zero in every row and column", name_)};
  }

  std::optional<Diagnosis> factors() const {
    if (columns() * rows() < 16 || columns() == 1) return std::nullopt;
    std::map<int64_t, double> of_head;
    for (const int64_t line : wrong_) of_head[line / rows()] = 0;
    for (auto& [head, factor] : of_head) {
      double along = 0;
      double squares = 0;
      for (int64_t at = head * rows() * columns(); at < (head + 1) * rows() * columns(); ++at) {
        if (std::isinf(allowance_[at])) continue;
        along += actual_[at] * expected_[at];
        squares += expected_[at] * expected_[at];
      }
      factor = along / squares;
      for (int64_t line = head * rows(); line < (head + 1) * rows(); ++line) {
        if (!holds(line, line, factor)) return std::nullopt;
      }
    }
    double least = HUGE_VAL;
    double most = -HUGE_VAL;
    for (const auto& [head, factor] : of_head) least = std::min(least, factor), most = std::max(most, factor);
    // Many small faults look like a factor near 1.
    const bool is_plain = std::max(std::abs(least - 1), std::abs(most - 1)) > 0.03;
    if (!is_plain || !explains([&](size_t i, int64_t column) {
          return of_head.at(wrong_[i] / rows()) * expected_[wrong_[i] * columns() + column];
        }))
      return std::nullopt;
    const std::string place = where({kHead, kBatch});
    if (most - least > 0.02 * std::abs(most)) {
      return Diagnosis{Cause::head_factor,
                       fmt::format("{} has a wrong factor for each head{}, from {:.3g} to {:.3g}", name_,
                                   place, least, most)};
    }
    const bool everywhere = std::ssize(of_head) == size_[kBatch] * size_[kHead];
    return Diagnosis{everywhere ? Cause::constant_factor : Cause::head_factor,
                     fmt::format("{} is {:.3g} times the right value{}", name_, (least + most) / 2,
                                 everywhere ? "" : place + ": each head has a factor of its own")};
  }

  /// For each wrong line, the one among `count` candidates whose right values it holds, or nowhere if it is
  /// zero. The candidate as far away as the last one is tried first.
  std::optional<std::vector<int64_t>> find_sources(int64_t count, int64_t step) const {
    std::vector<int64_t> sources;
    int64_t distance = 0;
    for (const int64_t line : wrong_) {
      const int64_t own = line / step % count;
      int64_t source = kNowhere;
      for (int64_t tried = 0; tried < count && source == kNowhere && !is_zero(line); ++tried) {
        const int64_t other = (own + distance + tried) % count;
        if (!holds(line, line + (other - own) * step)) continue;
        source = line + (other - own) * step;
        distance = (distance + tried) % count;
      }
      if (source == kNowhere && !is_zero(line)) return std::nullopt;
      sources.push_back(source);
    }
    const auto moved = std::ranges::count_if(sources, [](int64_t source) { return source != kNowhere; });
    return moved * columns() >= 16 && explains(sources) ? std::optional(sources) : std::nullopt;
  }
  /// The number of the first wrong line that holds other values than zeros.
  static size_t first_moved(const std::vector<int64_t>& sources) {
    return std::ranges::find_if(sources, [](int64_t source) { return source != kNowhere; }) - sources.begin();
  }

  std::optional<Diagnosis> other_heads() const {
    // A single number is near some other by chance.
    const auto sources = columns() > 1 ? find_sources(size_[kBatch] * size_[kHead], rows()) : std::nullopt;
    if (!sources) return std::nullopt;
    const auto head_of = [&](int64_t line) {
      const Dims at = unflatten(line * columns(), size_);
      return size_[kBatch] == 1 ? fmt::format("head {}", at[kHead])
                                : fmt::format("batch {}, head {}", at[kBatch], at[kHead]);
    };
    const size_t first = first_moved(*sources);
    return Diagnosis{Cause::other_head,
                     fmt::format("{} holds another head's result: {} has that of {}", name_,
                                 head_of(wrong_[first]), head_of((*sources)[first]))};
  }

  std::optional<Diagnosis> moved_rows() const {
    const auto sources = columns() > 1 ? find_sources(rows(), 1) : std::nullopt;
    if (!sources) return std::nullopt;
    std::vector<std::array<int64_t, 2>> moves;
    for (size_t i = 0; i < wrong_.size(); ++i) {
      if ((*sources)[i] != kNowhere) moves.push_back({wrong_[i] % rows(), (*sources)[i] % rows()});
    }
    return Diagnosis{Cause::moved_rows, describe_moves("row", moves, rows())};
  }

  std::optional<Diagnosis> moved_columns() const {
    if (wrong_.size() < 4) return std::nullopt;
    std::vector<int64_t> sources(columns(), kNowhere);
    std::vector<std::array<int64_t, 2>> moves;
    for (int64_t column = 0; column < columns(); ++column) {
      const auto comes_from = [&](int64_t source) {
        return std::ranges::all_of(wrong_, [&](int64_t line) {
          return std::isinf(allowance_[line * columns()]) ||
                 is_like(line * columns() + column, line * columns() + source);
        });
      };
      for (int64_t tried = 0; tried < columns() && sources[column] == kNowhere; ++tried) {
        if (comes_from((column + tried) % columns())) sources[column] = (column + tried) % columns();
      }
      const bool is_empty =
          std::ranges::all_of(wrong_, [&](int64_t line) { return actual(line, column) == 0; });
      if (sources[column] == kNowhere && !is_empty) return std::nullopt;
      if (sources[column] != kNowhere && sources[column] != column)
        moves.push_back({column, sources[column]});
    }
    const bool fits = !moves.empty() && explains([&](size_t i, int64_t column) {
      return sources[column] == kNowhere ? 0 : expected_[wrong_[i] * columns() + sources[column]];
    });
    if (!fits) return std::nullopt;
    return Diagnosis{Cause::moved_columns, describe_moves("column", moves, columns()) + where({kRow, kHead})};
  }

  /// Whether place `to` of every tile holds the right value of its place `from`, in enough tiles to tell.
  bool is_moved_in_tiles(int64_t edge, int64_t to, int64_t from) const {
    int64_t mended = 0;
    for (int64_t head = 0; head < size_[kBatch] * size_[kHead]; ++head) {
      for (int64_t row = 0; row + std::max(to, from) / edge < rows(); row += edge) {
        for (int64_t column = 0; column + std::max(to % edge, from % edge) < columns(); column += edge) {
          const auto at = [&](int64_t place) {
            return (head * rows() + row + place / edge) * columns() + column + place % edge;
          };
          if (!is_like(at(to), at(from))) return false;
          mended += is_like(at(to), at(to)) ? 0 : 1;
        }
      }
    }
    return to == from || mended >= 4;
  }

  /// One permutation within every square tile, as when a fragment's layout is misread.
  std::optional<Diagnosis> shuffled_tiles() const {
    if (columns() < 8) return std::nullopt;
    for (const int64_t edge : {8, 16, 32, 64}) {
      std::vector<std::array<int64_t, 2>> moves;
      bool fits = true;
      for (int64_t to = 0; to < edge * edge && fits; ++to) {
        int64_t tried = 0;
        while (tried < edge * edge && !is_moved_in_tiles(edge, to, (to + tried) % (edge * edge))) ++tried;
        fits = tried < edge * edge;
        if (tried > 0) moves.push_back({to, (to + tried) % (edge * edge)});
      }
      if (!fits || moves.empty()) continue;
      std::vector<int64_t> sources(edge * edge);
      std::iota(sources.begin(), sources.end(), 0);
      for (const auto& [to, from] : moves) sources[to] = from;
      const auto predicted = [&](size_t i, int64_t column) {
        const int64_t row = wrong_[i] % rows();
        const int64_t from = sources[row % edge * edge + column % edge];
        const int64_t down = from / edge - row % edge;
        const int64_t across = from % edge - column % edge;
        // What comes from beyond the last row or column may be anything.
        if (row + down >= rows() || column + across >= columns()) return actual(wrong_[i], column);
        return expected_[(wrong_[i] + down) * columns() + column + across];
      };
      if (!explains(predicted)) continue;
      const auto place = [edge](int64_t at) {
        return fmt::format("row {}, column {}", at / edge, at % edge);
      };
      return Diagnosis{Cause::shuffled_tiles,
                       fmt::format("each {0} x {0} tile of {1} is permuted: its {2} holds {3}", edge, name_,
                                   place(moves[0][0]), place(moves[0][1]))};
    }
    return std::nullopt;
  }

  /// Each move is a place and the place whose right values it holds.
  std::string describe_moves(const char* noun, const std::vector<std::array<int64_t, 2>>& moves,
                             int64_t count) const {
    const auto distance = [count](const std::array<int64_t, 2>& move) {
      return (move[0] - move[1] + count) % count;
    };
    const int64_t shift = distance(moves[0]);
    const bool is_shift = 2 * shift != count && std::ranges::all_of(moves, [&](const auto& move) {
                            return distance(move) == shift;
                          });
    const std::string how =
        is_shift ? fmt::format("shifted by {}", 2 * shift < count ? shift : shift - count) : "permuted";
    return fmt::format("the {0}s of {1} are {2}: {0} {3} holds {0} {4}", noun, name_, how, moves[0][0],
                       moves[0][1]);
  }

  std::string_view name_;
  Dims size_;
  std::vector<double> actual_, expected_;
  std::vector<double> allowance_;  ///< Infinite where an element is not judged.
  std::vector<int64_t> wrong_;     ///< Lines.
};

}  // namespace

std::optional<Diagnosis> find_pattern(const Refit& refit) {
  if (!refit.has_focus() || !refit.beyond_worst()) return std::nullopt;
  const Role role = refit.focus().role();
  if (refit.given().tensors[role].count() > kMostElements) return std::nullopt;
  return Sheet(refit.given(), role).find();
}

}  // namespace attn::diagnosis
