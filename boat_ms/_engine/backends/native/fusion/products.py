"""C for matrix products that are small, or thin on one side.

MindSpore's product is tuned for large squarish matrices. It pads a thin side and hands work between
threads, which takes about twice as long on the shapes that classifiers and convolutions give.
"""

from __future__ import annotations

import math

from boat_ms._engine.backends.native.fusion.blocks import Call, parallel

_SMALL = 1 << 20  # multiplications
_THIN = 64
_MOST_PACKED = 1 << 18  # entries of one matrix; more would not stay in the cache

#: One block of a product, held in registers. Its sizes are constants wherever it is inlined.
TILE = """
#ifdef __AVX512F__
enum { LANES = 16, MOST_ROWS = 12 };
#elif defined __AVX__
enum { LANES = 8, MOST_ROWS = 6 };
#else
enum { LANES = 4, MOST_ROWS = 6 };
#endif
#define UP(a, b) (((a) + (b) - 1) / (b))
typedef float Vector __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
/* Fused here alone: elsewhere a value must round the same however it is used. */
#ifdef __AVX512F__
#define MULTIPLY_ADD(a, b, c) __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4)
#elif defined __FMA__
#define MULTIPLY_ADD(a, b, c) __builtin_ia32_vfmaddps256(a, b, c)
#else
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#endif

/* Rows i... and columns j... of y[m][n] (+)= a[m][depth] b[depth][width], where width >= n. */
static inline __attribute__((always_inline)) void tile(
    int rows, int vectors, long i, long j, long m, long n, long width, long depth, int add,
    const float *a, long a_row, long a_depth, const float *b, float *y) {
  /* At an edge the block moves back inside, and stores only what is its own. */
  long top = i + rows > m ? m - rows : i;
  long left = j + vectors * LANES > width ? width - vectors * LANES : j;
  Vector sum[MOST_ROWS][2];
#pragma GCC unroll 12
  for (int r = 0; r < rows; r++) sum[r][0] = sum[r][1] = (Vector){0};
  for (long k = 0; k < depth; k++) {
    const Vector *row = (const Vector *)(b + k * width + left);
    /* A wide operand is walked in strides, which the processor does not foresee. */
    if (width > 64) __builtin_prefetch(row + 4), __builtin_prefetch(row + 5);
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++) {
      Vector factor = a[(top + r) * a_row + k * a_depth] - (Vector){0};
      sum[r][0] = MULTIPLY_ADD(factor, row[0], sum[r][0]);
      if (vectors > 1) sum[r][1] = MULTIPLY_ADD(factor, row[1], sum[r][1]);
    }
  }
  Vector done[MOST_ROWS][2];
#pragma GCC unroll 12
  for (int r = 0; r < rows; r++) done[r][0] = sum[r][0], done[r][1] = sum[r][1];
  for (long r = i - top; r < rows; r++) {
    float *to = y + (top + r) * n + left;
    if (left == j && j + vectors * LANES <= n) {
      for (int v = 0; v < vectors; v++) {
        if (add) ((Vector *)to)[v] += done[r][v];
        else ((Vector *)to)[v] = done[r][v];
      }
    } else {
      for (long c = j - left; c < vectors * LANES && left + c < n; c++)
        to[c] = (add ? to[c] : 0) + ((float *)done[r])[c];
    }
  }
}
"""


def product(call: Call) -> str | None:
    """``y = x0 @ x1``, or None where MindSpore's kernel is the better one."""
    (flip_a, flip_b), batch, (m, n) = call.attributes, math.prod(call.out[:-2]), call.out[-2:]
    k = call.shapes[0][-2 if flip_a else -1]
    threads = parallel(batch * m * n * k // 16)
    if call.dtype != "float32" or (batch * m * n * k > _SMALL and min(m, n) > _THIN):
        return None
    if n == 1 and flip_a and m > 1:  # as the transposed product, whose rows are contiguous
        return _tiled(("x1", "x0"), batch, (1, m, k), (False, False), threads)
    if (n == 1 and (m == 1 or not flip_a)) or (m == 1 and flip_b):
        return _dots(batch, m, n, k, threads)
    return _tiled(("x0", "x1"), batch, (m, n, k), (flip_a, flip_b), threads)


def _dots(batch: int, m: int, n: int, k: int, threads: bool) -> str:
    return f"""{"#pragma omp parallel for collapse(3)" * threads}
for (long b = 0; b < {batch}; b++) for (long i = 0; i < {m}; i++) for (long j = 0; j < {n}; j++) {{
{"double" if k > 4096 else "float"} sum = 0;
#pragma omp simd reduction(+:sum)
for (long k = 0; k < {k}; k++) sum += x0[(b * {m} + i) * {k} + k] * x1[(b * {n} + j) * {k} + k];
y[(b * {m} + i) * {n} + j] = sum;
}}"""


def _tiled(
    names: tuple[str, str],
    batch: int,
    sizes: tuple[int, int, int],
    flipped: tuple[bool, bool],
    threads: bool,
) -> str | None:
    (a, b), (m, n, k) = names, sizes
    # Rows of the right operand must be contiguous, and as long as the widest block.
    packing = flipped[1] or n < 32
    width = (16 if n <= 16 else max(n, 32)) if packing else n
    if packing and k * width > _MOST_PACKED:
        return None
    # A large right operand is read once, a few rows at a time.
    depth = 32 if k * width > 1 << 16 else min(k, 1024)
    entry = f"{b}[p * {k * n} + " + (f"j * {k} + k]" if flipped[1] else f"k * {n} + j]")
    pack = f"""#pragma omp for
for (long p = 0; p < {batch}; p++) for (long k = 0; k < {k}; k++) for (long j = 0; j < {n}; j++)
packed[(p * {k} + k) * {width} + j] = {entry};"""
    strides = (1, m) if flipped[0] else (k, 1)
    # A static schedule gives each block to the same thread in every pass, so none need wait.
    return f"""enum {{ ROWS = UP({m}, UP({m}, MOST_ROWS)), VECTORS = {n} > LANES ? 2 : 1 }};
float *packed = {f"calloc({batch * k * width}, 4)" if packing else "0"};
if ({int(packing)} && !packed) return 1;
{"#pragma omp parallel" * threads}
{{
{pack * packing}
for (long k = 0; k < {k}; k += {depth}) {{
#pragma omp for collapse(3) schedule(static) nowait
for (long p = 0; p < {batch}; p++) for (long i = 0; i < {m}; i += ROWS)
for (long j = 0; j < {n}; j += VECTORS * LANES)
tile(ROWS, VECTORS, i, j, {m}, {n}, {width}, {k} - k < {depth} ? {k} - k : {depth}, k > 0,
{a} + p * {m * k} + k * {strides[1]}, {strides[0]}, {strides[1]},
{"packed" if packing else b} + (p * {k} + k) * {width}, y + p * {m * n});
}}}}
free(packed);"""
