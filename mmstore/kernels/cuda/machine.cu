// Basic types, and every operation that is written in PTX. A host compiler supplies its own.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;
typedef float f32;
typedef double f64;

// Aligned to its whole size, so that one instruction can move it.
template <class T, int N> struct alignas(sizeof(T) * N) Pack { T at[N]; };
typedef Pack<u32, 4> Chunk;

#define INLINE __device__ __forceinline__

#ifdef __CUDA_ARCH__

#if __CUDA_ARCH__ >= 800
// Global to shared memory with no register between, so all of a tile is in flight at once.
INLINE void start_fetch(void* slot, const void* from) {
  const u32 address = __cvta_generic_to_shared(slot);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from));
}
INLINE void finish_fetches() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#else
INLINE void start_fetch(void* slot, const void* from) { *(Chunk*)slot = *(const Chunk*)from; }
INLINE void finish_fetches() {}
#endif

// The compiler would share an assignment with the branch that stores part of a chunk, and so
// break it into elements, which costs more than half of the speed.
INLINE void store_chunk(void* to, Chunk chunk) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to),
               "r"(chunk.at[0]), "r"(chunk.at[1]), "r"(chunk.at[2]), "r"(chunk.at[3]));
}

// CuPy always compiles with -ftz=true, under which the C++ for these would flush
// subnormal numbers to zero. The option does not reach into PTX. Naming the rounding also keeps
// a product and a sum from fusing, which in C++ they would in either precision.
INLINE f32 multiply(f32 a, f32 b) {
  f32 product;
  asm("mul.rn.f32 %0, %1, %2;" : "=f"(product) : "f"(a), "f"(b));
  return product;
}
INLINE f32 add(f32 a, f32 b) {
  f32 sum;
  asm("add.rn.f32 %0, %1, %2;" : "=f"(sum) : "f"(a), "f"(b));
  return sum;
}
INLINE f32 subtract(f32 a, f32 b) {
  f32 difference;
  asm("sub.rn.f32 %0, %1, %2;" : "=f"(difference) : "f"(a), "f"(b));
  return difference;
}
INLINE f64 multiply(f64 a, f64 b) {
  f64 product;
  asm("mul.rn.f64 %0, %1, %2;" : "=d"(product) : "d"(a), "d"(b));
  return product;
}
INLINE f64 add(f64 a, f64 b) {
  f64 sum;
  asm("add.rn.f64 %0, %1, %2;" : "=d"(sum) : "d"(a), "d"(b));
  return sum;
}
INLINE f64 subtract(f64 a, f64 b) {
  f64 difference;
  asm("sub.rn.f64 %0, %1, %2;" : "=d"(difference) : "d"(a), "d"(b));
  return difference;
}
INLINE f64 single_to_double(f32 x) {
  f64 wide;
  asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(x));
  return wide;
}
INLINE f32 double_to_single(f64 x) {
  f32 narrow;
  asm("cvt.rn.f32.f64 %0, %1;" : "=f"(narrow) : "d"(x));
  return narrow;
}

// C++ has no half precision without the toolkit's headers.
INLINE f32 half_to_single(u16 bits) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
  return wide;
}
INLINE u16 single_to_half(f32 x) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

#endif
