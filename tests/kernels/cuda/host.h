// What CUDA gives a kernel, and what machine.cu writes in PTX, for a host compiler.

#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, (float)(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, (double)(x))
#define rintf __builtin_rintf
#define rint __builtin_rint
#define fabs __builtin_fabs
#define fminf __builtin_fminf
#define fmaxf __builtin_fmaxf
#define tile (*shared_memory)  // a pointer, so that it can end at a guard page

static struct { unsigned x; } threadIdx, blockIdx;
static void __syncthreads();

struct alignas(16) Aligned { char bytes[16]; };  // the sanitizer checks each use

// A fetch lands only when it is waited for, which is as late as a card may leave it.
static struct { Aligned* slot; const Aligned* from; } fetches_in_flight[4096];
static int in_flight;
static inline void start_fetch(void* slot, const void* from) {
  fetches_in_flight[in_flight++] = {(Aligned*)slot, (const Aligned*)from};
}
static inline void finish_fetches() {
  for (int k = 0; k < in_flight; k++) *fetches_in_flight[k].slot = *fetches_in_flight[k].from;
}
template <class Chunk> void store_chunk(void* to, Chunk chunk) { *(Chunk*)to = chunk; }

// A card's arithmetic gives one NaN for all, where this machine's would keep sign and payload.
static inline float one_nan(float x) { return x != x ? __uint_as_float(0x7fffffff) : x; }
static inline float multiply(float a, float b) { return one_nan(a * b); }
static inline float add(float a, float b) { return one_nan(a + b); }
static inline float subtract(float a, float b) { return one_nan(a - b); }
static inline double multiply(double a, double b) { return a * b; }
static inline double add(double a, double b) { return a + b; }
static inline double subtract(double a, double b) { return a - b; }
static inline double single_to_double(float x) { return one_nan(x); }
static inline float double_to_single(double x) { return one_nan(x); }
static inline float half_to_single(unsigned short bits) {
  return one_nan(__builtin_bit_cast(_Float16, bits));
}
static inline unsigned short single_to_half(float x) {
  return __builtin_bit_cast(unsigned short, (_Float16)one_nan(x));
}
