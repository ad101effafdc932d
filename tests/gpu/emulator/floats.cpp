// Floating-point instructions, and conversions.
//
// Arithmetic is done in doubles and rounded once more. That is exact for +, -, *, / and sqrt, since a double has over
// twice the digits of the narrower types. Approximate instructions get the best answer, which hardware may not give.
#include <math.h>

#include <algorithm>

#include "machine.h"

namespace ptx {

enum Rounding { NEAREST, TO_ZERO, DOWN, UP };

template <class To, class From>
static To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

static int fraction_bits(Type type) {
    return type.kind == Type::BFLOAT ? 7 : type.bits == 16 ? 10 : type.bits == 32 ? 23 : 52;
}

static int least_exponent(Type type) { return 2 - (1 << (type.bits - fraction_bits(type) - 2)); }

double decode(Type type, uint64_t bits) {
    if (type.bits == 32) return same_bits<float>(uint32_t(bits));
    if (type.bits == 64) return same_bits<double>(bits);
    if (type.kind == Type::BFLOAT) return same_bits<float>(uint32_t(bits << 16));
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                  : exponent     ? ldexp(1024 + fraction, exponent - 25)
                                 : ldexp(fraction, -24);
    return bits & 0x8000 ? -size : size;
}

static long double to_whole(long double value, int rounding) {
    return rounding == NEAREST   ? rintl(value)
           : rounding == TO_ZERO ? truncl(value)
           : rounding == DOWN    ? floorl(value)
                                 : ceill(value);
}

// A long double holds any 64-bit integer, so this is the only rounding that a conversion sees.
static uint64_t encode_rounded(Type type, long double value, int rounding) {
    if (isnan(value)) return type.mask() >> 1;
    int digits = fraction_bits(type), least = least_exponent(type);
    uint64_t sign = uint64_t(bool(signbit(value))) << (type.bits - 1), infinity = type.mask() >> 1 >> digits << digits;
    if (isinf(value)) return sign | infinity;
    int exponent = value == 0 ? least : std::max(ilogbl(value), least);
    // The leading digit adds one to the exponent's field, and a carry out of the fraction another.
    uint64_t size =
        (uint64_t(exponent - least) << digits) + uint64_t(fabsl(to_whole(ldexpl(value, digits - exponent), rounding)));
    bool overflows_to_infinity = rounding == NEAREST || rounding == (sign ? DOWN : UP);
    return sign | std::min(size, overflows_to_infinity ? infinity : infinity - 1);
}

static uint64_t encode(Type type, double value) {
    if (type.bits == 16 || isnan(value)) return encode_rounded(type, value, NEAREST);
    return type.bits == 32 ? same_bits<uint32_t>(float(value)) : same_bits<uint64_t>(value);
}

static uint64_t flushed(const Instruction &now, Type type, uint64_t bits) {
    if (!now.flushes || type.bits == 64) return bits;
    uint64_t size = type.mask() >> 1;
    return (bits & size) >> fraction_bits(type) ? bits : bits & ~size;
}

static double operand(const Instruction &now, Type type, uint64_t bits) {
    return decode(type, flushed(now, type, bits));
}

template <class Function>
static inline void compute(Thread &thread, Function function) {
    const Instruction &now = *thread.now;
    Type type = now.type, second = now.count == 4 ? now.source : type;
    by_lane(thread, [&](uint64_t a, uint64_t b, uint64_t c) {
        double result = function(operand(now, now.source, a), operand(now, second, b), operand(now, type, c));
        return flushed(now, type, encode(type, result));
    });
}

static Execute arithmetic(Statement &s, unsigned slots, Execute action) {
    s.type = s.take_type();
    s.flushes = s.take("ftz");
    s.take_one_of({"rn", "approx", "full"});
    // From sm_100 on, all operands but the last may have 16 bits, as in add.f32.f16.
    bool is_mixed = s.modifiers == std::vector<std::string>{"f16"} || s.modifiers == std::vector<std::string>{"bf16"};
    s.source = is_mixed ? s.take_type() : s.type;
    return s.with(slots, action);
}

// For the narrower types the product is exact, and rounding the sum to odd leaves the last rounding right.
static double fused(Type type, double a, double b, double c) {
    if (type.bits == 64) return fma(a, b, c);
    double product = a * b, sum = product + c, part = sum - product, error = (product - (sum - part)) + (c - part);
    if (!isfinite(sum) || error == 0 || same_bits<uint64_t>(sum) & 1) return sum;
    return nextafter(sum, error * INFINITY);
}

template <bool GREATEST>
static Execute float_extreme(Statement &s) {
    s.mode = s.take("NaN");
    return arithmetic(s, 3, [](Thread &t) {
        compute(t, [&](double a, double b, double) {
            if (isnan(a) || isnan(b)) return t.now->mode ? a + b : isnan(a) ? b : a;
            return (a == b ? !signbit(a) : a > b) == GREATEST ? a : b;
        });
    });
}

static Execute compare_floats(Statement &s) {
    // A bit each for less, equal, greater and unordered.
    s.mode =
        1 + s.take_one_of({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"});
    s.type = s.take_type();
    s.flushes = s.take("ftz");
    s.expect(s.mode);
    return s.with(s.type.lanes + 2, [](Thread &t) {
        Type type = t.now->type;
        for (unsigned lane = 0; lane < type.lanes; lane++) {
            double a = operand(*t.now, type, t[type.lanes] >> lane * type.bits);
            double b = operand(*t.now, type, t[type.lanes + 1] >> lane * type.bits);
            t[lane] = t.now->mode >> (a < b ? 0 : a == b ? 1 : a > b ? 2 : 3) & 1;
        }
    });
}

static long double clamped(Type type, long double value) {
    long double most = type.kind == Type::SIGNED ? type.mask() >> 1 : type.mask();
    return std::clamp(value, type.kind == Type::SIGNED ? -most - 1 : 0, most);
}

static uint64_t integer_bits(long double whole) { return whole < 0 ? uint64_t(int64_t(whole)) : uint64_t(whole); }

constexpr uint8_t TO_WHOLE = 4;  // Added to a Rounding.

static uint64_t converted(const Instruction &now, uint64_t bits) {
    Type to = now.type, from = now.source;
    int rounding = now.mode % TO_WHOLE;
    long double value = from.is_float()             ? (long double)operand(now, from, bits)
                        : from.kind == Type::SIGNED ? (long double)int64_t(from.extend(bits))
                                                    : (long double)from.extend(bits);
    if (now.mode >= TO_WHOLE) value = to_whole(value, rounding);
    if (to.is_float()) {
        if (now.saturates) value = value > 0 ? std::min(value, 1.0L) : 0;
        return flushed(now, to, encode_rounded(to, value, rounding));
    }
    // PTX gives 0 for NaN only when neither type has 64 bits.
    if (isnan(value)) return to.extend(from.bits == 64 || to.bits == 64 ? 1ull << (to.bits - 1) : 0);
    return integer_bits(clamped(to, value));
}

static Execute convert(Statement &s) {
    s.type = s.take_type();
    s.source = s.take_type();
    s.flushes = s.take("ftz");
    s.saturates = s.take("sat");
    s.mode = std::max(0, s.take_one_of({"rn", "rz", "rm", "rp", "rni", "rzi", "rmi", "rpi"}));
    s.expect(s.source.lanes == 1);
    if (!s.type.is_float() && !s.source.is_float() && !s.saturates)
        return s.with(2, [](Thread &t) { t[0] = t.now->type.extend(t.now->source.extend(t[1])); });
    if (s.type.lanes == 1) return s.with(2, [](Thread &t) { t[0] = converted(*t.now, t[1]); });
    return s.with(3, [](Thread &t) { t[0] = converted(*t.now, t[1]) << 16 | converted(*t.now, t[2]); });
}

#define ARITHMETIC(name, slots, value)                                                                                 \
    {name, [](Statement &s) {                                                                                          \
         return arithmetic(s, slots,                                                                                   \
                           [](Thread &t) { compute(t, [&](double a, double b, double c) { return value; }); });        \
     }}

// These leave a NaN's other bits alone.
#define ON_SIGN(name, slots, value)                                                                     \
    {name, [](Statement &s) {                                                                           \
        s.type = s.take_type();                                                                         \
        return s.with(slots, [](Thread &t) {                                                            \
            uint64_t sign = 1ull << (t.now->type.bits - 1);                                             \
            by_lane(t, [&](uint64_t a, uint64_t b, uint64_t) { return value; });                        \
        });                                                                                             \
    }}

static Opcodes float_opcodes(Opcodes::FLOATS, {
    ARITHMETIC("add", 3, a + b),
    ARITHMETIC("sub", 3, a - b),
    ARITHMETIC("mul", 3, a * b),
    ARITHMETIC("div", 3, a / b),
    ARITHMETIC("fma", 4, fused(t.now->type, a, b, c)),
    ARITHMETIC("mad", 4, fused(t.now->type, a, b, c)),
    ARITHMETIC("rcp", 2, 1 / a),
    ARITHMETIC("sqrt", 2, sqrt(a)),
    ARITHMETIC("rsqrt", 2, 1 / sqrt(a)),
    ARITHMETIC("ex2", 2, exp2(a)),
    ARITHMETIC("lg2", 2, log2(a)),
    ON_SIGN("neg", 2, a ^ sign),
    ON_SIGN("abs", 2, a & ~sign),
    ON_SIGN("copysign", 3, (a & sign) | (b & ~sign)),
    {"min", float_extreme<false>},
    {"max", float_extreme<true>},
    {"setp", compare_floats},
});

static Opcodes conversion_opcodes(Opcodes::ANY, {{"cvt", convert}});

}  // namespace ptx
