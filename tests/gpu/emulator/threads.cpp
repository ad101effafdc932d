// Running a grid: branches, barriers, and the instructions in which a warp's lanes meet.
#include <algorithm>

#include "machine.h"

namespace ptx {

void Thread::fault(Fault::Cause cause, const std::string &what) const {
    auto place = [&](unsigned first) {
        return "(" + std::to_string(registers[first]) + ", " + std::to_string(registers[first + 1]) + ", " +
               std::to_string(registers[first + 2]) + ")";
    };
    throw Fault{cause, what + ", in thread " + place(TID) + " of block " + place(CTAID) + " at line " +
                           std::to_string(now->line + 1) + " of the PTX: " + (*block->code.lines)[now->line]};
}

static void meet_warp(Thread &thread, uint32_t members, Collective collective) {
    if (!(members >> thread.number % WARP & 1))
        thread.fault(Fault::LAUNCH_FAILED, "the lane is not in its own member mask");
    thread.state = Thread::AT_WARP;
    thread.members = members;
    thread.collective = collective;
}

template <class Visit>
static void for_lanes(uint32_t members, Visit visit) {
    for (; members; members &= members - 1) visit(__builtin_ctz(members));
}

static void exchange(Thread *warp, uint32_t members) {
    enum { UPWARD, DOWNWARD, BUTTERFLY, INDEXED };
    uint64_t offered[WARP];
    for_lanes(members, [&](int lane) { offered[lane] = warp[lane][warp[lane].now->count - 4]; });
    for_lanes(members, [&](int lane) {
        Thread &t = warp[lane];
        int count = t.now->count, mode = t.now->mode;
        int distance = t[count - 3] & 31, clamp = t[count - 2] & 31, segment = t[count - 2] >> 8 & 31;
        int first = lane & segment, limit = first | (clamp & ~segment);
        int sources[] = {lane - distance, lane + distance, lane ^ distance, first | (distance & ~segment)};
        bool in_range = mode == UPWARD ? sources[mode] >= limit : sources[mode] <= limit;
        int source = in_range ? sources[mode] : lane;
        if (!(members >> source & 1))
            t.fault(Fault::LAUNCH_FAILED, "a shuffle reads lane " + std::to_string(source) + ", which is absent");
        t[0] = offered[source];
        if (count == 6) t[1] = in_range;
    });
}

static Execute shuffle(Statement &s) {
    s.mode = s.take_one_of({"up", "down", "bfly", "idx"});
    s.expect(s.take("sync") && s.take("b32") && s.mode <= 3 && s.widths.size() == 5);
    return [](Thread &t) { meet_warp(t, t[t.now->count - 1], exchange); };
}

static void order_memory(Thread *warp, uint32_t members) {
    uint16_t latest = 0;
    for_lanes(members, [&](int lane) { latest = std::max(latest, warp[lane].warp_phase); });
    for_lanes(members, [&](int lane) { warp[lane].warp_phase = latest + 1; });
}

static Execute barrier(Statement &s) {
    s.take("cta");
    s.take("aligned");
    s.expect(s.take("sync"));
    if (s.take("warp")) return s.with(1, [](Thread &t) { meet_warp(t, t[0], order_memory); });
    return s.with(1, [](Thread &t) { t.state = Thread::AT_BARRIER; });
}

static Execute leave(Statement &s) {
    return s.with(0, [](Thread &t) { t.state = Thread::EXITED; });
}

static Opcodes control_opcodes(Opcodes::ANY, {
    {"bra", [](Statement &s) {
        s.take("uni");
        return s.with(1, [](Thread &t) { t.next = &t.block->code.instructions[t[0]]; });
    }},
    {"trap", [](Statement &s) { return s.with(0, [](Thread &t) { t.fault(Fault::LAUNCH_FAILED, "a trap"); }); }},
    {"ret", leave},
    {"exit", leave},
    {"bar", barrier},
    {"barrier", barrier},
    {"shfl", shuffle},
});

static void advance(Thread &thread) {
    uint64_t executed = 0;
    for (; thread.state == Thread::RUNNING; executed++) {
        const Instruction &now = *(thread.now = thread.next++);
        if ((thread.registers[now.guard] & 1) == now.guard_value) now.execute(thread);
    }
    thread.block->executed += executed;
}

// Runs the collective that `waiting` is at, if all its members that have not exited are there too.
static bool gather(Thread *warp, unsigned lanes, const Thread &waiting) {
    uint32_t present = 0;
    for (unsigned lane = 0; lane < lanes; lane++) {
        const Thread &other = warp[lane];
        if (!(waiting.members >> lane & 1) || other.state == Thread::EXITED) continue;
        if (other.state != Thread::AT_WARP || other.now != waiting.now || other.members != waiting.members)
            return false;
        present |= 1u << lane;
    }
    waiting.collective(warp, present);
    for_lanes(present, [&](int lane) { warp[lane].state = Thread::RUNNING; });
    return true;
}

// Until each lane has exited or is at a barrier.
static void run_warp(Thread *warp, unsigned lanes) {
    for (bool moved = true; moved;) {
        moved = false;
        for (unsigned lane = 0; lane < lanes; lane++) advance(warp[lane]);
        for (unsigned lane = 0; lane < lanes; lane++)
            moved |= warp[lane].state == Thread::AT_WARP && gather(warp, lanes, warp[lane]);
    }
    for (unsigned lane = 0; lane < lanes; lane++)
        if (warp[lane].state == Thread::AT_WARP)
            warp[lane].fault(Fault::LAUNCH_FAILED, "a divergent warp: lanes in the member mask never come here");
}

static void run_block(Block &block, std::vector<Thread> &threads) {
    block.first_phase = ++block.phase;
    std::fill(block.shared.begin(), block.shared.end(), POISON);
    for (;; block.phase++) {
        for (size_t first = 0; first < threads.size(); first += WARP)
            run_warp(&threads[first], std::min<size_t>(WARP, threads.size() - first));
        auto waiting =
            std::find_if(threads.begin(), threads.end(), [](Thread &t) { return t.state == Thread::AT_BARRIER; });
        if (waiting == threads.end()) return;
        for (Thread &thread : threads) {
            if (thread.now != waiting->now)
                waiting->fault(Fault::LAUNCH_FAILED,
                               "a divergent barrier: thread " + std::to_string(thread.number) + " never comes here");
            thread.state = Thread::RUNNING;
            thread.warp_phase = 0;
        }
    }
}

static void set_position(uint64_t *registers, Slot position, Slot size, uint64_t number, Extent extent) {
    for (int axis = 0; axis < 3; number /= extent[axis++]) {
        registers[position + axis] = number % extent[axis];
        registers[size + axis] = extent[axis];
    }
}

uint64_t run(const Kernel &kernel, const Launch &launch, const std::vector<Span> &memory) {
    const Code &code = *kernel.code;
    size_t shared_bytes = kernel.static_shared_bytes + launch.dynamic_shared_bytes, slots = code.registers.size();
    Block block{code, launch, memory, std::vector<uint8_t>(shared_bytes), std::vector<History>(shared_bytes)};
    block.global_history.resize(memory.size());
    std::vector<Thread> threads(launch.block[0] * launch.block[1] * launch.block[2]);
    std::vector<uint64_t> registers(threads.size() * slots), initial = code.registers;
    try {
        for (uint64_t number = 0; number < uint64_t(launch.grid[0]) * launch.grid[1] * launch.grid[2]; number++) {
            set_position(initial.data(), CTAID, NCTAID, number, launch.grid);
            for (uint16_t index = 0; index < threads.size(); index++) {
                Thread &thread = threads[index];
                thread = {&block, &registers[index * slots], nullptr, code.instructions.data(), Thread::RUNNING, index};
                thread.local.assign(kernel.local_bytes, POISON);
                std::copy(initial.begin(), initial.end(), thread.registers);
                set_position(thread.registers, TID, NTID, index, launch.block);
                thread.registers[LANE] = index % WARP;
            }
            run_block(block, threads);
        }
    } catch (const Fault &fault) {
        throw Fault{fault.cause, kernel.name + ": " + fault.message};
    }
    return block.executed;
}

}  // namespace ptx
