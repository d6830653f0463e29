// The cast of one real number, with the results that kernels/casts.py defines.
//
// Numbers come and go as their bits. A kernel's `Cast` is a constant, so all branches on it fold
// away. Floats are never added in C++, so nothing can fuse; and single precision is compared or
// rounded in C++ only where a subnormal number and zero give the same result.

enum Kind {
  BOOLEAN,
  SIGNED,
  UNSIGNED,
  IEEE,     // the highest exponent is for infinity and NaN
  FINITE,   // no infinity; all ones is NaN
  ONE_ZERO, // no infinity; what would be negative zero is NaN
  POWER,    // an exponent alone; all ones is NaN
};
struct Type { Kind kind; int size, mantissa, bias; bool swapped; };
struct Cast { Type source, target; int product; };  // the bytes of the scale to use, or 0

// The two kinds of `Factors`. Of each, only the precision that the `Cast` names is used.
struct Scale { f64 wide; f32 narrow; };  // of a whole tensor that has no zero point
struct Channel { Pack<f64, 2> wide; Pack<f32, 2> narrow; };  // a scale, and then a zero point

constexpr u32 MAGNITUDE = 0x7fffffff, INFINITE = 0x7f800000, QUIET_NAN = 0x7fc00000;

INLINE u64 reverse_bytes(u64 bits, int size) {
  u64 reversed = 0;
#pragma unroll
  for (int k = 0; k < size; k++) reversed = reversed << 8 | (bits >> 8 * k & 0xff);
  return reversed;
}

INLINE u32 smaller(u32 a, u32 b) { return a < b ? a : b; }
INLINE bool is_integer(Type type) { return type.kind == SIGNED || type.kind == UNSIGNED; }
INLINE u64 highest(Type type) { return ~0ull >> (64 - 8 * type.size + (type.kind == SIGNED)); }
INLINE i64 lowest(Type type) { return type.kind == SIGNED ? ~highest(type) : 0; }

// Return `x`, raised so that dropping its low bits rounds it to nearest even.
INLINE u32 nudge_to_even(u32 x, int places) {
  return x + ((1u << (places - 1)) - 1) + (x >> places & 1);
}

// Return the bits of the single that equals an 8-bit float.
INLINE u32 decode_byte(u32 bits, Type type) {
  if (type.kind == POWER) return bits == 0xff ? QUIET_NAN : bits ? bits << 23 : 1 << 22;
  // In a single's fields, the number is right but for its bias, even if it is subnormal.
  const u32 size = bits & 0x7f, infinite = 0x7f >> type.mantissa << type.mantissa;
  const f32 rebias = __uint_as_float((254 - type.bias) << 23);
  u32 single = __float_as_uint(multiply(__uint_as_float(size << (23 - type.mantissa)), rebias));
  if (type.kind == IEEE && size >= infinite) single = size > infinite ? QUIET_NAN : INFINITE;
  if (type.kind == FINITE && size == 0x7f) single = QUIET_NAN;
  if (type.kind == ONE_ZERO && bits == 0x80) single = QUIET_NAN;
  return single | (bits & 0x80) << 24;
}

// Return the 8-bit float that is nearest to the single with these bits.
INLINE u32 encode_byte(u32 bits, Type type) {
  if (type.kind == POWER) {
    if (bits == 0 || bits >= INFINITE) return 0xff;  // negative numbers too
    return bits < 3 << 21 ? 0 : (bits + (1 << 22)) >> 23;  // the least value is subnormal here
  }
  const u32 size = bits & MAGNITUDE, sign = bits >> 24 & 0x80;
  // With the exponent lowered to the target's, or to the least that keeps the leading 1, what is
  // left is to drop bits: more of them for a subnormal result.
  const u32 least_normal = 128 - type.bias;
  const u32 exponent = smaller(size >> 23, least_normal);
  const u32 places = smaller(23 - type.mantissa + least_normal - exponent, 31);
  const u32 code = nudge_to_even(size - ((exponent - 1) << 23), places) >> places;
  if (type.kind == ONE_ZERO) return code > 0x7f ? 0x80 : code ? sign | code : 0;
  if (type.kind == FINITE) return sign | smaller(code, 0x7f);
  const u32 infinite = 0x7f >> type.mantissa << type.mantissa;
  return sign | smaller(code, infinite) | (size > INFINITE) << (type.mantissa - 1);
}

// Exact, for every float of up to four bytes.
INLINE f32 to_single(u32 bits, Type type) {
  if (type.size == 1) return __uint_as_float(decode_byte(bits, type));
  if (type.size == 4) return __uint_as_float(bits);
  return type.bias == 127 ? __uint_as_float(bits << 16) : half_to_single(bits);
}

template <class Float> INLINE u64 saturate(Float whole, Type type) {
  // The highest integer may not be a float, but the power of two above it always is.
  if (whole >= (Float)(2.0 * (highest(type) / 2 + 1))) return highest(type);
  if (whole < (Float)lowest(type)) return lowest(type);
  if (whole != whole) return 0;
  if (type.size == 8) return type.kind == SIGNED ? (u64)(i64)whole : (u64)whole;
  return type.kind == SIGNED ? (u32)(int)whole : (u32)whole;
}

INLINE u64 from_single(f32 x, Type type) {
  const u32 bits = __float_as_uint(x);
  if (type.kind == BOOLEAN) return (bits & MAGNITUDE) != 0;
  if (is_integer(type) && type.size <= 2)  // both limits are singles, so this needs no branch
    return (int)rintf(fminf(fmaxf(x != x ? 0 : x, lowest(type)), highest(type)));
  if (is_integer(type)) return saturate(rintf(x), type);
  if (type.size == 8) return __double_as_longlong(single_to_double(x));
  if (type.size == 4) return bits;
  if (type.size == 1) return encode_byte(bits, type);
  if (type.bias != 127) return single_to_half(x);
  return (x != x ? bits | 1 << 22 : nudge_to_even(bits, 16)) >> 16;
}

INLINE u64 from_double(f64 x, Type type) {
  if (type.kind == BOOLEAN) return x != 0;
  if (is_integer(type)) return saturate(rint(x), type);
  if (type.size == 8) return __double_as_longlong(x);
  u32 bits = __float_as_uint(double_to_single(x));
  if (type.size == 4) return bits;
  // Round to odd, or a number just beside one of the narrower float's ties would land on it.
  const f64 rounded = single_to_double(__uint_as_float(bits));
  bits -= fabs(rounded) > fabs(x);
  return from_single(__uint_as_float(bits | (rounded != x)), type);
}

// `pairs` has a scale and a zero point for each channel, in the precision of the product.
INLINE Channel read_channel(const void* pairs, i64 number, Cast cast) {
  Channel channel = {};
  if (cast.product == 4) channel.narrow = ((const Pack<f32, 2>*)pairs)[number];
  if (cast.product == 8) channel.wide = ((const Pack<f64, 2>*)pairs)[number];
  return channel;
}

template <class Float> INLINE Float affine(Float x, Cast cast, Pack<Float, 2> pair) {
  const Float scale = pair.at[0], zero_point = pair.at[1];
  const bool quantizes = cast.source.kind >= IEEE && is_integer(cast.target);
  return quantizes ? add(multiply(x, scale), zero_point) : multiply(subtract(x, zero_point), scale);
}

INLINE f32 scaled(f32 x, Cast, Scale scale) { return multiply(x, scale.narrow); }
INLINE f64 scaled(f64 x, Cast, Scale scale) { return x * scale.wide; }
INLINE f32 scaled(f32 x, Cast cast, Channel channel) { return affine(x, cast, channel.narrow); }
INLINE f64 scaled(f64 x, Cast cast, Channel channel) { return affine(x, cast, channel.wide); }

template <class Factors> INLINE u64 from_integer(u64 bits, Cast cast, Factors factors) {
  const Type source = cast.source, target = cast.target;
  const bool is_signed = source.kind == SIGNED;
  const int spare = 64 - 8 * source.size;
  u64 n = source.kind == BOOLEAN ? bits != 0 : bits;
  if (is_signed) n = (i64)(n << spare) >> spare;
  if (cast.product == 4) return from_single(scaled((f32)(int)n, cast, factors), target);
  if (cast.product)
    return from_double(scaled(is_signed ? (f64)(i64)n : (f64)n, cast, factors), target);
  if (target.kind == BOOLEAN) return n != 0;
  if (is_integer(target)) {
    if (is_signed && (i64)n < 0) return (i64)n < lowest(target) ? lowest(target) : n;
    return n > highest(target) ? highest(target) : n;
  }
  if (source.size <= 2) return from_single((f32)(int)n, target);
  if (target.size == 4) return __float_as_uint(is_signed ? (f32)(i64)n : (f32)n);
  // A double holds 53 bits. Fold those that it might round away into one that it keeps.
  const bool is_long = (is_signed && (i64)n < 0 ? -n : n) >> 53;
  if (target.size < 4 && is_long && n & 0x7ff) n = (n | 0x800) & ~0x7ffull;
  return from_double(is_signed ? (f64)(i64)n : (f64)n, target);
}

template <class Factors> INLINE u64 from_float(u64 bits, Cast cast, Factors factors) {
  if (cast.source.size == 8) {
    const f64 x = __longlong_as_double(bits);
    return from_double(cast.product ? scaled(x, cast, factors) : x, cast.target);
  }
  const f32 x = to_single(bits, cast.source);
  if (cast.product == 8)
    return from_double(scaled(single_to_double(x), cast, factors), cast.target);
  return from_single(cast.product ? scaled(x, cast, factors) : x, cast.target);
}

INLINE u64 reorder(u64 bits, Type type) {
  return type.swapped ? reverse_bytes(bits, type.size) : bits;
}

// Whether this is a NaN that goes straight from single to half precision. The card would make one
// NaN of them all, where the CPU and oneDNN keep the sign and the payload.
INLINE bool is_rare(u64 bits, Cast cast) {
  const f32 x = __uint_as_float(reorder(bits, cast.source));
  return cast.source.mantissa == 23 && cast.target.mantissa == 10 && !cast.product && x != x;
}

// For a number that is not rare. Bits of the result above the target's size mean nothing.
template <class Factors> INLINE u64 convert_usual(u64 bits, Cast cast, Factors factors) {
  bits = reorder(bits, cast.source);
  const bool is_float = cast.source.kind >= IEEE;
  bits = is_float ? from_float(bits, cast, factors) : from_integer(bits, cast, factors);
  return reorder(bits, cast.target);
}

INLINE u64 convert_rare(u64 bits, Cast cast) {
  const u32 nan = reorder(bits, cast.source);
  return reorder((nan >> 16 & 0x8000) | 0x7e00 | (nan >> 13 & 0x3ff), cast.target);
}
