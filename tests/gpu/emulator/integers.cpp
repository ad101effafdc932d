// Instructions on integers, predicates and plain bits.
#include <algorithm>

#include "machine.h"

namespace ptx {

using Wide = __int128;

static Wide number(Type type, uint64_t bits) {
    return type.kind == Type::SIGNED ? Wide(int64_t(type.extend(bits))) : Wide(type.extend(bits));
}

static Wide number(Thread &thread, unsigned operand) { return number(thread.now->type, thread[operand]); }

static Execute scalar(Statement &s, unsigned slots, Execute action) {
    s.type = s.take_type();
    s.expect(s.type.lanes == 1);
    return s.with(slots, action);
}

static Execute packed(Statement &s, Execute action) {
    s.type = s.take_type();
    return s.with(3, action);
}

enum Half { LOW, HIGH, WIDE };

static uint64_t product(Thread &t) {
    if (t.now->mode != HIGH) return t.integer(1) * t.integer(2);
    return (unsigned __int128)number(t, 1) * (unsigned __int128)number(t, 2) >> t.now->type.bits;
}

static Execute multiplication(Statement &s, unsigned slots, Execute action) {
    s.mode = s.take_one_of({"lo", "hi", "wide"});
    s.expect(s.mode <= WIDE);
    return scalar(s, slots, action);
}

template <bool GREATEST>
static Execute extreme(Statement &s) {
    s.mode = s.take("relu");
    return packed(s, [](Thread &t) {
        Type type = t.now->type;
        by_lane(t, [&](uint64_t a, uint64_t b, uint64_t) {
            uint64_t chosen = (number(type, a) > number(type, b)) == GREATEST ? a : b;
            return t.now->mode && number(type, chosen) < 0 ? 0 : chosen;
        });
    });
}

static Execute compare_integers(Statement &s) {
    // A bit each for less, equal and greater.
    int relation = s.take_one_of({"lt", "eq", "le", "gt", "ne", "ge"});
    s.expect(relation >= 0);
    s.mode = relation + 1;
    return scalar(s, 3, [](Thread &t) {
        Wide a = number(t, 1), b = number(t, 2);
        t[0] = t.now->mode >> ((a >= b) + (a > b)) & 1;
    });
}

static Execute move(Statement &s) {
    s.type = s.take_type();
    s.expect(s.widths.size() == 2);
    if (s.count == 2) return [](Thread &t) { t[0] = t[1]; };
    s.source = {Type::BITS, uint8_t(s.type.bits / (s.count - 1))};
    if (s.widths[0] == 1)
        return [](Thread &t) {
            uint64_t whole = 0;
            for (int part = t.now->count - 1; part > 0; part--)
                whole = whole << t.now->source.bits | t.now->source.extend(t[part]);
            t[0] = whole;
        };
    return [](Thread &t) {
        uint64_t whole = t[t.now->count - 1];
        for (int part = 0; part < t.now->count - 1; part++) t[part] = whole >> part * t.now->source.bits;
    };
}

static void permute_bytes(Thread &t) {
    uint64_t bytes = t.integer(2) << 32 | t.integer(1), result = 0;
    for (int position = 0; position < 4; position++) {
        unsigned selector = t[3] >> 4 * position;
        int8_t byte = bytes >> 8 * (selector & 7);
        result |= uint64_t(uint8_t(selector & 8 ? byte >> 7 : byte)) << 8 * position;
    }
    t[0] = result;
}

static void extract_field(Thread &t) {
    Type type = t.now->type;
    unsigned start = std::min<unsigned>(t[2] & 0xFF, 64), length = std::min<unsigned>(t[3] & 0xFF, 64);
    t[0] = length ? Type{type.kind, uint8_t(length)}.extend(number(t, 1) >> start) : 0;
}

static void insert_field(Thread &t) {
    unsigned start = t[3] & 0xFF, length = t[4] & 0xFF;
    uint64_t result = t[2];
    for (unsigned bit = 0; bit < length && start + bit < t.now->type.bits; bit++)
        result = (result & ~(1ull << (start + bit))) | (t[1] >> bit & 1) << (start + bit);
    t[0] = result;
}

static Execute funnel_shift(Statement &s) {
    s.saturates = s.take("clamp");
    s.mode = s.take_one_of({"l", "r"});
    s.expect((s.saturates || s.take("wrap")) && s.mode <= 1);
    return scalar(s, 4, [](Thread &t) {
        uint64_t both = t.integer(2) << 32 | t.integer(1);
        unsigned distance = t.now->saturates ? std::min<uint32_t>(t[3], 32) : t[3] & 31;
        t[0] = t.now->mode ? both >> distance : both << distance >> 32;
    });
}

static unsigned shift_distance(Thread &t) { return std::min<uint32_t>(t[2], 64); }

#define SCALAR(name, slots, value)                                                                                     \
    {name, [](Statement &s) { return scalar(s, slots, [](Thread &t) { t[0] = value; }); }}

static Opcodes integer_opcodes(Opcodes::ANY, {
    {"add", [](Statement &s) {
        return packed(s, [](Thread &t) { by_lane(t, [](uint64_t a, uint64_t b, uint64_t) { return a + b; }); });
    }},
    {"min", extreme<false>},
    {"max", extreme<true>},
    {"mul", [](Statement &s) { return multiplication(s, 3, [](Thread &t) { t[0] = product(t); }); }},
    {"mad", [](Statement &s) { return multiplication(s, 4, [](Thread &t) { t[0] = product(t) + t[3]; }); }},
    {"bfe", [](Statement &s) { return scalar(s, 4, extract_field); }},
    {"bfi", [](Statement &s) { return scalar(s, 5, insert_field); }},
    {"prmt", [](Statement &s) { return scalar(s, 4, permute_bytes); }},
    {"shf", funnel_shift},
    {"setp", compare_integers},
    {"mov", move},
    SCALAR("sub", 3, t[1] - t[2]),
    SCALAR("neg", 2, -t[1]),
    SCALAR("abs", 2, number(t, 1) < 0 ? -t[1] : t[1]),
    SCALAR("sad", 4, (number(t, 1) < number(t, 2) ? t[2] - t[1] : t[1] - t[2]) + t[3]),
    // Dividing by zero does not trap: it gives some value.
    SCALAR("div", 3, t.integer(2) ? number(t, 1) / number(t, 2) : -1),
    SCALAR("rem", 3, t.integer(2) ? number(t, 1) % number(t, 2) : -1),
    SCALAR("and", 3, t[1] & t[2]),
    SCALAR("or", 3, t[1] | t[2]),
    SCALAR("xor", 3, t[1] ^ t[2]),
    SCALAR("not", 2, ~t[1]),
    SCALAR("shl", 3, (unsigned __int128)t[1] << shift_distance(t)),
    SCALAR("shr", 3, number(t, 1) >> shift_distance(t)),
    SCALAR("popc", 2, __builtin_popcountll(t.integer(1))),
    SCALAR("clz", 2, t.now->type.bits - (t.integer(1) ? 64 - __builtin_clzll(t.integer(1)) : 0)),
    SCALAR("selp", 4, t[3] & 1 ? t[1] : t[2]),
});

}  // namespace ptx
