// Mbarriers, the bulk copies that report to them, and the fences between ordinary and asynchronous accesses.
#include <algorithm>

#include "machine.h"

namespace ptx {

constexpr int64_t MOST_COUNTED = (1 << 20) - 1;

// Its eight bytes count as read at each use, so that a use must be ordered after `init` and nothing may overwrite it.
static Mbarrier &mbarrier_at(Thread &t, unsigned operand) {
    uint8_t *bytes = reach_at(t, t.now->space, t[operand] + t[operand + 1], 8, 8, READ);
    auto found = t.block->mbarriers.find(bytes - t.block->shared.data());
    if (found == t.block->mbarriers.end() || memcmp(bytes, "mbarrier", 8))
        t.fault(Fault::LAUNCH_FAILED, "no mbarrier is initialised here");
    return found->second;
}

static void initialize(Thread &t) {
    Block &block = *t.block;
    uint32_t count = t[2];
    if (count < 1 || count > MOST_COUNTED) t.fault(Fault::LAUNCH_FAILED, "an mbarrier cannot count that many");
    uint8_t *bytes = reach_at(t, t.now->space, t[0] + t[1], 8, 8, WRITE);
    memcpy(bytes, "mbarrier", 8);
    uint32_t number = block.threads.size() + block.mbarriers.size();
    if (!block.mbarriers.emplace(bytes - block.shared.data(), Mbarrier{number, count, count}).second)
        t.fault(Fault::LAUNCH_FAILED, "the mbarrier is initialised already");
}

static void settle(Block &block, Mbarrier &barrier) {
    block.events++;
    if (barrier.missing || barrier.awaited_bytes) return;
    barrier.phase++;
    barrier.missing = barrier.expected;
    barrier.outcome = barrier.meeting.conclusion();
    barrier.last_answer = nullptr;
}

// `mode` says whether the last operand is a number of bytes to expect, or of arrivals.
static void arrive(Thread &t) {
    Mbarrier &barrier = mbarrier_at(t, 1);
    uint32_t given = t.now->count == 4 ? t[3] : 1, arrivals = t.now->mode ? 1 : given;
    if (t.now->mode) barrier.awaited_bytes += given;
    if (arrivals > barrier.missing || barrier.awaited_bytes > MOST_COUNTED)
        t.fault(Fault::LAUNCH_FAILED, "the mbarrier's phase has no room for this arrival");
    barrier.missing -= arrivals;
    barrier.meeting.hear(t);
    settle(*t.block, barrier);
}

static void land(Block &block, Mbarrier &barrier) {
    const BulkCopy &copy = barrier.copies.front();
    for (uint32_t at = copy.offset; at < copy.offset + copy.bytes.size(); at++) {
        block.history[at] = {{block.phase, barrier.landed, barrier.number}};
        block.exposure[at].fence = Exposure::NEEDS_NONE;
    }
    memcpy(&block.shared[copy.offset], copy.bytes.data(), copy.bytes.size());
    barrier.meeting.learn(barrier.number, ++barrier.landed);
    barrier.awaited_bytes -= copy.bytes.size();
    barrier.copies.pop_front();
    settle(block, barrier);
}

static void acquire(Thread &t, Mbarrier &barrier) {
    if (!barrier.outcome) return;
    if (!barrier.last_answer || barrier.last_asker != t.knowledge) {
        Meeting both{*barrier.outcome};
        for (size_t other = t.knowledge ? t.knowledge->size() : 0; other--;) both.learn(other, (*t.knowledge)[other]);
        barrier.last_asker = t.knowledge;
        barrier.last_answer = both.conclusion();
    }
    t.knowledge = barrier.last_answer;
}

// Copies land only when a thread cannot go on without them. The first poll of a phase that is not over fails, as one
// may on a GPU, and the next blocks: so a loop around it is tested, and a deadlock is seen.
static void try_wait(Thread &t) {
    Mbarrier &barrier = mbarrier_at(t, 1);
    auto is_over = [&] { return (barrier.phase ^ t[3]) & 1; };
    if (uint32_t(t[3]) > 1) t.fault(Fault::LAUNCH_FAILED, "a parity is 0 or 1");
    while (t.polled_in_vain && !is_over() && !barrier.copies.empty()) land(*t.block, barrier);
    if (t.polled_in_vain && !is_over()) return t.retry();
    t[0] = is_over();
    t.polled_in_vain = !is_over();
    if (is_over()) acquire(t, barrier);
}

static Execute mbarrier(Statement &s) {
    s.needs(90);
    s.space = s.take_space();
    s.expect(s.take("b64"));
    s.take("cta");
    if (s.take("init")) return s.with(3, initialize);
    if (s.take("try_wait")) {
        s.take("acquire");
        s.expect(s.take("parity") && (s.count == 4 || s.count == 5));
        return try_wait;
    }
    s.take("release");
    s.mode = s.take("expect_tx");
    s.expect(s.take("arrive") && (s.count == 4 || (s.count == 3 && !s.mode)));
    return arrive;
}

static TensorMap tensor_map(Thread &t) {
    TensorMap map;
    memcpy(&map, reach_at(t, GENERIC, t[2] + t[3], 128, 64, READ), sizeof map);
    if (map.seal != TensorMap::SEAL || map.rank != t.now->mode)
        t.fault(Fault::LAUNCH_FAILED, "this is no tensor map of that rank");
    if (map.swizzle_bytes && map.box[0] * map.element_bytes != map.swizzle_bytes)
        t.fault(Fault::LAUNCH_FAILED, "the emulator knows only boxes as wide as their swizzle");
    return map;
}

// Whether the toucher has passed its proxy fence of this number, and `thread` knows that.
bool is_fenced(const Touch &touch, uint32_t fence, const Thread &thread) {
    if (touch.phase < thread.block->first_phase) return true;
    const std::vector<Touch> &fences = thread.block->threads[touch.thread].proxy_fences;
    return fence < fences.size() && comes_before(fences[fence], thread, SHARED);
}

// The box goes to shared memory in 16-byte chunks, row after row. What lies outside the tensor is zeros.
static void begin_bulk_copy(Thread &t) {
    Block &block = *t.block;
    TensorMap map = tensor_map(t);
    uint32_t size = map.element_bytes, address = t[0] + t[1];
    for (int axis = 0; axis < map.rank; axis++) size *= map.box[axis];
    if (t[4] * map.element_bytes % 16) t.fault(Fault::MISALIGNED_ADDRESS, "a box starts off a multiple of 16 bytes");
    uint8_t *target = reach_at(t, SHARED, address, size, 128, WRITE);
    BulkCopy copy{uint32_t(target - block.shared.data()), std::vector<uint8_t>(size)};
    for (uint32_t at = 0; at < size; at += 16) {
        uint64_t source = map.address, rest = at / map.element_bytes, present = 16;
        for (int axis = 0; axis < map.rank; rest /= map.box[axis++]) {
            uint64_t index = int64_t(int32_t(t[4 + axis])) + rest % map.box[axis];
            source += index * map.strides[axis];
            if (index >= map.extents[axis]) present = 0;
            else if (axis == 0) present = std::min(present, (map.extents[0] - index) * map.element_bytes);
        }
        uint32_t place = swizzled(address + at, std::max<uint32_t>(map.swizzle_bytes, 16)) - address;
        if (present) memcpy(&copy.bytes[place], reach_at(t, GLOBAL, source, present, 16, READ), present);
    }
    for (uint32_t at = copy.offset; at < copy.offset + size; at++) {
        if (!is_fenced(block.exposure[at].load, block.exposure[at].load_fence, t))
            t.fault(Fault::LAUNCH_FAILED, "no proxy fence orders the read of shared byte " + std::to_string(at));
        block.history[at].awaited_since = block.phase;
    }
    mbarrier_at(t, 4 + map.rank).copies.push_back(std::move(copy));
    block.events++;
}

// `mode` is the rank.
Execute bulk_copy(Statement &s) {
    s.needs(90);
    s.take("tile");
    s.mode = 1 + s.take_one_of({"1d", "2d", "3d", "4d", "5d"});
    s.expect(s.take("tensor") && s.mode && s.take("global") && s.take("mbarrier::complete_tx::bytes"));
    s.expect((s.space = s.take_space()) == SHARED);
    return s.with(6 + s.mode + s.take("L2::cache_hint"), begin_bulk_copy);
}

static Execute fence(Statement &s) {
    s.needs(90);
    if (s.take("mbarrier_init")) {
        s.expect(s.take("release") && s.take("cluster"));
        return s.with(0, [](Thread &) {});
    }
    s.take("shared::cta");
    s.expect(s.take("proxy") && s.take("async"));
    return s.with(0, [](Thread &t) { t.proxy_fences.push_back(t.touch()); });
}

static Opcodes bulk_opcodes(Opcodes::ANY, {{"mbarrier", mbarrier}, {"fence", fence}});

}  // namespace ptx
