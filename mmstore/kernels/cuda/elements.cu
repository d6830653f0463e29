// The plain kernel: a thread moves one element at a time, byte by byte, so it takes any box at any
// alignment. One launch serves many boxes. The table holds a `Box` for each, and then the loops.
// In a PER_CHANNEL kernel it ends with each channel's scale and zero point, from byte `pairs` on.

#if PER_CHANNEL
struct Box { i64 source, target, elements, blank, first_loop, rank, channel; };
struct Loop { i64 count, source_step, target_step, padding, channel_step; };
struct Params { Scale unused; i64 boxes, blocks_per_box, pairs; };
#else
struct Box { i64 source, target, elements, blank, first_loop, rank; };
struct Loop { i64 count, source_step, target_step, padding; };
struct Params { Scale scale; i64 boxes, blocks_per_box; };
#endif

extern "C" __global__ void __launch_bounds__(THREADS)
repack(const u8* __restrict__ src, u8* __restrict__ dst, const i64* __restrict__ table,
       const Params p) {
  const Box* boxes = (const Box*)table;
  const Box box = boxes[blockIdx.x / (u32)p.blocks_per_box];
  const Loop* loops = (const Loop*)(boxes + p.boxes) + box.first_loop;
  const i64 first = blockIdx.x % (u32)p.blocks_per_box * THREADS + threadIdx.x;

  for (i64 element = first; element < box.elements; element += p.blocks_per_box * THREADS) {
    i64 source = box.source, target = box.target;
#if PER_CHANNEL
    i64 channel = box.channel;
#endif
    bool zero = box.blank;
    u64 rest = element;
#pragma unroll 1
    for (int k = 0; k < (int)box.rank; k++) {
      const u64 extent = loops[k].count + loops[k].padding;
      const i64 index = rest % extent;
      rest /= extent;
      zero |= index >= loops[k].count;
      if (!zero) source += index * loops[k].source_step;
      target += index * loops[k].target_step;
#if PER_CHANNEL
      channel += index * loops[k].channel_step;
#endif
    }
    u64 bits = 0;
    if (!zero) {
      for (int j = 0; j < (int)sizeof(Source); j++) bits |= (u64)src[source + j] << 8 * j;
#if PER_CHANNEL
      bits = convert_usual(bits, CAST, read_channel((const u8*)table + p.pairs, channel, CAST));
#else
      bits = is_rare(bits, CAST) ? convert_rare(bits, CAST) : convert_usual(bits, CAST, p.scale);
#endif
    }
    for (int j = 0; j < (int)sizeof(Target); j++) dst[target + j] = bits >> 8 * j;
  }
}
