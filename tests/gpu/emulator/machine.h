// The emulated machine. Each thread is interpreted alone, until it must meet its warp or its block.
//
// To add an instruction, give an `Opcodes` table a decoder that takes the modifiers it understands and returns what to
// execute. One that needs the whole warp calls `meet_warp`.
#pragma once

#include <cstring>
#include <deque>
#include <initializer_list>
#include <map>

#include "emulator.h"

namespace ptx {

constexpr unsigned WARP = 32, GROUP = 4 * WARP;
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
    std::vector<uint32_t> every_slot;  // `slots` has only the first few, but is quicker to reach.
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
    const Module *module;

    bool take(const char *modifier);
    int take_one_of(std::initializer_list<const char *> choices);  // The position of the one taken, or -1.
    Type take_type();
    Space take_space();
    void expect(bool holds) const;
    void needs(int target, bool only_for_target = false) const;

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

// Who touched a byte, and when. A launch's phases count up from 1, at each barrier of a whole block and each new block.
// A thread's epochs end at each of its lesser meetings. The bulk copies that an mbarrier tracks count as one more thread.
struct Touch {
    uint32_t phase;
    uint32_t epoch : 21, thread : 11;
};

// How many epochs of each thread are known to be over. Threads that know the same share one.
using Clock = std::vector<uint32_t>;
using Knowledge = std::shared_ptr<const Clock>;

// What the threads that arrive somewhere tell those that leave it.
struct Meeting {
    Clock clock;
    Knowledge last_heard;

    void hear(Thread &thread);
    void learn(unsigned thread, uint32_t epochs);
    Knowledge conclusion() const { return std::make_shared<Clock>(clock); }
};

struct History {
    Touch write, first_read, last_read;
    uint32_t awaited_since = 0;  // The phase in which a copy to here began, until its thread waits for it.
};

// A shared byte, as `wgmma` and bulk copies see it.
struct Exposure {
    static constexpr uint32_t NEEDS_NONE = ~0u;
    uint32_t readers = 0;
    uint32_t fence = NEEDS_NONE;  // Which of its writer's proxy fences shows it.
    Touch load{};                 // The last read by a thread itself,
    uint32_t load_fence = 0;      // and which of that thread's proxy fences ends it.
};

struct BulkCopy {
    uint32_t offset;
    std::vector<uint8_t> bytes;
};

struct Mbarrier {
    uint32_t number, expected, missing, phase = 0, landed = 0;
    int64_t awaited_bytes = 0;
    std::deque<BulkCopy> copies;
    Meeting meeting;
    Knowledge outcome, last_asker, last_answer;
};

struct NamedBarrier {
    uint32_t expected = 0, arrived = 0;
    Meeting meeting;
    std::vector<Thread *> waiting;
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
    std::vector<Thread> threads;
    std::vector<Exposure> exposure;
    std::map<uint32_t, Mbarrier> mbarriers;
    std::map<uint32_t, NamedBarrier> barriers;
    uint32_t spare_registers = 0;
    uint64_t events = 0;  // Counts whatever a waiting thread might be waiting for.
};

struct PendingCopy {
    uint32_t group, offset, size;
    uint8_t bytes[16];
};

// A thread's part in a `wgmma`. A warp's first lane keeps the account of shared memory.
struct PendingProduct {
    uint32_t group, totals;
    std::vector<std::pair<uint32_t, uint32_t>> operands;  // Slots, with the values that they must keep.
    std::vector<uint32_t> chunks;                         // The offsets of the 16-byte pieces that it reads.
};

struct Products {
    std::deque<PendingProduct> pending;
    std::deque<uint32_t> totals;
    uint32_t delivered_totals, committed_groups;
    bool fenced;
};

// Runs once all the lanes in `members` have come to the same instruction.
using Collective = void (*)(Thread *warp, uint32_t members);

struct Thread {
    enum State { RUNNING, AT_WARP, AT_BARRIER, AT_NAMED_BARRIER, RETRYING, EXITED };

    Block *block;
    uint64_t *registers;
    const Instruction *now, *next;
    State state;
    uint16_t number;
    uint32_t epoch, members, register_count;
    Knowledge knowledge;
    Collective collective;
    std::vector<uint8_t> local;
    std::vector<PendingCopy> copies;
    uint32_t committed_groups;
    std::vector<Touch> proxy_fences;
    Products products;
    uint64_t group_path;  // A hash of all that it has done which its group of four warps must do alike.
    bool polled_in_vain;

    Touch touch() const { return {block->phase, epoch, number}; }
    void follow_group(uint64_t detail = 0) { group_path = (group_path + now->line + detail) * 0x9E3779B97F4A7C15; }
    void retry() { state = RETRYING, next = now; }
    uint64_t &operator[](unsigned operand) { return registers[now->slots[operand]]; }
    uint64_t integer(unsigned operand) { return now->type.extend((*this)[operand]); }
    [[noreturn]] void fault(Fault::Cause cause, const std::string &what) const;
};

// threads.cpp
void meet_warp(Thread &thread, uint32_t members, Collective collective);
void require_whole_warp(Thread *warp, uint32_t members);
void order_memory(Thread *warp, uint32_t members);

// memory.cpp
enum Access { READ, READ_CONSTANT, READ_ASYNCHRONOUS, WRITE, ATOMIC };
bool comes_before(const Touch &touch, const Thread &thread, Space space);
void check_for_races(Thread &thread, Space space, History *history, uint64_t offset, unsigned size, Access access);
uint8_t *reach_at(Thread &thread, Space space, uint64_t address, unsigned size, unsigned alignment, Access access,
                  const uint8_t *stored = nullptr);

// bulk.cpp
Execute bulk_copy(Statement &s);
bool is_fenced(const Touch &touch, uint32_t fence, const Thread &thread);

// Where a shared address goes in a pattern of rows that are `width` bytes long.
inline uint32_t swizzled(uint32_t address, uint32_t width) { return address ^ (address >> 3 & (width - 16)); }

// floats.cpp
double decode(Type type, uint64_t bits);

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
