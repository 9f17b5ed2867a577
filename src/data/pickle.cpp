// A pickle is a program for a stack machine. Python's pickletools module describes the opcodes;
// these are the ones with which protocols 2 to 5 write a dict of lists and NumPy arrays.
#include "data/pickle.h"

#include <cstring>
#include <utility>

#include "util/error.h"

namespace ddp {
namespace {

Error damaged_pickle() { return bad_input("is a pickle that is cut short or damaged"); }

}  // namespace

const PickleValue& PickleValue::operator[](size_t i) const {
  if (i >= items.size()) throw bad_input("is a pickle of something else");
  return *items[i];
}

const PickleValue& PickleValue::at_key(std::string_view key) const {
  for (size_t i = 0; i + 1 < items.size(); i += 2) {
    if (items[i]->string == key) return *items[i + 1];
  }
  throw bad_input("is a pickle with no '{}' in it", key);
}

Pickle::Pickle(std::string_view bytes) : rest_(bytes) {
  for (uint8_t opcode = 0; (opcode = take(1)[0]) != '.';) run(opcode);
  root_ = &top();
}

void Pickle::run(uint8_t opcode) {
  using Value = PickleValue;
  const auto push_integer = [this](int64_t number) { push({Value::integer, number}); };
  const auto push_string = [this](Value::Kind kind, int length_bytes) {
    push({kind, 0, take(take_number(length_bytes))});
  };
  const auto push_list = [this](std::vector<Value*> items) {
    push({.kind = Value::list, .items = std::move(items)});
  };
  const auto recall = [this](uint64_t index) {
    if (!memo_.contains(index)) throw damaged_pickle();
    stack_.push_back(memo_[index]);
  };
  // clang-format off
  switch (opcode) {
    case 0x80: take(1); break;                                           // PROTO
    case 0x95: take(8); break;                                           // FRAME
    case 0x98: break;                                                    // READONLY_BUFFER
    case 'N': push({}); break;                                           // NONE
    case 0x88: case 0x89: push_integer(0x89 - opcode); break;            // NEWTRUE, NEWFALSE
    case 'K': push_integer(take_number(1)); break;                       // BININT1
    case 'M': push_integer(take_number(2)); break;                       // BININT2
    case 'J': push_integer(static_cast<int32_t>(take_number(4))); break; // BININT
    case 0x8a: push_integer(take_number(take_number(1))); break;         // LONG1, taken as unsigned
    case 'U': case 'C': push_string(Value::bytes, 1); break;             // SHORT_BINSTRING, _BINBYTES
    case 'T': case 'B': push_string(Value::bytes, 4); break;             // BINSTRING, BINBYTES
    case 0x8e: case 0x96: push_string(Value::bytes, 8); break;           // BINBYTES8, BYTEARRAY8
    case 0x8c: push_string(Value::text, 1); break;                       // SHORT_BINUNICODE
    case 'X': push_string(Value::text, 4); break;                        // BINUNICODE
    case '(': marks_.push_back(stack_.size()); break;                    // MARK
    case '}': case ']': case ')': push_list({}); break;                  // EMPTY_DICT, _LIST, _TUPLE
    case 0x85: case 0x86: case 0x87: push_list(pop(opcode - 0x84)); break;  // TUPLE1 to TUPLE3
    case 't': push_list(pop_to_mark()); break;                           // TUPLE
    case 'a': case 'b': append(pop(1)); break;                           // APPEND, BUILD
    case 's': append(pop(2)); break;                                     // SETITEM
    case 'e': case 'u': append(pop_to_mark()); break;                    // APPENDS, SETITEMS
    case 'c': take_line(); push({Value::other, 0, take_line()}); break;  // GLOBAL: module, name
    case 0x93: push({Value::other, 0, pop(2)[1]->string}); break;        // STACK_GLOBAL
    case 'R': call(); break;                                             // REDUCE
    case 'q': memo_[take_number(1)] = &top(); break;                     // BINPUT
    case 'r': memo_[take_number(4)] = &top(); break;                     // LONG_BINPUT
    case 0x94: memo_.emplace(memo_.size(), &top()); break;               // MEMOIZE
    case 'h': recall(take_number(1)); break;                             // BINGET
    case 'j': recall(take_number(4)); break;                             // LONG_BINGET
    default: throw bad_input("is a pickle with the opcode {:#04x}, which data does not need", opcode);
  }
  // clang-format on
}

std::string_view Pickle::take(uint64_t count) {
  if (count > rest_.size()) throw damaged_pickle();
  return std::exchange(rest_, rest_.substr(count)).substr(0, count);
}

uint64_t Pickle::take_number(int bytes) {
  uint64_t number = 0;
  if (bytes > 8) throw damaged_pickle();
  std::memcpy(&number, take(bytes).data(), bytes);
  return number;
}

std::string_view Pickle::take_line() {
  const std::string_view line = take(rest_.find('\n'));
  take(1);
  return line;
}

void Pickle::push(PickleValue value) {
  constexpr size_t kMostValues = 1 << 22;  // a byte can make one, which takes fifty
  if (values_.size() == kMostValues) throw bad_input("is a pickle of over {} values", kMostValues);
  stack_.push_back(&values_.emplace_back(std::move(value)));
}

PickleValue& Pickle::top() const {
  if (stack_.empty()) throw damaged_pickle();
  return *stack_.back();
}

std::vector<PickleValue*> Pickle::pop(size_t count) {
  if (count > stack_.size()) throw damaged_pickle();
  std::vector<PickleValue*> items(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
  stack_.resize(stack_.size() - count);
  return items;
}

std::vector<PickleValue*> Pickle::pop_to_mark() {
  if (marks_.empty()) throw damaged_pickle();
  const size_t mark = marks_.back();
  marks_.pop_back();
  return pop(stack_.size() - mark);
}

void Pickle::append(const std::vector<PickleValue*>& items) const {
  top().items.insert(top().items.end(), items.begin(), items.end());
}

void Pickle::call() {
  std::vector<PickleValue*> parts = pop(2);
  // Under protocol 2, Python 3 writes bytes as encode(text, "latin1"). The text stands for them.
  if (parts[0]->string == "encode" && !parts[1]->items.empty()) {
    return stack_.push_back(parts[1]->items[0]);
  }
  push({.items = std::move(parts)});
}

}  // namespace ddp
