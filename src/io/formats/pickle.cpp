#include "io/formats/pickle.hpp"

#include <algorithm>
#include <unordered_map>

#include "core/dtype.hpp"

namespace attn {
namespace {

using Kind = Pickle::Kind;
using Node = Pickle::Node;

constexpr int64_t kMaxOpcodes = 2'000'000;
constexpr size_t kMaxNodes = 1'000'000;
const Node kNone;

enum Opcode : uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kPop = '0',
  kPopMark = '1',
  kDup = '2',
  kBytes4 = 'B',
  kBytes1 = 'C',
  kFloat = 'G',
  kInt4 = 'J',
  kInt1 = 'K',
  kInt2 = 'M',
  kNoneValue = 'N',
  kPersistentId = 'Q',
  kReduce = 'R',
  kString4 = 'T',
  kString1 = 'U',
  kText4 = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kBuild = 'b',
  kGlobal = 'c',
  kDict = 'd',
  kAppends = 'e',
  kGet1 = 'h',
  kGet4 = 'j',
  kList = 'l',
  kPut1 = 'q',
  kPut4 = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProtocol = 0x80,
  kNewObject = 0x81,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kTrue = 0x88,
  kFalse = 0x89,
  kLong1 = 0x8a,
  kLong4 = 0x8b,
  kText1 = 0x8c,
  kText8 = 0x8d,
  kBytes8 = 0x8e,
  kEmptySet = 0x8f,
  kAddItems = 0x90,
  kFrozenSet = 0x91,
  kNewObjectEx = 0x92,
  kStackGlobal = 0x93,
  kMemoize = 0x94,
  kFrame = 0x95,
  kByteArray = 0x96,
  kReadOnlyBuffer = 0x98,
};

/// The stack machine. It never recurses, however deep the data is.
class Machine {
 public:
  Machine(std::string_view input, std::deque<Node>& nodes) : input_(input), nodes_(nodes) {}

  const Node* run() {
    for (int64_t count = 0; count < kMaxOpcodes && nodes_.size() < kMaxNodes; ++count) {
      const auto opcode = static_cast<uint8_t>(unsigned_number(1));
      if (opcode == kStop) return pop();
      if (!read_atom(opcode) && !build_container(opcode) && !build_object(opcode) && !keep_books(opcode)) {
        reject("damaged, or a pickle of protocol 0 or 1: unknown opcode {:#04x}", opcode);
      }
    }
    reject("its pickle is above the limit of 1,000,000 objects or 2,000,000 opcodes");
  }
  size_t left() const { return input_.size(); }

 private:
  std::string_view take(uint64_t length) {
    if (length > input_.size()) reject("truncated or damaged: the pickle ends too early");
    const std::string_view taken = input_.substr(0, length);
    input_.remove_prefix(length);
    return taken;
  }
  uint64_t unsigned_number(size_t width) {
    uint64_t number = 0;
    std::memcpy(&number, take(width).data(), width);
    return number;
  }
  std::string_view line() {
    const std::string_view text = take(input_.substr(0, 1024).find('\n'));
    take(1);
    return text;
  }

  Node& push(Kind kind) {
    stack_.push_back(&nodes_.emplace_back(Node{kind}));
    return nodes_.back();
  }
  Node* top() {
    if (stack_.size() <= (marks_.empty() ? 0 : marks_.back())) reject("damaged: the pickle's stack is empty");
    return stack_.back();
  }
  Node* pop() {
    Node* node = top();
    stack_.pop_back();
    return node;
  }
  std::vector<Node*> pop_last(size_t count) {
    std::vector<Node*> items(count);
    while (count > 0) items[--count] = pop();
    return items;
  }
  std::vector<Node*> pop_marked() {
    if (marks_.empty()) reject("damaged: the pickle lacks a mark");
    std::vector<Node*> items = pop_last(stack_.size() - marks_.back());
    marks_.pop_back();
    return items;
  }

  void push_text(Kind kind, size_t width) { push(kind).text = take(unsigned_number(width)); }
  void push_long(std::string_view digits) {
    const bool negative = !digits.empty() && (digits.back() & 0x80) != 0;
    uint64_t low = negative ? ~uint64_t{0} : 0;
    if (!digits.empty()) std::memcpy(&low, digits.data(), std::min<size_t>(digits.size(), 8));
    // Only seeds are longer, and their low 64 bits are what counts.
    push(Kind::integer).integer = static_cast<int64_t>(low);
  }
  void push_items(Kind kind, std::vector<Node*> items) { push(kind).items = std::move(items); }
  void extend(const std::vector<Node*>& items) {
    std::vector<Node*>& target = top()->items;
    target.insert(target.end(), items.begin(), items.end());
  }

  bool read_atom(uint8_t opcode) {
    switch (opcode) {
      case kNoneValue:
        push(Kind::none);
        break;
      case kTrue:
        push(Kind::boolean).integer = 1;
        break;
      case kFalse:
        push(Kind::boolean);
        break;
      case kInt1:
        push(Kind::integer).integer = static_cast<int64_t>(unsigned_number(1));
        break;
      case kInt2:
        push(Kind::integer).integer = static_cast<int64_t>(unsigned_number(2));
        break;
      case kInt4:
        push_long(take(4));
        break;
      case kLong1:
        push_long(take(unsigned_number(1)));
        break;
      case kLong4:
        push_long(take(unsigned_number(4)));
        break;
      case kFloat:
        push(Kind::real).real = bits_as<double>(__builtin_bswap64(unsigned_number(8)));
        break;
      case kText1:
      case kString1:
        push_text(Kind::text, 1);
        break;
      case kText4:
      case kString4:
        push_text(Kind::text, 4);
        break;
      case kText8:
        push_text(Kind::text, 8);
        break;
      case kBytes1:
        push_text(Kind::bytes, 1);
        break;
      case kBytes4:
        push_text(Kind::bytes, 4);
        break;
      case kBytes8:
      case kByteArray:
        push_text(Kind::bytes, 8);
        break;
      default:
        return false;
    }
    return true;
  }

  bool build_container(uint8_t opcode) {
    switch (opcode) {
      case kEmptyTuple:
      case kEmptyList:
      case kEmptySet:
        push(Kind::list);
        break;
      case kEmptyDict:
        push(Kind::dict);
        break;
      case kTuple1:
      case kTuple2:
      case kTuple3:
        push_items(Kind::list, pop_last(opcode - kTuple1 + 1));
        break;
      case kTuple:
      case kList:
      case kFrozenSet:
        push_items(Kind::list, pop_marked());
        break;
      case kDict:
        push_items(Kind::dict, pop_marked());
        break;
      case kAppend:
        extend(pop_last(1));
        break;
      case kSetItem:
        extend(pop_last(2));
        break;
      case kAppends:
      case kSetItems:
      case kAddItems:
        extend(pop_marked());
        break;
      default:
        return false;
    }
    return true;
  }

  bool build_object(uint8_t opcode) {
    if (opcode == kGlobal) {
      push(Kind::text).text = line();
      push(Kind::text).text = line();
    }
    if (opcode == kGlobal || opcode == kStackGlobal) {
      const std::vector<Node*> names = pop_last(2);
      push(Kind::global) = {.kind = Kind::global, .text = names[1]->text, .maker = names[0]};
    } else if (opcode == kReduce || opcode == kNewObject || opcode == kNewObjectEx) {
      const std::vector<Node*> call = pop_last(opcode == kNewObjectEx ? 3 : 2);
      push(Kind::object) = {.kind = Kind::object, .maker = call[0], .arguments = call[1]};
    } else if (opcode == kPersistentId) {
      const Node* id = pop();
      push(Kind::persistent).arguments = id;
    } else if (opcode == kBuild) {
      const Node* state = pop();
      top()->state = state;
    } else {
      return false;
    }
    return true;
  }

  void recall(uint64_t key) {
    const auto found = memo_.find(key);
    if (found == memo_.end()) reject("damaged: the pickle refers to object {}, which it never stored", key);
    stack_.push_back(found->second);
  }
  void remember(uint64_t key) {
    // Picklers count up from 0. Scattered keys could all be made to land in one bucket.
    if (key > kMaxOpcodes) reject("damaged: the pickle stores an object under the number {}", key);
    memo_[key] = top();
  }

  bool keep_books(uint8_t opcode) {
    switch (opcode) {
      case kProtocol:
        take(1);
        break;
      case kFrame:
        take(8);
        break;
      case kReadOnlyBuffer:
        break;
      case kMark:
        marks_.push_back(stack_.size());
        break;
      case kPop:
        pop();
        break;
      case kPopMark:
        pop_marked();
        break;
      case kDup:
        stack_.push_back(top());
        break;
      case kGet1:
        recall(unsigned_number(1));
        break;
      case kGet4:
        recall(unsigned_number(4));
        break;
      case kPut1:
        remember(unsigned_number(1));
        break;
      case kPut4:
        remember(unsigned_number(4));
        break;
      case kMemoize:
        remember(memo_.size());
        break;
      default:
        return false;
    }
    return true;
  }

  std::string_view input_;
  std::deque<Node>& nodes_;
  std::vector<Node*> stack_;
  std::vector<size_t> marks_;
  std::unordered_map<uint64_t, Node*> memo_;
};

}  // namespace

const Node& Node::operator[](size_t index) const { return index < items.size() ? *items[index] : kNone; }

const Node& Node::argument(size_t index) const { return arguments == nullptr ? kNone : (*arguments)[index]; }

std::string_view Node::made_by(std::string_view module) const {
  if (kind != Kind::object || maker->kind != Kind::global) return {};
  return maker->maker->text.starts_with(module) ? maker->text : std::string_view();
}

Pickle::Pickle(Bytes source, int64_t offset) : source_(std::move(source)) {
  Machine machine(source_.slice(offset, source_.size - offset, "the pickle").text(), nodes_);
  root_ = machine.run();
  end_ = source_.size - static_cast<int64_t>(machine.left());
}

Bytes Pickle::bytes_of(const Node& node) const {
  if (node.text.empty()) return {};
  return source_.slice(node.text.data() - source_.data, std::ssize(node.text), "a string");
}

}  // namespace attn
