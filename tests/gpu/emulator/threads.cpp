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

void meet_warp(Thread &thread, uint32_t members, Collective collective) {
    if (!(members >> thread.number % WARP & 1))
        thread.fault(Fault::LAUNCH_FAILED, "the lane is not in its own member mask");
    thread.state = Thread::AT_WARP;
    thread.members = members;
    thread.collective = collective;
}

void require_whole_warp(Thread *warp, uint32_t members) {
    if (members != ~0u)
        warp[__builtin_ctz(members)].fault(Fault::LAUNCH_FAILED, "a divergent warp: all 32 lanes must come here");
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

static Execute elect(Statement &s) {
    s.needs(90);
    s.expect(s.take("sync"));
    return s.with(3, [](Thread &t) {
        meet_warp(t, t[2], [](Thread *warp, uint32_t members) {
            int leader = __builtin_ctz(members);
            for_lanes(members, [&](int lane) { warp[lane][0] = leader, warp[lane][1] = lane == leader; });
        });
    });
}

void Meeting::learn(unsigned thread, uint32_t epochs) {
    if (clock.size() <= thread) clock.resize(thread + 1);
    clock[thread] = std::max(clock[thread], epochs);
}

void Meeting::hear(Thread &thread) {
    if (thread.knowledge && thread.knowledge != last_heard)
        for (size_t other = thread.knowledge->size(); other--;) learn(other, (*thread.knowledge)[other]);
    last_heard = thread.knowledge;
    learn(thread.number, ++thread.epoch);
}

void order_memory(Thread *warp, uint32_t members) {
    Meeting meeting;
    for_lanes(members, [&](int lane) { meeting.hear(warp[lane]); });
    Knowledge knowledge = meeting.conclusion();
    for_lanes(members, [&](int lane) { warp[lane].knowledge = knowledge; });
}

// `mode` says whether the warp waits, or only arrives.
static void reach_named_barrier(Thread *warp, uint32_t members) {
    require_whole_warp(warp, members);
    Block &block = *warp->block;
    uint32_t name = (*warp)[0], expected = (*warp)[1];
    NamedBarrier &barrier = block.barriers[name];
    if (name > 15 || expected % WARP || (barrier.arrived && barrier.expected != expected))
        warp->fault(Fault::LAUNCH_FAILED, "a barrier needs a name below 16, and one count of whole warps");
    barrier.expected = expected;
    for (Thread *lane = warp; lane < warp + WARP; lane++) {
        barrier.meeting.hear(*lane);
        if (warp->now->mode) barrier.waiting.emplace_back(lane)->state = Thread::AT_NAMED_BARRIER;
    }
    if ((barrier.arrived += WARP) != expected) return;
    Knowledge knowledge = barrier.meeting.conclusion();
    for (Thread *thread : barrier.waiting) thread->knowledge = knowledge, thread->state = Thread::RUNNING;
    barrier = {};
    block.events++;
}

static Execute barrier(Statement &s) {
    s.take("cta");
    s.take("aligned");
    s.mode = s.take("sync");
    s.expect(s.mode || (s.take("arrive") && s.count == 2));
    if (s.count == 2) return [](Thread &t) { meet_warp(t, ~0u, reach_named_barrier); };
    if (s.take("warp")) return s.with(1, [](Thread &t) { meet_warp(t, t[0], order_memory); });
    return s.with(1, [](Thread &t) { t.state = Thread::AT_BARRIER; });
}

static Execute set_register_count(Statement &s) {
    s.needs(90, true);
    s.mode = s.take("inc");
    s.expect((s.mode || s.take("dec")) && s.take("sync") && s.take("aligned") && s.take("u32"));
    return s.with(1, [](Thread &t) {
        int wanted = t[0], more = wanted - t.register_count;
        if (wanted % 8 || wanted < 24 || wanted > 256 || (t.now->mode ? more < 0 : more > 0))
            t.fault(Fault::LAUNCH_FAILED, "a thread cannot go there from " + std::to_string(t.register_count));
        if (more > int(t.block->spare_registers)) return t.retry();
        t.block->spare_registers -= more;
        t.block->events++;
        t.register_count = wanted;
        t.follow_group();
    });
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
    {"elect", elect},
    {"setmaxnreg", set_register_count},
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
    for_lanes(present, [&](int lane) { warp[lane].state = Thread::RUNNING; });
    waiting.collective(warp, present);
    return true;
}

// Until each lane has exited or waits for another thread.
static void run_warp(Thread *warp, unsigned lanes) {
    for (unsigned lane = 0; lane < lanes; lane++)
        if (warp[lane].state == Thread::RETRYING) warp[lane].state = Thread::RUNNING;
    for (bool moved = true; moved;) {
        moved = false;
        for (unsigned lane = 0; lane < lanes; lane++) advance(warp[lane]);
        for (unsigned lane = 0; lane < lanes; lane++)
            moved |= warp[lane].state == Thread::AT_WARP && gather(warp, lanes, warp[lane]);
    }
}

static Thread *first_in(Block &block, Thread::State state) {
    auto found = std::find_if(block.threads.begin(), block.threads.end(), [&](Thread &t) { return t.state == state; });
    return found == block.threads.end() ? nullptr : &*found;
}

// Until each thread has exited or is at the whole block's barrier.
static void run_phase(Block &block) {
    uint64_t events;
    do {
        events = block.events;
        for (size_t first = 0; first < block.threads.size(); first += WARP)
            run_warp(&block.threads[first], std::min<size_t>(WARP, block.threads.size() - first));
    } while (block.events != events);
    for (auto [state, why] : {std::pair{Thread::RETRYING, "a deadlock: what this waits for never comes"},
                              {Thread::AT_WARP, "a divergent warp: lanes in the member mask never come here"},
                              {Thread::AT_NAMED_BARRIER, "a deadlock: too few threads come to this barrier"}})
        if (Thread *stuck = first_in(block, state)) stuck->fault(Fault::LAUNCH_FAILED, why);
}

static void require_finished(Block &block) {
    for (Thread &thread : block.threads) {
        size_t first = thread.number / GROUP * GROUP;
        if (!thread.products.pending.empty()) thread.fault(Fault::LAUNCH_FAILED, "nothing has waited for a wgmma");
        if (thread.group_path != (first + GROUP <= block.threads.size() ? block.threads[first].group_path : 0))
            thread.fault(Fault::LAUNCH_FAILED, "a divergent group: four warps did not act as one");
    }
    for (auto &[address, barrier] : block.mbarriers)
        if (!barrier.copies.empty()) block.threads[0].fault(Fault::LAUNCH_FAILED, "nothing has waited for a bulk copy");
}

static void run_block(Block &block) {
    block.first_phase = ++block.phase;
    std::fill(block.shared.begin(), block.shared.end(), POISON);
    block.mbarriers.clear();
    block.barriers.clear();
    block.spare_registers = 0;
    for (;; block.phase++) {
        run_phase(block);
        Thread *waiting = first_in(block, Thread::AT_BARRIER);
        if (!waiting) return require_finished(block);
        for (Thread &thread : block.threads) {
            if (thread.now != waiting->now)
                waiting->fault(Fault::LAUNCH_FAILED,
                               "a divergent barrier: thread " + std::to_string(thread.number) + " never comes here");
            thread.state = Thread::RUNNING;
        }
    }
}

// Where a kernel moves registers between warps, ptxas starts it with as many as its launch bounds allow.
static uint32_t starting_registers(const Kernel &kernel) {
    Extent required = kernel.required_block;
    uint32_t threads = required[0] ? required[0] * required[1] * required[2] : kernel.most_threads;
    if (threads == 1024 && kernel.most_registers < 255) return kernel.most_registers;
    return std::min(kernel.most_registers, 65536 / (threads * kernel.least_blocks)) / 8 * 8;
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
    block.exposure.resize(shared_bytes);
    std::vector<Thread> &threads = block.threads;
    threads.resize(launch.block[0] * launch.block[1] * launch.block[2]);
    std::vector<uint64_t> registers(threads.size() * slots), initial = code.registers;
    try {
        for (uint64_t number = 0; number < uint64_t(launch.grid[0]) * launch.grid[1] * launch.grid[2]; number++) {
            set_position(initial.data(), CTAID, NCTAID, number, launch.grid);
            for (uint16_t index = 0; index < threads.size(); index++) {
                Thread &thread = threads[index];
                thread = {&block, &registers[index * slots], nullptr, code.instructions.data(), Thread::RUNNING, index};
                thread.register_count = starting_registers(kernel);
                thread.local.assign(kernel.local_bytes, POISON);
                std::copy(initial.begin(), initial.end(), thread.registers);
                set_position(thread.registers, TID, NTID, index, launch.block);
                thread.registers[LANE] = index % WARP;
            }
            run_block(block);
        }
    } catch (const Fault &fault) {
        throw Fault{fault.cause, kernel.name + ": " + fault.message};
    }
    return block.executed;
}

}  // namespace ptx
