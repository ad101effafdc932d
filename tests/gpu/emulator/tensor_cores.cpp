// `ldmatrix`, `mma` and `wgmma`. Of every 8 by 8 block of a matrix, a lane holds two neighbours in the row `lane / 4`.
#include <math.h>

#include <algorithm>

#include "machine.h"

namespace ptx {

constexpr unsigned TERMS = 16;

// A row of the left matrix, or a column of the right.
struct Line {
    static constexpr int NO_EXPONENT = -1000;
    double values[TERMS];
    int exponents[TERMS];

    void set_pair(unsigned term, Type type, uint32_t pair) {
        set(term, type, pair & 0xFFFF);
        set(term + 1, type, pair >> 16);
    }

    void set(unsigned term, Type type, uint16_t bits) {
        values[term] = decode(type, bits);
        int field = type.kind == Type::BFLOAT ? bits >> 7 & 255 : bits >> 10 & 31;
        exponents[term] = values[term] ? std::max(field, 1) - (type.kind == Type::BFLOAT ? 127 : 15) : NO_EXPONENT;
    }
};

// Tensor cores do not round as IEEE 754 does. Exact products and the total are aligned to the largest exponent and cut
// short, and their sum is cut again. Ampere and Ada keep 24 fractional bits of 8 terms, and later ones 25 bits of 16.
// See Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor Cores", and Xie and others, "MMA-Sim".
static uint32_t add_terms(uint32_t total, const Line &a, const Line &b, int capability) {
    const unsigned at_once = capability < 90 ? 8 : 16, kept_bits = capability < 90 ? 24 : 25;
    for (unsigned first = 0; first < TERMS; first += at_once) {
        double before = decode({Type::FLOAT, 32}, total), plain = before;
        int largest = std::max<int>(total >> 23 & 255, 1) - 127;
        for (unsigned term = first; term < first + at_once; term++) {
            plain += a.values[term] * b.values[term];
            largest = std::max(largest, a.exponents[term] + b.exponents[term]);
        }
        if (isfinite(plain)) {
            double scale = ldexp(1, int(kept_bits) - largest);
            int64_t sum = before * scale;
            for (unsigned term = first; term < first + at_once; term++)
                sum += int64_t(a.values[term] * b.values[term] * scale);
            plain = sum / scale;
        }
        float nearest = plain;
        memcpy(&total, &nearest, 4);
        total = isnan(plain) ? 0x7FFFFFFF : total - (fabs(nearest) > fabs(plain) && fabs(plain) < 0x1p128);
    }
    return total;
}

static uint64_t &operand_of(Thread &t, unsigned operand) { return t.registers[t.now->every_slot[operand]]; }

// Four registers hold the blocks of a 16 by 16 matrix, column by column.
static void read_left(Thread *warp, unsigned first, Line *rows) {
    for (unsigned lane = 0; lane < WARP; lane++)
        for (unsigned part = 0; part < 4; part++)
            rows[part % 2 * 8 + lane / 4].set_pair(part / 2 * 8 + lane % 4 * 2, warp->now->source,
                                                   operand_of(warp[lane], first + part));
}

static uint32_t updated_total(Thread &t, unsigned place, uint32_t total, const Line *rows, const Line *columns) {
    unsigned lane = t.number % WARP, block = place / 2;
    return add_terms(total, rows[block % 2 * 8 + lane / 4], columns[block / 2 * 8 + lane % 4 * 2 + place % 2],
                     t.block->launch.capability);
}

static void load_matrices(Thread *warp, uint32_t members) {
    require_whole_warp(warp, members);
    unsigned count = warp->now->count - 2;
    uint16_t rows[WARP][8];
    for (unsigned lane = 0; lane < 8 * count; lane++) {
        Thread &t = warp[lane];
        memcpy(rows[lane], reach_at(t, t.now->space, t[count] + t[count + 1], 16, 16, READ), 16);
    }
    for (unsigned lane = 0; lane < WARP; lane++)
        for (unsigned matrix = 0; matrix < count; matrix++) {
            auto element = [&](unsigned column) -> uint32_t {
                return warp->now->mode ? rows[8 * matrix + column][lane / 4] : rows[8 * matrix + lane / 4][column];
            };
            warp[lane][matrix] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
        }
}

static Execute ldmatrix(Statement &s) {
    s.space = s.take_space();
    s.mode = s.take("trans");
    int size = s.take_one_of({"x1", "x2", "x4"});
    s.expect(s.take("sync") && s.take("aligned") && s.take("m8n8") && s.take("b16") && size >= 0);
    return s.with(2 + (1 << size), [](Thread &t) { meet_warp(t, ~0u, load_matrices); });
}

static void multiply_in_warp(Thread *warp, uint32_t members) {
    require_whole_warp(warp, members);
    Line rows[16], columns[8];
    read_left(warp, 4, rows);
    for (unsigned lane = 0; lane < WARP; lane++)
        for (unsigned part = 0; part < 2; part++)
            columns[lane / 4].set_pair(part * 8 + lane % 4 * 2, warp->now->source, warp[lane][8 + part]);
    for (Thread *t = warp; t < warp + WARP; t++) {
        uint32_t totals[4];
        for (unsigned place = 0; place < 4; place++)
            totals[place] = updated_total(*t, place, (*t)[10 + place], rows, columns);
        for (unsigned place = 0; place < 4; place++) (*t)[place] = totals[place];
    }
}

static void take_factor_types(Statement &s) {
    s.expect(s.take("f32"));
    s.source = s.take_type();
    s.expect(s.source.is_float() && s.source.bytes() == 2 && s.take(s.source.kind == Type::BFLOAT ? "bf16" : "f16"));
}

static Execute mma(Statement &s) {
    s.needs(80);
    s.expect(s.take("sync") && s.take("aligned") && s.take("m16n8k16") && s.take("f32"));
    take_factor_types(s);
    s.expect(s.modifiers == std::vector<std::string>{"row", "col"} && s.widths == std::vector<unsigned>{4, 4, 2, 4});
    s.modifiers.clear();
    return [](Thread &t) { meet_warp(t, ~0u, multiply_in_warp); };
}

// The address of a 16-byte chunk: `along` it run the terms, or the lines if it is transposed.
static uint32_t described_chunk(uint64_t descriptor, bool is_transposed, unsigned along, unsigned across) {
    uint32_t start = (descriptor & 0x3FFF) << 4, leading = (descriptor >> 16 & 0x3FFF) << 4;
    uint32_t stride = (descriptor >> 32 & 0x3FFF) << 4, chunks = descriptor >> 62 ? 16 >> (descriptor >> 62) : 1;
    if (is_transposed && chunks == 1) std::swap(leading, stride);
    uint32_t offset = (across % 8 * chunks + along % chunks) * 16 + across / 8 * stride + along / chunks * leading;
    return swizzled(start + offset, 16 * chunks);
}

static void require_fenced(Thread &t, uint32_t at) {
    Block &block = *t.block;
    uint32_t fence = block.exposure[at].fence;
    if (fence != Exposure::NEEDS_NONE && !is_fenced(block.history[at].write, fence, t))
        t.fault(Fault::LAUNCH_FAILED, "no proxy fence orders the write of shared byte " + std::to_string(at));
}

static void read_described(Thread *warp, unsigned operand, bool is_transposed, unsigned first_line, unsigned count,
                           Line *lines) {
    Block &block = *warp->block;
    uint64_t descriptor = operand_of(*warp, operand);
    if (descriptor & ~0xC000'3FFF'3FFF'3FFFull)
        warp->fault(Fault::LAUNCH_FAILED, "a descriptor has a base offset, or bits between its fields");
    for (Thread *t = warp; t < warp + WARP; t++) t->follow_group(operand_of(*t, operand));
    for (unsigned number = 0; number < 2 * count; number++) {
        unsigned line = is_transposed ? number / TERMS * 8 : number / 2;
        unsigned term = is_transposed ? number % TERMS : number % 2 * 8;
        uint32_t address = is_transposed ? described_chunk(descriptor, true, (first_line + line) / 8, term)
                                         : described_chunk(descriptor, false, term / 8, first_line + line);
        uint16_t chunk[8];
        memcpy(chunk, reach_at(*warp, SHARED, address, 16, 16, READ_ASYNCHRONOUS), 16);
        for (unsigned step = 0; step < 8; step++)
            lines[line + is_transposed * step].set(term + !is_transposed * step, warp->now->source, chunk[step]);
        uint32_t offset = warp->products.pending.back().chunks.emplace_back(address - FIRST_ADDRESS);
        for (uint32_t at = offset; at < offset + 16; at++) {
            require_fenced(*warp, at);
            block.exposure[at].readers++;
        }
    }
}

// Until the wait, a total's register holds a NaN, with a ticket in its upper half. A `mov` copies the ticket, as if
// ptxas had given both names one register, and the next `wgmma` takes it. Any other use gets the NaN.
constexpr uint64_t TICKET = 0xA5000000'7FD1CE75, TICKET_NUMBER = 0xFFFFFF;

// Its place among the thread's totals in flight, or a number past them all.
static uint32_t ticket_of(const Products &products, uint64_t value) {
    if ((value & ~(TICKET_NUMBER << 32)) != TICKET) return ~0u;
    return ((value >> 32) - products.delivered_totals) & TICKET_NUMBER;
}

// `mode` is the number of each thread's totals. Then come the two operands, three scales, and the transpositions.
static void multiply_in_group(Thread *warp, uint32_t members) {
    require_whole_warp(warp, members);
    const Instruction &now = *warp->now;
    unsigned totals = now.mode;
    bool is_in_registers = now.count == totals + 9;
    unsigned right = totals + (is_in_registers ? 4 : 1);
    if (!warp->products.fenced) warp->fault(Fault::LAUNCH_FAILED, "no wgmma.fence comes before the first wgmma");
    if (operand_of(*warp, right + 2) != 1 || operand_of(*warp, right + 3) != 1)
        warp->fault(Fault::LAUNCH_FAILED, "the emulator negates no operand");
    for (Thread *t = warp; t < warp + WARP; t++) t->products.pending.push_back({t->products.committed_groups, totals});
    Line rows[16], columns[256];
    if (is_in_registers) read_left(warp, totals, rows);
    else read_described(warp, totals, operand_of(*warp, right + 4), warp->number % GROUP / WARP * 16, 16, rows);
    read_described(warp, right, operand_of(*warp, now.count - 1), 0, 2 * totals, columns);
    for (Thread *t = warp; t < warp + WARP; t++) {
        Products &products = t->products;
        for (unsigned operand = totals; is_in_registers && operand < right; operand++)
            products.pending.back().operands.emplace_back(now.every_slot[operand], operand_of(*t, operand));
        bool adds = operand_of(*t, right + 1) & 1;
        for (unsigned place = 0; place < totals; place++) {
            uint64_t &held = operand_of(*t, place), number = products.delivered_totals + products.totals.size();
            uint32_t ticket = ticket_of(products, held);
            uint32_t total = !adds ? 0 : ticket < products.totals.size() ? products.totals[ticket] : held;
            products.totals.push_back(updated_total(*t, place, total, rows, columns));
            held = TICKET | (number & TICKET_NUMBER) << 32;
        }
    }
}

static void finish_products(Thread &t, uint32_t groups_to_leave) {
    Block &block = *t.block;
    Products &products = t.products;
    uint32_t finished = 0;
    for (; !products.pending.empty(); products.pending.pop_front()) {
        const PendingProduct &product = products.pending.front();
        if (product.group + groups_to_leave >= products.committed_groups) break;
        finished += product.totals;
        for (auto [slot, value] : product.operands)
            if (uint32_t(t.registers[slot]) != value)
                t.fault(Fault::LAUNCH_FAILED, "a register was overwritten while a wgmma was reading it");
        for (uint32_t offset : product.chunks) {
            check_for_races(t, SHARED, block.history.data(), offset, 16, READ_ASYNCHRONOUS);
            for (uint32_t at = offset; at < offset + 16; at++) block.exposure[at].readers--;
        }
    }
    for (size_t slot = finished ? block.code.registers.size() : 0; slot--;)
        if (uint32_t ticket = ticket_of(products, t.registers[slot]); ticket < finished)
            t.registers[slot] = products.totals[ticket];
    products.totals.erase(products.totals.begin(), products.totals.begin() + finished);
    products.delivered_totals += finished;
}

static void await_products(Thread *warp, uint32_t members) {
    require_whole_warp(warp, members);
    for (Thread *t = warp; t < warp + WARP; t++) finish_products(*t, (*t)[0]);
    order_memory(warp, members);
}

static Execute wgmma(Statement &s) {
    s.needs(90, true);
    s.expect(s.take("sync") && s.take("aligned"));
    if (s.take("fence")) return s.with(0, [](Thread &t) { t.follow_group(), t.products.fenced = true; });
    if (s.take("commit_group")) return s.with(0, [](Thread &t) { t.follow_group(), t.products.committed_groups++; });
    if (s.take("wait_group")) return s.with(1, [](Thread &t) { t.follow_group(), meet_warp(t, ~0u, await_products); });
    s.expect(s.take("mma_async") && s.widths.size() >= 7 && s.widths[0] % 4 == 0 && s.widths[0] <= 128);
    s.mode = s.widths[0];
    take_factor_types(s);
    s.expect(s.take(("m64n" + std::to_string(2 * s.mode) + "k16").c_str()));
    return s.with(s.mode + (s.widths[1] == 4 ? 9 : 7), [](Thread &t) { meet_warp(t, ~0u, multiply_in_group); });
}

static Opcodes tensor_core_opcodes(Opcodes::ANY, {{"ldmatrix", ldmatrix}, {"mma", mma}, {"wgmma", wgmma}});

}  // namespace ptx
