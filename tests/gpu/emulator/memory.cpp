// Loads, stores and asynchronous copies, checked as compute-sanitizer's memcheck and racecheck would.
#include <algorithm>

#include "machine.h"

namespace ptx {

static const char *const SPACE_NAMES[] = {"global", "shared", "local", "constant", "parameter", "unknown"};

[[noreturn]] static void bad_access(Thread &thread, Fault::Cause cause, const char *why, Space space, uint64_t address,
                                    unsigned size, Access access) {
    char text[160];
    snprintf(text, sizeof text, "a %s of %u bytes at %s address %#lx %s", access < WRITE ? "read" : "write", size,
             SPACE_NAMES[space], address, why);
    thread.fault(cause, text);
}

bool comes_before(const Touch &touch, const Thread &thread, Space space) {
    const Block &block = *thread.block;
    if (touch.phase < block.first_phase) return space == SHARED || !touch.phase;
    if (touch.phase != block.phase || touch.thread == thread.number) return true;
    const Clock *clock = thread.knowledge.get();
    return clock && touch.thread < clock->size() && (*clock)[touch.thread] > touch.epoch;
}

void check_for_races(Thread &thread, Space space, History *history, uint64_t offset, unsigned size, Access access) {
    Block &block = *thread.block;
    Touch touch = thread.touch();
    for (uint64_t at = offset; at < offset + size; at++) {
        History &byte = history[at];
        auto check = [&](const Touch &earlier, const char *verb) {
            if (comes_before(earlier, thread, space)) return;
            std::string other = earlier.phase < block.first_phase        ? "another block"
                                : earlier.thread >= block.threads.size() ? "a bulk copy"
                                                                         : "thread " + std::to_string(earlier.thread);
            thread.fault(Fault::LAUNCH_FAILED, std::string("a race on ") + SPACE_NAMES[space] + " byte " +
                                                   std::to_string(at) + ", which " + other + verb +
                                                   " with no barrier between");
        };
        if (byte.awaited_since >= block.first_phase)
            thread.fault(Fault::LAUNCH_FAILED,
                         "nothing has waited for the cp.async to shared byte " + std::to_string(at));
        if (access == READ_CONSTANT && byte.write.phase)
            thread.fault(Fault::LAUNCH_FAILED, "the non-coherent cache may not have what this kernel wrote");
        check(byte.write, " wrote");
        if (access < WRITE) {
            if (comes_before(byte.first_read, thread, space)) byte.first_read = touch;
            else byte.last_read = touch;
            if (space == SHARED && access == READ)
                block.exposure[at].load = touch, block.exposure[at].load_fence = thread.proxy_fences.size();
            continue;
        }
        check(byte.first_read, " read");
        check(byte.last_read, " read");
        if (access == WRITE) byte.write = touch;
        if (space != SHARED) continue;
        if (block.exposure[at].readers)
            thread.fault(Fault::LAUNCH_FAILED, "nothing has waited for a wgmma of shared byte " + std::to_string(at));
        block.exposure[at].fence = thread.proxy_fences.size();
    }
}

static Span span_of(Thread &thread, Space space) {
    const Block &block = *thread.block;
    const std::vector<uint8_t> *spaces[] = {
        nullptr, &block.shared, &thread.local, &block.code.constants, &block.launch.parameters, nullptr};
    if (!spaces[space]) return {};
    return {FIRST_ADDRESS, spaces[space]->size(), const_cast<uint8_t *>(spaces[space]->data())};
}

// The bytes at an address. A store also says what it will put there.
uint8_t *reach_at(Thread &thread, Space space, uint64_t address, unsigned size, unsigned alignment, Access access,
                  const uint8_t *stored) {
    Block &block = *thread.block;
    if (space == GENERIC) {
        space = std::min(Space(address >> SPACE_SHIFT), GENERIC);
        address &= (1ull << SPACE_SHIFT) - 1;
    } else if (space != GLOBAL) {
        address = uint32_t(address);  // Their pointers may be in 32-bit registers.
    }
    auto starts_before = [&](const Span &span) { return span.address <= address; };
    size_t below = space == GLOBAL ? std::partition_point(block.global.begin(), block.global.end(), starts_before) -
                                         block.global.begin()
                                   : 0;
    Span span = below ? block.global[below - 1] : span_of(thread, space);
    uint64_t offset = address - span.address;
    if (address & (alignment - 1))
        bad_access(thread, Fault::MISALIGNED_ADDRESS, "is misaligned", space, address, size, access);
    if (offset > span.size || span.size - offset < size || (access >= WRITE && space >= CONSTANT))
        bad_access(thread, Fault::ILLEGAL_ADDRESS, "is out of bounds", space, address, size, access);
    if (space == SHARED) check_for_races(thread, SHARED, block.history.data(), offset, size, access);
    // Many threads may raise one flag: a store that changes nothing is no race.
    if (space == GLOBAL && !(stored && !memcmp(stored, span.bytes + offset, size))) {
        std::shared_ptr<History[]> &history = block.global_history[below - 1];
        if (!history && access == WRITE)
            history.reset(static_cast<History *>(calloc(span.size, sizeof(History))), free);
        if (history) check_for_races(thread, GLOBAL, history.get(), offset, size, access);
    }
    return span.bytes + offset;
}

// The address is in slots `operand` and `operand + 1`.
static uint8_t *reach(Thread &thread, Space space, unsigned operand, unsigned size, unsigned alignment, Access access,
                      const uint8_t *stored = nullptr) {
    return reach_at(thread, space, thread[operand] + thread[operand + 1], size, alignment, access, stored);
}

// A block is a cluster by itself.
Space Statement::take_space() {
    if (take_one_of({"shared::cta", "shared::cluster"}) >= 0) return SHARED;
    int space = take_one_of({"global", "shared", "local", "const", "param"});
    return space < 0 ? GENERIC : Space(space);
}

static void take_hints(Statement &s) {
    while (s.take_one_of({"ca", "cg", "cs", "lu", "cv", "wb", "wt", "volatile", "relaxed", "cta", "gpu", "sys",
                          "L1::no_allocate", "L1::evict_first", "L1::evict_last", "L2::64B", "L2::128B", "L2::256B"}) >=
           0) {
    }
}

// `mode` is the number of elements.
static Execute transfer(Statement &s, Execute action) {
    s.space = s.take_space();
    take_hints(s);
    s.mode = 1 << (1 + s.take_one_of({"v2", "v4", "v8"}));
    s.type = s.take_type();
    return s.with(s.mode + 2, action);
}

template <Access ACCESS>
static void load(Thread &t) {
    unsigned count = t.now->mode, size = t.now->type.bytes();
    const uint8_t *bytes = reach(t, t.now->space, count, count * size, count * size, ACCESS);
    for (unsigned element = 0; element < count; element++) {
        uint64_t value = 0;
        memcpy(&value, bytes + element * size, size);
        t[element] = t.now->type.extend(value);
    }
}

static void store(Thread &t) {
    unsigned count = t.now->mode, size = t.now->type.bytes();
    uint8_t stored[64];
    for (unsigned element = 0; element < count; element++) memcpy(stored + element * size, &t[2 + element], size);
    memcpy(reach(t, t.now->space, 0, count * size, count * size, WRITE, stored), stored, count * size);
}

template <unsigned RESULTS>
static Execute atomic(Statement &s) {
    s.space = s.take_space();
    take_hints(s);
    s.mode = s.take_one_of({"add", "or", "and", "xor", "exch"});
    s.type = s.take_type();
    s.expect(s.mode <= 4 && !s.type.is_float());
    return s.with(RESULTS + 3, [](Thread &t) {
        unsigned size = t.now->type.bytes();
        uint8_t *bytes = reach(t, t.now->space, RESULTS, size, size, ATOMIC);
        uint64_t old = 0, given = t[RESULTS + 2];
        memcpy(&old, bytes, size);
        uint64_t updated[] = {old + given, old | given, old & given, old ^ given, given};
        memcpy(bytes, &updated[t.now->mode], size);
        if (RESULTS) t[0] = old;
    });
}

static Execute convert_address(Statement &s) {
    s.mode = s.take("to");
    s.space = s.take_space();
    s.expect(s.take("u64") && s.space != GENERIC);
    return s.with(2, [](Thread &t) {
        uint64_t window = t.now->space << SPACE_SHIFT;
        t[0] = t.now->mode ? t[1] - window : t[1] + window;
    });
}

// Bytes past the source's size are zeros, and are not read.
static void begin_copy(Thread &t) {
    uint32_t size = t[4], source_size = t.now->count == 6 ? t[5] : size;
    bool size_is_allowed = size == 16 || (!t.now->mode && (size == 4 || size == 8));
    if (!size_is_allowed || source_size > size) t.fault(Fault::LAUNCH_FAILED, "cp.async cannot copy that many bytes");
    Block &block = *t.block;
    PendingCopy copy{
        t.committed_groups, uint32_t(reach(t, SHARED, 0, size, size, WRITE) - block.shared.data()), size, {}};
    if (source_size) memcpy(copy.bytes, reach(t, GLOBAL, 2, source_size, size, READ), source_size);
    for (uint32_t at = copy.offset; at < copy.offset + size; at++) block.history[at].awaited_since = block.phase;
    t.copies.push_back(copy);
}

// A copy lands as late as it may: in its own thread's wait, so that the others still need a barrier.
static void await_copies(Thread &t, uint32_t groups_to_leave) {
    Block &block = *t.block;
    auto copy = t.copies.begin();
    for (; copy != t.copies.end() && copy->group + groups_to_leave < t.committed_groups; copy++) {
        for (uint32_t at = copy->offset; at < copy->offset + copy->size; at++) block.history[at].awaited_since = 0;
        check_for_races(t, SHARED, block.history.data(), copy->offset, copy->size, WRITE);
        memcpy(&block.shared[copy->offset], copy->bytes, copy->size);
    }
    t.copies.erase(t.copies.begin(), copy);
}

static Execute asynchronous_copy(Statement &s) {
    s.expect(s.take("async"));
    if (s.take("bulk")) return bulk_copy(s);
    if (s.take("commit_group")) return s.with(0, [](Thread &t) { t.committed_groups++; });
    if (s.take("wait_group")) return s.with(1, [](Thread &t) { await_copies(t, t[0]); });
    if (s.take("wait_all"))
        return s.with(0, [](Thread &t) {
            t.committed_groups++;
            await_copies(t, 0);
        });
    s.mode = s.take("cg");
    take_hints(s);
    s.expect(s.take("global") && s.take_space() == SHARED && (s.count == 5 || s.count == 6));
    return begin_copy;
}

static Opcodes memory_opcodes(Opcodes::ANY, {
    {"ld", [](Statement &s) { return transfer(s, s.take("nc") ? load<READ_CONSTANT> : load<READ>); }},
    {"st", [](Statement &s) { return transfer(s, store); }},
    {"atom", atomic<1>},
    {"red", atomic<0>},
    {"cvta", convert_address},
    {"cp", asynchronous_copy},
    {"prefetch", [](Statement &s) {
        s.take_space();
        s.take_one_of({"L1", "L2", "tensormap"});
        return s.with(2, [](Thread &) {});
    }},
});

}  // namespace ptx
