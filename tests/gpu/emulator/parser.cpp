// From PTX text to instructions. Whatever it does not know, it rejects.
#include <algorithm>
#include <set>

#include "machine.h"

namespace ptx {

static std::map<std::string, Decoder> &decoders(Opcodes::Family family) {
    static std::map<std::string, Decoder> tables[2];
    return tables[family];
}

Opcodes::Opcodes(Family family, std::initializer_list<std::pair<const char *, Decoder>> added) {
    for (auto [name, decoder] : added) decoders(family)[name] = decoder;
}

// Its width is 0 if the name is not that of a type.
static Type type_named(const std::string &name) {
    if (name == "pred") return {Type::PREDICATE, 1};
    const char *prefixes[] = {"b", "u", "s", "f", "bf"};
    size_t digits = name.find_first_of("12345678"), end = name.find('x');
    if (digits == name.npos) return {};
    int kind = std::find(prefixes, prefixes + 5, name.substr(0, digits)) - prefixes, bits = atoi(&name[digits]);
    bool whole = name.substr(digits) == std::to_string(bits) + (end == name.npos ? "" : "x2");
    if (kind == 5 || !whole || bits < 8 || bits > 64) return {};
    return {Type::Kind(kind), uint8_t(bits), uint8_t(end == name.npos ? 1 : 2)};
}

bool Statement::take(const char *modifier) {
    auto found = std::find(modifiers.begin(), modifiers.end(), modifier);
    if (found == modifiers.end()) return false;
    modifiers.erase(found);
    return true;
}

int Statement::take_one_of(std::initializer_list<const char *> choices) {
    for (auto choice = choices.begin(); choice != choices.end(); choice++)
        if (take(*choice)) return choice - choices.begin();
    return -1;
}

Type Statement::take_type() {
    for (std::string modifier : modifiers)
        if (Type named = type_named(modifier); named.bits && take(modifier.c_str())) return named;
    throw Rejection{"the emulator knows no such type"};
}

void Statement::expect(bool holds) const {
    if (!holds) throw Rejection{"the emulator does not know this form of the instruction"};
}

void Statement::needs(int target, bool only_for_target) const {
    if (only_for_target ? module->target != target || !module->only_for_target : module->target < target)
        throw Rejection{"the instruction needs sm_" + std::to_string(target) + (only_for_target ? "a" : "")};
}

static uint32_t rounded_up(uint32_t size, uint32_t alignment) { return (size + alignment - 1) / alignment * alignment; }

struct Variable {
    std::string name;
    Type type{};
    uint32_t alignment = 1, bytes = 0;  // Dynamic shared memory has no bytes.
};

class Parser {
  public:
    explicit Parser(const std::string &text) : lines(std::make_shared<std::vector<std::string>>()) {
        for (size_t start = 0, end; start < text.size(); start = end + 1) {
            end = std::min(text.find('\n', start), text.size());
            lines->push_back(text.substr(start, end - start));
            split(lines->back().substr(0, lines->back().find("//")));
        }
    }

    Module read() {
        try {
            read_header();
            while (position < tokens.size()) read_declaration();
            return module;
        } catch (const Rejection &rejection) {
            if (tokens.empty()) throw;
            uint32_t line = tokens[position ? position - 1 : 0].line;
            throw Rejection{"line " + std::to_string(line + 1) + " of the PTX: " + rejection.message + ": " +
                            (*lines)[line]};
        }
    }

  private:
    struct Token {
        std::string text;
        uint32_t line;
    };

    // What the names in one kernel stand for.
    struct Scope {
        Kernel kernel;
        std::map<std::string, uint32_t> slots, register_counts;
        std::map<uint64_t, uint32_t> numbers;
        std::set<std::string> missing_labels;
        std::vector<std::vector<std::string>> declared{1};  // Within each pair of braces that is open.
        std::vector<uint32_t> dynamic_shared;
        uint32_t dynamic_alignment = 1;
    };

    std::shared_ptr<std::vector<std::string>> lines;
    std::vector<Token> tokens;
    size_t position = 0;
    Module module;
    std::map<std::string, Variable> shared_variables;
    std::map<std::string, uint64_t> constant_addresses;
    std::vector<uint8_t> constants;
    Scope scope;

    void split(const std::string &line) {
        auto in_word = [&](size_t at) {
            bool in_double_colon = line[at] == ':' && (line[at + 1] == ':' || (at && line[at - 1] == ':'));
            return isalnum(uint8_t(line[at])) || strchr("_$%.", line[at]) || in_double_colon;
        };
        for (size_t start = 0, end; start < line.size(); start = end) {
            end = start + 1;
            while (in_word(start) && end < line.size() && in_word(end)) end++;
            if (!isspace(uint8_t(line[start])))
                tokens.push_back({line.substr(start, end - start), uint32_t(lines->size() - 1)});
        }
    }

    const std::string &peek() {
        if (position == tokens.size()) throw Rejection{"the text ends too soon"};
        return tokens[position].text;
    }

    const std::string &next() {
        peek();
        return tokens[position++].text;
    }

    bool accept(const char *text) { return peek() == text && ++position; }

    void expect(const char *text) {
        if (next() != text) throw Rejection{std::string("expected ") + text};
    }

    uint64_t number() {
        if (accept("-")) return -number();
        const char *text = next().c_str();
        bool is_float = text[0] == '0' && text[1] && strchr("fFdD", text[1]);
        char *end;
        uint64_t value = is_float ? strtoull(text + 2, &end, 16) : strtoull(text, &end, 0);
        if (!isdigit(text[0]) || (*end && strcmp(end, "U"))) throw Rejection{"expected a number"};
        return value;
    }

    void read_header() {
        int major = 0, minor = 0;
        char suffix = 0;
        expect(".version");
        sscanf(next().c_str(), "%d.%d", &major, &minor);
        module.version = major * 10 + minor;
        expect(".target");
        if (sscanf(next().c_str(), "sm_%d%c", &module.target, &suffix) < 1) throw Rejection{"unknown target"};
        module.only_for_target = suffix == 'a';
        expect(".address_size");
        expect("64");
    }

    void read_declaration() {
        accept(".visible") || accept(".extern") || accept(".weak");
        const std::string &kind = next();
        if (kind == ".entry") return read_kernel();
        if (kind != ".shared" && kind != ".const") throw Rejection{"the emulator does not know this declaration"};
        Variable variable = read_variable();
        if (kind == ".shared") shared_variables[variable.name] = variable;
        if (kind == ".const") read_constant(variable);
        expect(";");
    }

    Variable read_variable() {
        Variable variable;
        bool is_pointer = false;  // Then an alignment is that of what it points to.
        while (peek()[0] == '.') {
            std::string word = next().substr(1);
            if (word == "ptr") is_pointer = true;
            else if (word == "align") (is_pointer ? variable.bytes : variable.alignment) = number();
            else if (type_named(word).bits) variable.type = type_named(word);
            else if (!is_pointer) throw Rejection{"unknown attribute of a variable"};
        }
        variable.name = next();
        variable.bytes = variable.type.bytes();
        variable.alignment = std::max(variable.alignment, variable.bytes);
        for (; accept("["); expect("]")) variable.bytes *= peek() == "]" ? 0 : number();
        return variable;
    }

    void read_constant(const Variable &variable) {
        size_t offset = rounded_up(constants.size(), variable.alignment);
        constant_addresses[variable.name] = FIRST_ADDRESS + offset;
        constants.resize(offset + variable.bytes);
        if (!accept("=")) return;
        bool is_list = accept("{");
        do {
            uint64_t value = number();
            if (offset == constants.size()) throw Rejection{"too many values"};
            memcpy(&constants[offset], &value, variable.type.bytes());
            offset += variable.type.bytes();
        } while (accept(","));
        if (is_list) expect("}");
    }

    uint32_t new_slot(uint64_t value) {
        scope.kernel.code->registers.push_back(value);
        return scope.kernel.code->registers.size() - 1;
    }

    uint32_t slot_of_number(uint64_t value) {
        auto [entry, is_new] = scope.numbers.try_emplace(value);
        return is_new ? entry->second = new_slot(value) : entry->second;
    }

    // Puts a variable after the `used` bytes of its space.
    uint32_t place(const Variable &variable, uint32_t &used) {
        used = rounded_up(used, variable.alignment) + variable.bytes;
        return scope.slots[variable.name] = new_slot(FIRST_ADDRESS + used - variable.bytes);
    }

    uint32_t slot_of_name(const std::string &name) {
        if (auto known = scope.slots.find(name); known != scope.slots.end()) return known->second;
        if (constant_addresses.count(name)) return slot_of_number(constant_addresses[name]);
        if (shared_variables.count(name)) {
            const Variable &variable = shared_variables[name];
            if (variable.bytes) return place(variable, scope.kernel.static_shared_bytes);
            scope.dynamic_alignment = std::max(scope.dynamic_alignment, variable.alignment);
            return scope.slots[name] = scope.dynamic_shared.emplace_back(new_slot(0));
        }
        size_t digits = name.find_last_not_of("0123456789") + 1;
        if (name[0] != '%') scope.missing_labels.insert(name);
        else if (uint32_t(atoi(&name[digits])) >= scope.register_counts[name.substr(0, digits)])
            throw Rejection{"unknown register " + name};
        return scope.slots[name] = new_slot(~0ull);
    }

    Extent read_extent() {
        Extent extent{1, 1, 1};
        for (int axis = 0; axis == 0 || (axis < 3 && accept(",")); axis++) extent[axis] = number();
        return extent;
    }

    void read_kernel() {
        scope = {};
        Kernel &kernel = scope.kernel;
        kernel.name = next();
        kernel.code = std::make_shared<Code>(Code{{}, std::vector<uint64_t>(FIXED_SLOTS, 1), constants, lines});
        scope.slots = {{"_", SINK}, {"%laneid", LANE}};
        for (auto [name, first] : {std::pair{"%tid.", TID}, {"%ntid.", NTID}, {"%ctaid.", CTAID}, {"%nctaid.", NCTAID}})
            for (int axis = 0; axis < 3; axis++) scope.slots[std::string(name) + "xyz"[axis]] = first + axis;

        for (expect("("); !accept(")"); accept(",")) {
            expect(".param");
            Variable parameter = read_variable();
            place(parameter, kernel.parameter_bytes);
            kernel.parameters.push_back({kernel.parameter_bytes - parameter.bytes, parameter.bytes});
        }
        while (!accept("{")) read_directive();
        read_body();

        if (!scope.missing_labels.empty()) throw Rejection{"unknown name " + *scope.missing_labels.begin()};
        kernel.static_shared_bytes = rounded_up(kernel.static_shared_bytes, scope.dynamic_alignment);
        for (uint32_t slot : scope.dynamic_shared)
            kernel.code->registers[slot] = FIRST_ADDRESS + kernel.static_shared_bytes;
        if (kernel.static_shared_bytes > 48 << 10) throw Rejection{"more than 48 KiB of static shared memory"};
        if (kernel.local_bytes > 512 << 10) throw Rejection{"more than 512 KiB of local memory"};
        if (kernel.parameter_bytes > (module.version < 81 ? 4096u : 32764u)) throw Rejection{"too many parameters"};
        kernel.code->instructions.push_back({[](Thread &thread) { thread.state = Thread::EXITED; }});
        module.kernels.push_back(kernel);
    }

    void read_directive() {
        const std::string &directive = next();
        Extent extent = read_extent();
        if (directive == ".reqntid") scope.kernel.required_block = extent;
        else if (directive == ".maxntid")
            scope.kernel.most_threads = std::min(1024u, extent[0] * extent[1] * extent[2]);
        else if (directive == ".minnctapersm") scope.kernel.least_blocks = extent[0];
        else if (directive == ".maxnreg") scope.kernel.most_registers = extent[0];
        else throw Rejection{"unknown directive"};
    }

    void read_body() {
        while (!scope.declared.empty()) {
            if (accept("{")) scope.declared.emplace_back();
            else if (accept("}")) close_braces();
            else if (accept(".reg")) read_registers();
            else if (accept(".local")) place(read_variable(), scope.kernel.local_bytes);
            else if (accept(".shared")) place(read_variable(), scope.kernel.static_shared_bytes);
            else if (accept(".pragma")) while (!accept(";")) next();
            else if (position + 1 < tokens.size() && tokens[position + 1].text == ":") read_label();
            else if (!accept(";")) read_instruction();
        }
    }

    void close_braces() {
        for (const std::string &name : scope.declared.back()) scope.slots.erase(name);
        scope.declared.pop_back();
    }

    void read_registers() {
        next();  // The type, which ptxas checks.
        do {
            const std::string &name = next();
            if (accept("<")) {
                scope.register_counts[name] = number();
                expect(">");
            } else {
                scope.slots[name] = new_slot(~0ull);
                scope.declared.back().push_back(name);
            }
        } while (accept(","));
    }

    void read_label() {
        const std::string &name = next();
        uint32_t slot = slot_of_name(name);
        scope.kernel.code->registers[slot] = scope.kernel.code->instructions.size();
        scope.missing_labels.erase(name);
        scope.declared.back().push_back(name);
        expect(":");
    }

    uint32_t read_scalar() {
        return peek() == "-" || isdigit(peek()[0]) ? slot_of_number(number()) : slot_of_name(next());
    }

    std::vector<uint32_t> read_operand() {
        std::vector<uint32_t> slots;
        if (accept("[")) {
            slots.push_back(read_scalar());
            slots.push_back(slot_of_number(accept("+") ? number() : 0));
            if (accept(","))  // A tensor's coordinates.
                for (uint32_t slot : read_operand()) slots.push_back(slot);
            expect("]");
            return slots;
        }
        bool is_vector = accept("{");
        do slots.push_back(read_scalar());
        while (accept(is_vector ? "," : "|"));
        if (is_vector) expect("}");
        return slots;
    }

    void read_instruction() {
        Statement statement{};
        statement.module = &module;
        if (accept("@")) {
            statement.guard_value = !accept("!");
            statement.guard = read_scalar();
        }
        std::string word = next() + ".", opcode = word.substr(0, word.find('.'));
        statement.line = tokens[position - 1].line;
        bool on_floats = false;
        for (size_t start = opcode.size() + 1, end; start < word.size(); start = end + 1) {
            end = word.find('.', start);
            on_floats |= type_named(statement.modifiers.emplace_back(word.substr(start, end - start))).is_float();
        }
        auto &table = decoders(on_floats && decoders(Opcodes::FLOATS).count(opcode) ? Opcodes::FLOATS : Opcodes::ANY);
        if (!table.count(opcode)) throw Rejection{"the emulator does not know this instruction"};
        for (; !accept(";"); accept(",")) {
            std::vector<uint32_t> slots = read_operand();
            statement.widths.push_back(slots.size());
            statement.every_slot.insert(statement.every_slot.end(), slots.begin(), slots.end());
        }
        statement.expect(statement.every_slot.size() <= (opcode == "wgmma" ? UINT8_MAX : std::size(statement.slots)));
        statement.count = statement.every_slot.size();
        std::copy_n(statement.every_slot.begin(), std::min<size_t>(statement.count, std::size(statement.slots)),
                    statement.slots);
        statement.execute = table[opcode](statement);
        if (!statement.modifiers.empty())
            throw Rejection{"the emulator does not know ." + statement.modifiers[0] + " here"};
        scope.kernel.code->instructions.push_back(statement);
    }
};

Module parse(const std::string &text) { return Parser(text).read(); }

}  // namespace ptx
