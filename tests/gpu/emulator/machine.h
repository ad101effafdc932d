// The emulated machine. Each thread is interpreted alone, until it must meet its warp or its block.
//
// To add an instruction, give an `Opcodes` table a decoder that takes the modifiers it understands and returns what to
// execute. One that needs the whole warp, as `mma` and `ldmatrix` would, follows `shfl` in threads.cpp.
#pragma once

#include <cstring>
#include <initializer_list>
#include <map>

#include "emulator.h"

namespace ptx {

constexpr unsigned WARP = 32;
constexpr uint8_t POISON = 0xFF;  // Fills what nothing has written. It is NaN in every floating-point type.

struct Type {
    enum Kind : uint8_t { BITS, UNSIGNED, SIGNED, FLOAT, BFLOAT, PREDICATE } kind;
    uint8_t bits;
    uint8_t lanes = 1;  // 2 for the likes of f16x2.

    bool is_float() const { return kind == FLOAT || kind == BFLOAT; }
    unsigned bytes() const { return bits / 8 * lanes; }
    uint64_t mask() const { return ~0ull >> (64 - bits); }

    // A register's bits above its type mean nothing, so every reader extends.
    uint64_t extend(uint64_t value) const {
        return kind == SIGNED ? int64_t(value << (64 - bits)) >> (64 - bits) : value & mask();
    }
};

// A generic address has its space in its top byte.
enum Space : uint64_t { GLOBAL, SHARED, LOCAL, CONSTANT, PARAMETER, GENERIC };
constexpr int SPACE_SHIFT = 56;
constexpr uint64_t FIRST_ADDRESS = 1024;  // Of the spaces that are not global, so that a null pointer faults.

// Every operand is a slot of the thread's registers: numbers, labels and the addresses of variables have slots too.
enum Slot : uint32_t {
    ALWAYS,
    SINK,
    TID,
    NTID = TID + 3,
    CTAID = NTID + 3,
    NCTAID = CTAID + 3,
    LANE = NCTAID + 3,
    FIXED_SLOTS
};

struct Thread;
using Execute = void (*)(Thread &);

struct Instruction {
    Execute execute;
    uint32_t guard = ALWAYS;
    bool guard_value = true;
    Type type{}, source{};
    uint8_t count = 0;  // Of slots. A vector takes one for each element, and an address two: base and offset.
    uint8_t mode = 0;   // The decoder's own business.
    bool flushes = false, saturates = false;
    Space space = GENERIC;
    uint32_t slots[16];
    uint32_t line;
};

struct Code {
    std::vector<Instruction> instructions;
    std::vector<uint64_t> registers;  // As a thread starts.
    std::vector<uint8_t> constants;
    std::shared_ptr<std::vector<std::string>> lines;
};

// An instruction on its way from text. A modifier that its decoder leaves makes it unknown.
struct Statement : Instruction {
    std::vector<std::string> modifiers;
    std::vector<unsigned> widths;  // How many slots each operand has.

    bool take(const char *modifier);
    int take_one_of(std::initializer_list<const char *> choices);  // The position of the one taken, or -1.
    Type take_type();
    void expect(bool holds) const;

    Execute with(unsigned slot_count, Execute action) const {
        expect(count == slot_count);
        return action;
    }
};

using Decoder = Execute (*)(Statement &);

// Making one adds to the known opcodes. Those for floats are tried first, when an instruction names such a type.
struct Opcodes {
    enum Family { ANY, FLOATS };
    Opcodes(Family family, std::initializer_list<std::pair<const char *, Decoder>> decoders);
};

// Who touched a byte, and when. A launch's phases count up from 1, at each barrier and each new block.
struct Touch {
    uint32_t phase = 0;
    uint16_t warp_phase = 0, thread = 0;
};

struct History {
    Touch write, first_read, last_read;
    uint32_t awaited_since = 0;  // The phase in which a copy to here began, until its thread waits for it.
};

struct Block {
    const Code &code;
    const Launch &launch;
    const std::vector<Span> &global;
    std::vector<uint8_t> shared;
    std::vector<History> history;
    // For each global allocation, from the launch's first write to it. These come from calloc, whose pages are lazy.
    std::vector<std::shared_ptr<History[]>> global_history;
    uint32_t phase = 0, first_phase = 0;
    uint64_t executed = 0;
};

struct PendingCopy {
    uint32_t group, offset, size;
    uint8_t bytes[16];
};

// Runs once all the lanes in `members` have come to the same instruction.
using Collective = void (*)(Thread *warp, uint32_t members);

struct Thread {
    enum State { RUNNING, AT_WARP, AT_BARRIER, EXITED };

    Block *block;
    uint64_t *registers;
    const Instruction *now, *next;
    State state;
    uint16_t number, warp_phase;
    uint32_t members;
    Collective collective;
    std::vector<uint8_t> local;
    std::vector<PendingCopy> copies;
    uint32_t committed_groups;

    uint64_t &operator[](unsigned operand) { return registers[now->slots[operand]]; }
    uint64_t integer(unsigned operand) { return now->type.extend((*this)[operand]); }
    [[noreturn]] void fault(Fault::Cause cause, const std::string &what) const;
};

// Applies `operation` to each lane of up to three operands.
template <class Operation>
inline void by_lane(Thread &thread, Operation operation) {
    const Instruction &now = *thread.now;
    uint64_t a = thread[1], b = thread[2], c = thread[3], result = 0;
    for (unsigned lane = 0, shift = 0; lane < now.type.lanes; lane++, shift += now.type.bits)
        result |= (operation(a >> shift, b >> shift, c >> shift) & now.type.mask()) << shift;
    thread[0] = result;
}

}  // namespace ptx
