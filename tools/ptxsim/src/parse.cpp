// Reads PTX. A module is indexed once; a kernel and the functions it calls are parsed on first use.
#include <algorithm>
#include <cstring>
#include <set>

#include "machine.h"

namespace {

struct Token {
  std::string text;
  int line;
};

std::vector<Token> tokenize(const std::string& s) {
  std::vector<Token> tokens;
  auto word = [](char c) { return isalnum(c) || c == '_' || c == '$' || c == '%'; };
  int line = 1;
  for (size_t i = 0; i < s.size();) {
    const size_t start = i;
    if (isspace(s[i])) {
      line += s[i++] == '\n';
      continue;
    }
    if (!s.compare(i, 2, "//") || !s.compare(i, 2, "/*")) {
      i = s[i + 1] == '/' ? std::min(s.find('\n', i), s.size()) : s.find("*/", i) + 2;
      line += std::count(s.begin() + start, s.begin() + i, '\n');
      continue;
    }
    if (s[i] == '"') i = s.find('"', i + 1) + 1;
    else if (isdigit(s[i]))
      while (word(s[i]) || s[i] == '.') ++i;
    else if (word(s[i]) || s[i] == '.')
      for (++i; word(s[i]) || !s.compare(i, 2, "::");) i += s[i] == ':' ? 2 : 1;
    else ++i;
    tokens.push_back({s.substr(start, i - start), line});
  }
  tokens.push_back({"", line + 1});
  return tokens;
}

struct Variable {
  std::string name, space;
  Type type;
  u32 align = 0, bytes = 0;
  bool is_extern = false;
};

u32 reserve(u32& used, const Variable& v) {
  const u32 offset = (used + v.align - 1) / v.align * v.align;
  used = offset + v.bytes;
  return offset;
}

struct TokenStream {
  const std::vector<Token>& tokens;
  size_t at = 0;

  const std::string& peek(int ahead = 0) const { return tokens[at + ahead].text; }
  const std::string& next() {
    if (peek().empty()) throw_fault("unexpected end of PTX");
    return tokens[at++].text;
  }
  bool consume(const char* text) { return peek() == text && ++at; }
  void expect(const char* text) {
    if (!consume(text)) throw_fault("PTX line ", tokens[at].line, ": expected '", text, "', found '", peek(), "'");
  }
  void skip_line() {
    for (int line = tokens[at].line; tokens[at].line == line;) ++at;
  }
  void skip_block() {
    expect("{");
    for (int depth = 1; depth; ++at) depth += (peek() == "{") - (peek() == "}");
  }

  u64 parse_number(Type as = {}) {
    const bool is_negative = consume("-");
    const std::string& t = next();
    const bool f32 = t.starts_with("0f") || t.starts_with("0F"), f64 = t.starts_with("0d") || t.starts_with("0D");
    if (!f32 && !f64 && t.find('.') == t.npos) {
      const u64 value = t.starts_with("0b") ? strtoull(&t[2], nullptr, 2) : strtoull(t.c_str(), nullptr, 0);
      return is_negative ? -value : value;
    }
    const u64 raw = strtoull(&t[2], nullptr, 16);
    if (!is_negative && (f32 ? as.bits != 64 : f64 && as.bits != 32)) return raw;
    const double value = f32 ? std::bit_cast<float>(u32(raw)) : f64 ? std::bit_cast<double>(raw) : atof(t.c_str());
    return Type::from_name(as.bits == 64 ? "f64" : "f32").encode(is_negative ? -value : value);
  }

  // Reads ".shared .align 16 .b8 name[256]".
  Variable parse_variable() {
    Variable v;
    u32 count = 1;
    for (bool pointer = false; peek()[0] == '.';) {
      const std::string word = next().substr(1);
      if (word == "align") {
        if (u32 n = parse_number(); !pointer) v.align = n;
      } else if (word == "ptr") pointer = true;
      else if (word == "extern") v.is_extern = true;
      else if (word == "v2" || word == "v4") count = word[1] - '0';
      else if (Type::from_name(word).kind) v.type = Type::from_name(word);
      else if (!pointer && word != "visible" && word != "weak") v.space = word;
    }
    v.name = next();
    if (!v.align) v.align = std::max(1u, v.type.bytes() * count);
    for (; consume("["); expect("]")) count *= peek() == "]" ? 0 : parse_number();
    v.bytes = v.type.bytes() * count;
    return v;
  }
};

}  // namespace

struct Module::Source {
  std::vector<Token> tokens;
  std::map<std::string, size_t> functions;  // name -> first token after .entry or .func
  std::map<std::string, Variable> shared;
  std::map<std::string, u64> globals;
  std::map<std::string, std::string> files;
};

namespace {

class Linker {
 public:
  Linker(const Module::Source& source, Kernel& kernel) : source_(source), kernel_(kernel), stream_{source.tokens} {}

  void link() {
    link_function(kernel_.name, true);
    for (size_t pc = 0; pc < kernel_.code.size(); ++pc) {
      const std::string callee = kernel_.code[pc].callee;
      if (!source_.functions.contains(callee)) continue;
      if (!linked_.contains(callee)) link_function(callee, false);
      Instruction& call = kernel_.code[pc];  // operands: results, arguments, then the callee's own slots for each
      call.targets = {linked_[callee].entry};
      call.operands.push_back(linked_[callee].results);
      call.operands.push_back(linked_[callee].arguments);
    }
  }

 private:
  struct Scope {
    int parent;
    std::map<std::string, int> names, labels;
    std::map<std::string, std::vector<std::string>> branch_tables;
  };
  struct Function {
    int entry;
    Operand results, arguments;  // pairs of (offset in local memory, bytes)
  };
  struct Jump {
    int pc, scope;
    std::string label;
  };

  int get_preset_register(Preset::Kind kind, u64 value, const std::string& name = "") {
    auto [slot, is_inserted] = presets_.try_emplace({kind, value, name}, kernel_.regs);
    if (is_inserted) kernel_.presets.push_back({kind, kernel_.regs++, value, name});
    return slot->second;
  }

  int allocate_register(bool predicate) {
    if (predicate) predicates_.insert(kernel_.regs);
    return kernel_.regs++;
  }

  int allocate_variable(const Variable& v) {
    if (v.space != "shared") return get_preset_register(Preset::constant, reserve(kernel_.local_bytes, v));
    if (!v.is_extern) return get_preset_register(Preset::shared, reserve(kernel_.static_shared, v));
    kernel_.dynamic_align = std::max(kernel_.dynamic_align, v.align);
    return get_preset_register(Preset::dynamic_shared, 0);
  }

  int parse_value(Type as) {
    if (stream_.peek() == "-" || isdigit(stream_.peek()[0]))
      return get_preset_register(Preset::constant, stream_.parse_number(as));
    std::string name = stream_.next();
    if (name == "_") return 1;
    const std::string register_range = name.substr(0, name.find_last_not_of("0123456789") + 1) + "<";
    for (int s = scope_; s >= 0; s = scopes_[s].parent) {
      auto& names = scopes_[s].names;
      if (names.contains(name)) return names[name];
      if (names.contains(register_range)) return names[name] = allocate_register(names[register_range]);
    }
    if (source_.globals.contains(name)) return get_preset_register(Preset::constant, source_.globals.at(name));
    if (source_.shared.contains(name)) return scopes_[0].names[name] = allocate_variable(source_.shared.at(name));
    if (name == "WARP_SZ") return get_preset_register(Preset::constant, 32);
    if (name[0] != '%') throw_fault("PTX line ", source_.tokens[stream_.at].line, ": unknown name ", name);
    if (stream_.peek()[0] == '.') name += stream_.next();
    return get_preset_register(Preset::special, 0, name);
  }

  Operand parse_operand(Type as) {
    Operand op;
    auto parse_list = [&](const char* close) {
      while (!stream_.consume(close)) op.regs.push_back(parse_value(as)), stream_.consume(",");
    };
    if (stream_.consume("{")) return parse_list("}"), op;
    if (stream_.consume("(")) return parse_list(")"), op;
    const bool address = stream_.consume("[");
    op.negated = stream_.consume("!");
    op.regs.push_back(parse_value(as));
    op.is_predicate = predicates_.contains(op.regs[0]);
    if (stream_.consume("|")) op.regs.push_back(parse_value(as));
    while (stream_.consume("+") || stream_.peek() == "-") op.offset += stream_.parse_number();
    if (address && stream_.consume(",")) stream_.expect("{"), parse_list("}");
    if (address) stream_.expect("]");
    return op;
  }

  void parse_instruction() {
    Instruction instruction;
    const size_t start = stream_.at;
    if (stream_.consume("@")) instruction.guard_negated = stream_.consume("!"), instruction.guard = parse_value({});
    instruction.name = stream_.next();
    while (stream_.peek()[0] == '.') {
      instruction.modifiers.push_back(stream_.next().substr(1));
      if (Type t = Type::from_name(instruction.modifiers.back()); t.kind) instruction.types.push_back(t);
    }
    if (instruction.name == "call") {
      instruction.operands.push_back(stream_.peek() == "(" ? parse_operand({}) : Operand{}), stream_.consume(",");
      instruction.callee = stream_.next();
      instruction.operands.push_back(stream_.consume(",") ? parse_operand({}) : Operand{});
    } else if (instruction.name == "bra" || instruction.name == "brx") {
      if (instruction.name == "brx") instruction.operands.push_back(parse_operand({})), stream_.expect(",");
      jumps_.push_back({int(kernel_.code.size()), scope_, stream_.next()});
    } else {
      while (stream_.peek() != ";")
        instruction.operands.push_back(parse_operand(instruction.types.empty() ? Type{} : instruction.types.back())),
            stream_.consume(",");
    }
    for (size_t t = start; t < stream_.at && instruction.text.size() < 160; ++t) {
      const std::string& word = source_.tokens[t].text;
      instruction.text += (t == start || word[0] == '.' || word == "," ? "" : " ") + word;
    }
    instruction.source = location_;
    stream_.expect(";");
    kernel_.code.push_back(std::move(instruction));
  }

  void parse_location() {
    auto parse_position = [&] {
      const std::string file = stream_.next(), line = stream_.next();
      return std::pair{file + ":" + line + ":" + stream_.next(),
                       (source_.files.contains(file) ? source_.files.at(file) : file) + ":" + line};
    };
    const int line = source_.tokens[stream_.at].line;
    auto [key, text] = parse_position();
    while (source_.tokens[stream_.at].line == line)
      if (stream_.next() == "inlined_at") text += "\n    in " + inlined_[parse_position().first];
    location_ = inlined_[key] = text;
  }

  void parse_statement() {
    const std::string& word = stream_.peek();
    if (stream_.consume("{")) scopes_.push_back({scope_}), scope_ = scopes_.size() - 1;
    else if (stream_.consume("}")) scope_ = scopes_[scope_].parent;
    else if (stream_.consume(";")) return;
    else if (stream_.consume(".loc")) parse_location();
    else if (stream_.consume(".pragma")) stream_.next();
    else if (word == ".reg") {
      const Variable v = stream_.parse_variable();
      for (std::string name = v.name;; name = stream_.next()) {
        if (stream_.consume("<"))
          scopes_[scope_].names[name + "<"] = v.type.kind == 'p', stream_.parse_number(), stream_.expect(">");
        else scopes_[scope_].names[name] = allocate_register(v.type.kind == 'p');
        if (!stream_.consume(",")) break;
      }
    } else if (word[0] == '.') {
      const Variable v = stream_.parse_variable();
      scopes_[scope_].names[v.name] = allocate_variable(v);
    } else if (stream_.peek(1) == ":") {
      stream_.at += 2;
      if (!stream_.consume(".branchtargets")) scopes_[scope_].labels[word] = kernel_.code.size();
      else do
          scopes_[scope_].branch_tables[word].push_back(stream_.next());
        while (stream_.consume(","));
    } else parse_instruction();
  }

  Operand parse_parameters(bool entry) {
    Operand slots;
    if (!stream_.consume("(")) return slots;
    for (; !stream_.consume(")"); stream_.consume(",")) {
      const Variable v = stream_.parse_variable();
      if (entry) kernel_.params.push_back({reserve(kernel_.param_bytes, v), v.bytes});
      const int reg = entry ? get_preset_register(Preset::constant, kParamStart + kernel_.params.back().offset)
                            : allocate_variable(v);
      scopes_[scope_].names[v.name] = reg;
      if (!entry) slots.regs.insert(slots.regs.end(), {reg, get_preset_register(Preset::constant, v.bytes)});
    }
    return slots;
  }

  void resolve(Jump jump) {
    for (int s = jump.scope; s >= 0; s = scopes_[s].parent) {
      if (scopes_[s].labels.contains(jump.label))
        return kernel_.code[jump.pc].targets.push_back(scopes_[s].labels[jump.label]);
      if (!scopes_[s].branch_tables.contains(jump.label)) continue;
      for (const std::string& label : scopes_[s].branch_tables[jump.label]) resolve({jump.pc, jump.scope, label});
      return;
    }
    throw_fault("unknown label ", jump.label);
  }

  void link_function(const std::string& name, bool entry) {
    stream_.at = source_.functions.at(name);
    scopes_.push_back({0}), scope_ = scopes_.size() - 1;
    Function f{int(kernel_.code.size()), parse_parameters(false)};
    stream_.next();
    f.arguments = parse_parameters(entry);
    while (stream_.peek() != "{") {
      auto& values = kernel_.directives[stream_.next().substr(1)];
      while (isdigit(stream_.peek()[0])) values.push_back(stream_.parse_number()), stream_.consume(",");
    }
    const int outer = scope_;
    do parse_statement();
    while (scope_ != outer);
    kernel_.code.push_back({.name = "ret", .text = "ret"});
    for (const Jump& jump : jumps_) resolve(jump);
    jumps_.clear();
    linked_[name] = f;
  }

  const Module::Source& source_;
  Kernel& kernel_;
  TokenStream stream_;
  std::vector<Scope> scopes_{{-1}};
  int scope_ = 0;
  std::vector<Jump> jumps_;
  std::set<int> predicates_;
  std::map<std::tuple<Preset::Kind, u64, std::string>, int> presets_;
  std::map<std::string, Function> linked_;
  std::map<std::string, std::string> inlined_;
  std::string location_;
};

}  // namespace

Module::Module(const std::string& ptx) : source_(new Source{tokenize(ptx)}) {
  for (TokenStream stream{source_->tokens}; !stream.peek().empty();) {
    const std::string& word = stream.peek();
    const int linkage = word == ".visible" || word == ".weak" || word == ".extern";
    if (stream.consume(".file")) {
      const std::string id = stream.next(), path = stream.peek();
      source_->files[id] = path.substr(1, path.size() - 2);
      stream.skip_line();
    } else if (word == ".version" || word == ".target" || word == ".address_size" || word == ".pragma") {
      stream.skip_line();
    } else if (stream.consume(".section")) {
      stream.next(), stream.skip_block();
    } else if (stream.peek(linkage) == ".entry" || stream.peek(linkage) == ".func") {
      const size_t start = stream.at += linkage + 1;
      if (stream.consume("("))
        while (stream.next() != ")") {
        }
      const std::string name = stream.next();
      while (stream.peek() != "{" && stream.peek() != ";") stream.next();
      if (!stream.consume(";")) source_->functions[name] = start, stream.skip_block();
    } else if (const Variable v = stream.parse_variable(); v.space == "shared") {
      source_->shared[v.name] = v, stream.expect(";");
    } else {
      u8* data = new u8[v.bytes]();
      source_->globals[v.name] = get_device().map(data, v.bytes, v.space == "const", v.name);
      for (; stream.peek() != ";";)
        if (stream.peek() != "-" && !isdigit(stream.peek()[0])) stream.next();
        else {
          u64 x = stream.parse_number(v.type);
          memcpy(data, &x, v.type.bytes()), data += v.type.bytes();
        }
      stream.next();
    }
  }
}

Module::~Module() = default;

Kernel& Module::kernel(const std::string& name) {
  if (!source_->functions.contains(name)) throw_fault("no PTX for kernel ", name);
  if (!kernels_.contains(name)) {
    Kernel kernel{name};
    Linker(*source_, kernel).link();
    kernels_[name] = std::move(kernel);
  }
  return kernels_[name];
}
