// Runs the `repack` above it, one thread at a time.
//
// A thread that reaches the barrier calls the next thread from inside it, and so goes on only when
// all the others have arrived. That needs no second stack, and is right for one barrier a kernel.
// With the barrier missing, the first thread finishes before the second starts, every time.

Chunk (*shared_memory)[];

static struct { const u8* src; u8* dst; const i64* table; Params params; } arguments;
static unsigned started, arrived;

static void run_remaining_threads() {
  while (started < THREADS) {
    threadIdx.x = started++;
    in_flight = 0;
    repack(arguments.src, arguments.dst, arguments.table, arguments.params);
  }
}

static void __syncthreads() {
  const unsigned self = threadIdx.x;
  arrived++;
  run_remaining_threads();
  threadIdx.x = self;
}

// Return what went wrong, or null.
extern "C" const char* launch(unsigned blocks, unsigned threads, u8* shared, unsigned shared_bytes,
                              const u8* src, u8* dst, const i64* table, const u8* params,
                              unsigned params_bytes) {
  if (threads != THREADS) return "the kernel was compiled for another number of threads";
  if (params_bytes != sizeof(Params)) return "the parameters have the wrong size";
  arguments = {src, dst, table};
  __builtin_memcpy(&arguments.params, params, sizeof(Params));
  shared_memory = (Chunk(*)[])shared;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    __builtin_memset(shared, 0xc3, shared_bytes);  // nothing is left from the block before
    started = arrived = 0;
    run_remaining_threads();
    if (arrived && arrived != THREADS) return "each thread must reach the barrier exactly once";
  }
  return nullptr;
}
