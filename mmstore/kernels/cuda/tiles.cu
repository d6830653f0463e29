// The fast kernel. A block of threads moves one tile of a box, in aligned 16-byte chunks on both
// sides: into shared memory in the source's order, and out of it in the target's.
//
// All tiles have the same shape, so one table, made by tiles.py, lists the chunks of any of them:
//   stores   i64: a row's offset in the target (36 bits, in elements), which chunk of the row
//            this is (12), and the row's place in the tile (16)
//   fetches  i64: a chunk's offset in the source (48 bits), and its place in the tile (16)
//   gathers  u16: for each phase of a row and each of its chunks, the elements' places in the tile
// In a PADDED kernel, the top bit of a row's or an element's place says that it is padding.
//
// In a PER_CHANNEL kernel, an element's channel is the sum of its tile's, its row's and its own.
// Padding adds nothing, so every sum is a channel that exists. The table goes on with:
//   row_channels   u32: for each store, what its row adds
//   lane_channels  u32: for each gather, what its elements add; one for all if `is_uniform`
//   pairs          f32 or f64: each channel's scale and zero point

// An axis along which there are several tiles. The last one steps back to end with the box.
struct Axis {
  i64 tiles, reciprocal, shift, source_step, target_step, source_last, target_last;
#if PER_CHANNEL
  i64 channel_step, channel_last;
#endif
};

struct Params {
  Scale scale;
  i64 source, target, source_bytes;
  i64 stores, fetches, gathers;  // how many chunks each part of the table describes
  i64 row_length, row_chunks, phase_shift, swizzle;
  i64 seam;  // the axis along which tiles overlap, or -1
  i64 rank;
  Axis axes[MAX_AXES];
#if PER_CHANNEL
  i64 channel;
  i64 is_uniform;  // no chunk has elements of two channels
  i64 row_channels, lane_channels, pairs;  // where each starts in the table, in bytes
#endif
};

constexpr int LANES = 16 / sizeof(Target);
constexpr u32 PADDING = PADDED ? 0x80008000 : 0;
typedef Pack<u32, (LANES < 8 ? LANES / 2 : 4)> Places;  // two to a word; 16 lanes take two packs
typedef Pack<Target, LANES> Values;

template <class OfLane>
INLINE Values convert_chunk(const Source* numbers, const bool* padding, OfLane factors) {
  Values values;
  bool any_rare = false;
#pragma unroll
  for (int j = 0; j < LANES; j++) {
    values.at[j] = convert_usual(numbers[j], CAST, factors(j));
    any_rare |= is_rare(numbers[j], CAST);
  }
  if (any_rare) {  // One branch for a chunk costs far less than a choice for each element.
#pragma unroll
    for (int j = 0; j < LANES; j++)
      if (is_rare(numbers[j], CAST)) values.at[j] = convert_rare(numbers[j], CAST);
  }
#pragma unroll
  for (int j = 0; j < LANES; j++)
    if (padding[j]) values.at[j] = 0;
  return values;
}

#if PER_CHANNEL
// Convert the chunk of one `store` and `gather`, in a tile whose lowest channel is `channel`.
INLINE Values convert_channels(const Source* numbers, const bool* padding, const u8* table,
                               const Params& p, i64 channel, int store, int gather) {
  channel += ((const u32*)(table + p.row_channels))[store];
  const u8* pairs = table + p.pairs + channel * 2 * CAST.product;
  if (p.is_uniform) {
    const Channel all = read_channel(pairs, ((const u32*)(table + p.lane_channels))[gather], CAST);
    return convert_chunk(numbers, padding, [&](int) { return all; });
  }
  constexpr int WIDTH = LANES < 4 ? LANES : 4;  // of one load
  const Pack<u32, WIDTH>* lane_channels = (const Pack<u32, WIDTH>*)(table + p.lane_channels);
  Pack<u32, WIDTH> lanes[LANES / WIDTH];
#pragma unroll
  for (int k = 0; k < LANES / WIDTH; k++) lanes[k] = lane_channels[gather + k * (int)p.gathers];
  return convert_chunk(numbers, padding, [&](int j) {
    return read_channel(pairs, lanes[j / WIDTH].at[j % WIDTH], CAST);
  });
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS)
repack(const u8* __restrict__ src, u8* __restrict__ dst, const i64* __restrict__ table,
       const Params p) {
  extern __shared__ Chunk tile[];

  i64 source = p.source, target = p.target;
#if PER_CHANNEL
  i64 channel = p.channel;
#endif
  bool starts_rows = true, ends_rows = true;
  u32 number = blockIdx.x;
#pragma unroll 1
  for (int k = 0; k < (int)p.rank; k++) {
    const u32 tiles = p.axes[k].tiles;
    const u32 quotient = (u64)number * (u32)p.axes[k].reciprocal >> p.axes[k].shift;
    const u32 index = number - quotient * tiles;
    const bool more = index + 1 < tiles;
    source += more ? index * p.axes[k].source_step : p.axes[k].source_last;
    target += more ? index * p.axes[k].target_step : p.axes[k].target_last;
#if PER_CHANNEL
    channel += more ? index * p.axes[k].channel_step : p.axes[k].channel_last;
#endif
    if (k == (int)p.seam) starts_rows = index == 0, ends_rows = !more;
    number = quotient;
  }
  const int stores = p.stores, fetches = p.fetches, row_length = p.row_length;
  const int source_phase = ((u64)src + source) % 16;

#pragma unroll 4
  for (int i = threadIdx.x; i < fetches; i += THREADS) {
    const i64 entry = table[stores + i], offset = source - source_phase + (entry >> 16);
    u8* slot = (u8*)tile + (entry & 0xffff);
    if (offset >= 0 && offset + 16 <= p.source_bytes) {
      start_fetch(slot, src + offset);
    } else {  // What lies beside the source may not be mapped.
#pragma unroll 1
      for (int j = 0; j < 16; j++)
        if ((u64)(offset + j) < (u64)p.source_bytes) slot[j] = src[offset + j];
    }
  }
  finish_fetches();
  __syncthreads();

  const Places* gathers = (const Places*)(table + (stores + fetches + 1) / 2 * 2);
#pragma unroll(LANES <= 4 ? 2 : 1)
  for (int i = threadIdx.x; i < stores; i += THREADS) {
    const u64 entry = table[i];
    Target* row = (Target*)(dst + target) + (entry >> 28);
    const int chunk = entry >> 16 & 0xfff, phase = (u64)row / sizeof(Target) % LANES;
    const int start = chunk * LANES - phase;
    const bool whole = start >= 0 && start + LANES <= row_length;
    if (!whole && !(start < 0 ? starts_rows : ends_rows)) continue;  // whole in the tile beside

    const int gather = (phase >> (int)p.phase_shift) * (int)p.row_chunks + chunk;
    const Places low = gathers[gather], high = LANES > 8 ? gathers[gather + (int)p.gathers] : low;
    const u32 row_place = ((entry & 0xffff) + source_phase) * 0x10001;
    Source numbers[LANES];
    bool padding[LANES];
#pragma unroll
    for (int j = 0; j < LANES / 2; j++) {
      const u32 within = (j < 4 ? low : high).at[j % 4], marks = (within | row_place) & PADDING;
      u32 places = (within & ~PADDING) + (row_place & ~PADDING);
      places ^= places >> (int)p.swizzle & 0x700070;
      numbers[2 * j] = *(const Source*)((const u8*)tile + (places & 0xffff));
      numbers[2 * j + 1] = *(const Source*)((const u8*)tile + (places >> 16));
      padding[2 * j] = marks & 0xffff, padding[2 * j + 1] = marks >> 16;
    }
#if PER_CHANNEL
    Values values = convert_channels(numbers, padding, (const u8*)table, p, channel, i, gather);
#else
    Values values = convert_chunk(numbers, padding, [&](int) { return p.scale; });
#endif
    if (whole) {
      store_chunk(row + start, *(Chunk*)&values);
    } else {
#pragma unroll
      for (int j = 0; j < LANES; j++)
        if ((u32)(start + j) < (u32)row_length) (row + start)[j] = values.at[j];
    }
  }
}
