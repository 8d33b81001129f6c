/* Tensor contractions in float32: c[batch, i, j] = sum over k of a[batch, i, k] b[batch, k, j].

   Each of the four indices may stand for several axes with any strides, so transposed operands and
   the overlapping windows of a convolution are read where they lie. products.py chooses the blocks. */

#if LANES == 16 || defined __aarch64__
#define WIDEST 4 /* vectors in a tile, with 32 registers */
#else
#define WIDEST 2
#endif
enum { TALLEST = 8, MOST_ROWS = 256, MOST_DEPTH = 1024, PANEL = 20480, SLAB_ROWS = 128, SLAB_DEPTH = 256 };
enum { STRIP = SLAB_DEPTH + 2 }; /* so that strips start in different sets of the cache */
enum { A, B, C };
enum { FLOAT32, FLOAT16, BFLOAT16 };

typedef struct { int64 size, stride[3]; } Axis;
/* Some of the product's axes, from the outermost, and the length of the blocks that it is cut into. */
typedef struct { int64 first, axes, size, block; } Index;
/* The sum is cut into `parts`, whose results lie `part_stride` apart. With `pack_a`, a is copied
   into a slab. With `in_place`, b is packed only where it must be. What lies `ahead` of the
   entries of b that are read is prefetched. */
typedef struct {
  Address a, b, c;
  int64 b_type, pack_a, in_place, ahead, vectors, parts, part_stride, tasks;
  Index batch, rows, columns, depth;
  Axis axis[];
} Product;
typedef struct { const Product *product; const int64 *slots; } Job;

/* Where entries start, ..., start + count - 1 of an index lie in an operand. */
static __attribute__((noinline)) void locate(
    const Product *p, const Index *index, int operand, int64 start, int64 count, int64 *offsets) {
  const Axis *first = p->axis + index->first, *last = first + index->axes - 1;
  int64 at[index->axes], offset = 0, step = last->stride[operand];
  for (int64 d = index->axes - 1; d >= 0; d--) {
    at[d] = d && start ? start % first[d].size : start, offset += at[d] * first[d].stride[operand];
    if (d && start) start /= first[d].size;
  }
  for (int64 *end = offsets + count;;) {
    int64 d = index->axes - 1, run = MIN(last->size - at[d], end - offsets);
    for (int64 i = 0; i < run; i++) *offsets++ = offset + i * step;
    if (offsets == end) return;
    do offset -= at[d] * first[d].stride[operand], at[d--] = 0;
    while (++at[d] == first[d].size && (offset += first[d].stride[operand], 1));
    offset += first[d].stride[operand];
  }
}

/* A block of the result that stays in registers. Rows of b are contiguous and fill whole vectors. */
typedef struct {
  const float *a, *b;
  float *c;
  const int64 *a_depth, *b_depth, *c_columns;
  int64 depth, columns, adding, contiguous, ahead;
} Tile;

static __attribute__((noinline)) void store_ragged(
    const Tile *t, const int64 *c_rows, int64 rows, const float *sums, int64 width) {
  for (int64 r = 0; r < rows; r++, sums += width) {
    float *c = t->c + c_rows[r];
    if (t->contiguous)
      for (int64 j = 0; j < t->columns; j += LANES) {
        int n = MIN(LANES, t->columns - j);
        Floats sum = *(Floats *)(sums + j);
        if (t->adding) sum += LOAD4(float32, c + t->c_columns[0] + j, n);
        STORE4(float32, c + t->c_columns[0] + j, n, sum);
      }
    else if (t->adding) for (int64 j = 0; j < t->columns; j++) c[t->c_columns[j]] += sums[j];
    else for (int64 j = 0; j < t->columns; j++) c[t->c_columns[j]] = sums[j];
  }
}

#define UNROLLED(i, n) _Pragma("GCC unroll 16") for (int i = 0; i < n; i++)
#define TILE(height, width) \
  static void tile_##height##_##width(const Tile *t, const int64 *a_rows, const int64 *c_rows, int64 rows) { \
    const float *a[height], *b = t->b, *ahead = b + t->ahead; \
    const int64 *a_depth = t->a_depth + t->depth, *b_depth = t->b_depth + t->depth; \
    Floats sum[height * width], row[width]; \
    UNROLLED(r, height) { a[r] = t->a + a_rows[r]; __asm__("" : "+r"(a[r])); } \
    UNROLLED(i, height * width / 2) sum[2 * i] = sum[2 * i + 1] = (Floats){0}; \
    int64 k = -t->depth; \
    do { \
      if (height < 8) UNROLLED(line, width * LANES / 16) __builtin_prefetch(ahead + b_depth[k] + 16 * line); \
      UNROLLED(v, width) row[v] = ((const u_float32 *)(b + b_depth[k]))[v]; \
      UNROLLED(r, height) UNROLLED(v, width) sum[r * width + v] += a[r][a_depth[k]] * row[v]; \
    } while (++k); \
    if (t->contiguous && rows == height && t->columns == width * LANES) { \
      float *c = t->c + t->c_columns[0]; \
      if (t->adding) UNROLLED(r, height) UNROLLED(v, width) sum[r * width + v] += ((u_float32 *)(c + c_rows[r]))[v]; \
      UNROLLED(r, height) UNROLLED(v, width) ((u_float32 *)(c + c_rows[r]))[v] = sum[r * width + v]; \
    } else { \
      Floats sums[height * width]; \
      UNROLLED(r, height) UNROLLED(v, width) sums[r * width + v] = sum[r * width + v]; \
      store_ragged(t, c_rows, rows, (float *)sums, width * LANES); \
    } \
  }

/* For each width, the tallest tile that fits the registers, and a lower one for the last rows. */
typedef void (*Multiply)(const Tile *, const int64 *, const int64 *, int64);
TILE(8, 1) TILE(4, 1) TILE(4, 2)
#if WIDEST == 4
TILE(8, 2) TILE(6, 3) TILE(4, 3) TILE(6, 4) TILE(4, 4)
static const struct { int64 height; Multiply tall, low; } tiles[] = {
    {8, tile_8_1, tile_4_1}, {8, tile_8_2, tile_4_2}, {6, tile_6_3, tile_4_3}, {6, tile_6_4, tile_4_4}};
#else
TILE(6, 2)
static const struct { int64 height; Multiply tall, low; } tiles[] = {
    {8, tile_8_1, tile_4_1}, {6, tile_6_2, tile_4_2}};
#endif

static int is_contiguous(const int64 *offsets, int64 count) {
  for (int64 i = 1; i < count; i++) if (offsets[i] != offsets[0] + i) return 0;
  return 1;
}

/* Whether the entries lie side by side. If so, only the first offset need be given. */
static int locate_run(const Product *p, const Index *index, int operand, int64 start, int64 count, int64 *offsets) {
  if (index->axes == 1 && p->axis[index->first].stride[operand] == 1) return *offsets = start, 1;
  locate(p, index, operand, start, count, offsets);
  return is_contiguous(offsets, count);
}

/* The first n of the entries of b from this offset on, as float32. */
INLINE Floats read(const char *b, int64 type, int64 offset, int n) {
  if (LIKELY(type == FLOAT32)) return LOAD4(float32, (float *)b + offset, n);
  v_uint16 bits = LOAD(uint16, (uint16 *)b + offset, n);
  return type == FLOAT16 ? from_float16(bits) : from_bfloat16(bits);
}

#define ZIPPED(l, start) (start + (l) / 2 + (l) % 2 * LANES)

static __attribute__((noinline)) void transpose(Floats *square, float *to, int64 width) {
  Floats x[LANES], y[LANES];
  UNROLLED(i, LANES) x[i] = square[i];
  UNROLLED(round, __builtin_ctz(LANES)) {
    UNROLLED(i, LANES / 2) {
      y[2 * i] = SHUFFLE(x[i], x[i + LANES / 2], ZIPPED, 0);
      y[2 * i + 1] = SHUFFLE(x[i], x[i + LANES / 2], ZIPPED, LANES / 2);
    }
    UNROLLED(i, LANES) x[i] = y[i];
  }
  UNROLLED(i, LANES) *(Floats *)(to + i * width) = x[i];
}

/* Copies a block of b into rows of `width` floats, padded with zeros. */
static __attribute__((noinline)) void pack(float *panel, int64 width, const char *b, int64 type,
    const int64 *depths, int64 depth, const int64 *columns, int64 count, int contiguous) {
  if (contiguous) {
    for (int64 k = 0; k < depth; k++)
      for (int64 j = 0; j < count; j += LANES) {
        int n = MIN(LANES, count - j);
        __builtin_prefetch(b + (depths[MIN(k + 8, depth - 1)] + columns[0] + j) * (type == FLOAT32 ? 4 : 2));
        *(Floats *)(panel + k * width + j) = read(b, type, depths[k] + columns[0] + j, n);
      }
    return;
  }
  int transposed = is_contiguous(depths, depth);
  for (int64 j = 0; j < count; j += LANES) {
    int m = MIN(LANES, count - j);
    Floats square[LANES];
    for (int i = m; i < LANES; i++) square[i] = (Floats){0};
    for (int64 k = 0; k < depth; k += transposed ? LANES : 1) {
      Floats *to = (Floats *)(panel + k * width + j);
      if (transposed) {
        int n = MIN(LANES, depth - k);
        for (int i = 0; i < m; i++) square[i] = read(b, type, depths[k] + columns[j + i], n);
        transpose(square, (float *)to, width);
      } else if (type == FLOAT32) {
        *to = (Floats){0};
        for (int i = 0; i < m; i++) ((float *)to)[i] = ((float *)b)[depths[k] + columns[j + i]];
      } else {
        v_uint16 bits = EACH(uint16, m, ((uint16 *)b)[depths[k] + columns[j + l]]);
        *to = read((char *)&bits, type, 0, LANES);
      }
    }
  }
}

/* Copies a block of a transposed a into strips of LANES rows, which a tile reads in order. */
static __attribute__((noinline)) void pack_slab(
    float *slab, const float *a, const int64 *depths, int64 depth, int64 rows) {
  for (int64 k = 0; k < depth; k++)
    for (int64 r = 0; r < rows; r += LANES) {
      int n = MIN(LANES, rows - r);
      __builtin_prefetch(a + depths[MIN(k + 4, depth - 1)] + r);
      *(Floats *)(slab + r * STRIP + k * LANES) = LOAD4(float32, a + depths[k] + r, n);
    }
}

static int64 blocks(const Index *index) { return (index->size + index->block - 1) / index->block; }

static void multiply_blocks(void *argument, int64 task) {
  const Job *job = argument;
  const Product *p = job->product;
  const int64 *slots = job->slots, across = blocks(&p->columns), down = blocks(&p->rows);
  const int64 units = p->batch.size * p->parts * down * across, width = p->vectors * LANES;
  const int64 size = p->b_type == FLOAT32 ? 4 : 2;
  const int64 column_stride = p->axis[p->columns.first + p->columns.axes - 1].stride[B];
  _Alignas(64) float panel[PANEL + LANES * WIDEST * LANES];
  _Alignas(64) float slab[SLAB_ROWS * STRIP];
  int64 slab_rows[SLAB_ROWS + TALLEST], slab_depth[SLAB_DEPTH];
  for (int64 k = 0; p->pack_a && k < SLAB_DEPTH; k++) slab_depth[k] = k * LANES;
  int64 a_rows[MOST_ROWS + TALLEST], c_rows[MOST_ROWS], b_columns[WIDEST * LANES], c_columns[WIDEST * LANES];
  int64 a_depth[MOST_DEPTH], b_depth[MOST_DEPTH], panel_depth[MOST_DEPTH];
  int64 known_top = -1, known_k = -1, known_left = -1, known_width = 0;
  const char *packed = 0;
  int b_contiguous = 0;
  Tile t = {.a_depth = p->pack_a ? slab_depth : a_depth, .c_columns = c_columns, .ahead = p->ahead};
  for (int64 unit = units * task / p->tasks; unit < units * (task + 1) / p->tasks; unit++) {
    int64 left = unit % across * p->columns.block, top = unit / across % down * p->rows.block;
    int64 part = unit / across / down % p->parts, batch = unit / across / down / p->parts, start[3];
    int64 right = MIN(left + p->columns.block, p->columns.size), rows = MIN(p->rows.block, p->rows.size - top);
    for (int operand = A; operand <= C; operand++) locate(p, &p->batch, operand, batch, 1, start + operand);
    if (top != known_top) {
      locate(p, &p->rows, A, known_top = top, rows, a_rows);
      locate(p, &p->rows, C, top, rows, c_rows);
      for (int64 r = rows; r < rows + TALLEST; r++) a_rows[r] = a_rows[rows - 1];
      for (int64 r = 0; p->pack_a && r < rows + TALLEST; r++)
        slab_rows[r] = MIN(r, rows - 1) / LANES * LANES * STRIP + MIN(r, rows - 1) % LANES;
    }
    const char *b = AT(p->b) + start[B] * size;
    const float *a = (float *)AT(p->a) + start[A];
    t.a = p->pack_a ? slab : a, t.c = (float *)AT(p->c) + start[C] + part * p->part_stride;
    t.adding = 0;
    int64 end = p->depth.size * (part + 1) / p->parts;
    for (int64 k = p->depth.size * part / p->parts; k < end; k += t.depth, t.adding = 1) {
      t.depth = MIN(p->depth.block, end - k);
      if (k != known_k) {
        locate(p, &p->depth, A, known_k = k, t.depth, a_depth);
        locate(p, &p->depth, B, k, t.depth, b_depth);
        packed = 0;
      }
      if (p->pack_a) pack_slab(slab, a + a_rows[0], a_depth, t.depth, rows);
      for (int64 j = left; j < right; j += width) {
        t.columns = MIN(width, right - j);
        if (j != known_left) {
          b_contiguous = locate_run(p, &p->columns, B, known_left = j, t.columns, b_columns);
          t.contiguous = locate_run(p, &p->columns, C, j, t.columns, c_columns);
          packed = 0;
        }
        int64 vectors = (t.columns + LANES - 1) / LANES, height = tiles[vectors - 1].height;
        if (p->in_place && t.columns % LANES == 0 && b_contiguous) {
          t.b = (float *)b + b_columns[0], t.b_depth = b_depth;
        } else {
          if (packed != b)
            pack(panel, width, packed = b, p->b_type, b_depth, t.depth, b_columns, t.columns, b_contiguous);
          for (; known_width < t.depth; known_width++) panel_depth[known_width] = known_width * width;
          t.b = panel, t.b_depth = panel_depth;
        }
        /* What the next panel will be packed from is fetched a few rows or columns for each tile. */
        int64 line = 0, lines = t.b != panel || j + width >= right ? 0 : b_contiguous ? t.depth : t.columns;
        int64 share = lines * height / rows + 1, length = (b_contiguous ? width : t.depth) * size;
        const int64 *starts = b_contiguous ? b_depth : b_columns;
        const char *next = b + ((b_contiguous ? b_columns : b_depth)[0] + width * column_stride) * size;
        for (int64 r = 0, n; r < rows; r += n) {
          for (int64 stop = MIN(line + share, lines); line < stop; line++)
            for (int64 i = 0; i < length; i += 64) __builtin_prefetch(next + starts[line] * size + i, 0, 2);
          n = rows - r == 8 && height < 8 ? 4 : MIN(height, rows - r);
          Multiply multiply = n > 4 ? tiles[vectors - 1].tall : tiles[vectors - 1].low;
          multiply(&t, (p->pack_a ? slab_rows : a_rows) + r, c_rows + r, n);
        }
      }
    }
  }
}

void boat_product(const int64 *fields, const int64 *slots) {
  Job job = {(const Product *)fields, slots};
  boat_parallel(multiply_blocks, &job, job.product->tasks);
}

const int boat_target[] = {LANES, WIDEST};
