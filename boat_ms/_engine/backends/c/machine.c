/* Runs a program: launches its kernels and products, and repeats its loops. */

#include <fenv.h>
#include <string.h>

enum { FUSED, PRODUCT, ENTER, REPEAT, HOST, END };
enum { DONE, PAUSED, NEEDS_HOST, BAD_INDEX };
/* The first slots. The others are pointers, and the counters of loops. */
enum { POSITION, LIMIT };

typedef struct { int64 kind, length, work; } Header;
typedef KERNEL((*Kernel));

/* An axis that a kernel covers a block at a time, and which of the loops steps through it. */
typedef struct { int64 size, block, loop; } Tiled;
typedef struct { Address address; int64 part_stride; } Operand;
/* The loops over tiles end with those that are reduced over, which are cut into `parts`. After the
   operands come each loop's count and its stride in each operand, and then the kernel's `s`. */
typedef struct {
  int64 kernel, operands, loops, kept, reduced, parts, tasks;
  Tiled rows, columns;
  Operand operand[];
} Fused;
typedef struct { const Fused *fused; const int64 *slots; Kernel kernel; _Atomic int bad; } Launch;

static void run_tiles(void *job, int64 task) {
  Launch *launch = job;
  const Fused *f = launch->fused;
  const int64 *slots = launch->slots, n = f->operands, *loops = (const int64 *)(f->operand + n);
  const int64 *s = loops + f->loops * (n + 1), units = f->kept * f->parts;
  char *p[n];
  int64 at[f->loops];
  for (int64 unit = units * task / f->tasks; unit < units * (task + 1) / f->tasks; unit++) {
    int64 part = unit / f->kept, start = f->reduced * part / f->parts;
    int64 count = f->reduced * (part + 1) / f->parts - start;
    int64 rest = unit % f->kept * f->reduced + start;
    for (int64 i = 0; i < n; i++) p[i] = AT(f->operand[i].address) + part * f->operand[i].part_stride;
    for (int64 d = f->loops - 1; d >= 0; d--) {
      const int64 *loop = loops + d * (n + 1);
      at[d] = rest % loop[0], rest /= loop[0];
      if (at[d]) for (int64 i = 0; i < n; i++) p[i] += at[d] * loop[i + 1];
    }
    for (int64 tile = 0;;) {
      int64 rows = MIN(f->rows.block, f->rows.size - at[f->rows.loop] * f->rows.block);
      int64 columns = MIN(f->columns.block, f->columns.size - at[f->columns.loop] * f->columns.block);
      if (launch->kernel(p, s, rows, columns, tile == 0, &boat_functions)) launch->bad = 1;
      if (++tile == count) break;
      for (int64 d = f->loops - 1, step = 0; step != 1; d--) {
        const int64 *loop = loops + d * (n + 1);
        step = at[d] + 1 < loop[0] ? 1 : -at[d];
        at[d] += step;
        for (int64 i = 0; i < n; i++) p[i] += step * loop[i + 1];
      }
    }
  }
}

static int run_fused(const Fused *f, const int64 *slots, const Kernel *kernels) {
  if (f->kept * f->reduced == 1) {
    char *p[f->operands];
    for (int64 i = 0; i < f->operands; i++) p[i] = AT(f->operand[i].address);
    const int64 *s = (const int64 *)(f->operand + f->operands) + f->loops * (f->operands + 1);
    return kernels[f->kernel](p, s, f->rows.size, f->columns.size, 1, &boat_functions);
  }
  Launch launch = {f, slots, kernels[f->kernel], 0};
  boat_parallel(run_tiles, &launch, f->tasks);
  return launch.bad;
}

/* A slot that points to the present row of an array. */
typedef struct { int64 slot; Address array; int64 stride, written; } Row;
/* `repeat` is the distance to the loop's Repeat, and `enter` the distance back. */
typedef struct { int64 counter, length, reverse, repeat, rows; Row row[]; } Enter;
typedef struct { int64 enter; Address until; int64 flags; } Repeat;

/* Points the rows at the next iteration, if there is one. */
static int advance(const Enter *loop, int64 *slots) {
  int64 count = MIN(loop->length, slots[LIMIT]), k = slots[loop->counter]++;
  if (k >= count) return 0;
  for (const Row *row = loop->row; row < loop->row + loop->rows; row++)
    slots[row->slot] = (int64)(AT(row->array) + (loop->reverse ? count - 1 - k : k) * row->stride);
  return 1;
}

static int enter(const Enter *loop, int64 *slots) {
  int64 count = MIN(loop->length, slots[LIMIT]);
  for (const Row *row = loop->row; row < loop->row + loop->rows; row++)
    if (row->written) memset(AT(row->array) + count * row->stride, 0, (loop->length - count) * row->stride);
  slots[loop->counter] = 0;
  return advance(loop, slots);
}

static int interpret(const int64 *code, int64 *slots, const Kernel *kernels, int64 patience) {
  while (patience >= 0) {
    const int64 *at = code + slots[POSITION], *fields = at + sizeof(Header) / sizeof *at;
    const Header *header = (const Header *)at;
    slots[POSITION] += header->length, patience -= header->work;
    switch (header->kind) {
    case FUSED:
      if (run_fused((const Fused *)fields, slots, kernels)) return BAD_INDEX;
      break;
    case PRODUCT:
      boat_product(fields, slots);
      break;
    case ENTER:
      if (!enter((const Enter *)fields, slots)) slots[POSITION] += ((const Enter *)fields)->repeat;
      break;
    case REPEAT: {
      const Repeat *repeat = (const Repeat *)fields;
      if (repeat->flags && !memchr(AT(repeat->until), 0, repeat->flags)) break;
      const Header *start = (const Header *)(at - repeat->enter);
      if (advance((const Enter *)(start + 1), slots)) slots[POSITION] = at - code - repeat->enter + start->length;
      break;
    }
    case HOST:
      return NEEDS_HOST;
    case END:
      return DONE;
    }
  }
  return PAUSED;
}

/* Goes on from slots[POSITION]. It pauses after `patience` work, so that Python sees a Ctrl-C. */
int boat_run(const int64 *code, int64 *slots, const Kernel *kernels, int64 patience) {
  fenv_t before; /* some of MindSpore's kernels leave their thread flushing subnormals to zero */
  fegetenv(&before);
  fesetenv(FE_DFL_ENV);
  int status = interpret(code, slots, kernels, patience);
  fesetenv(&before);
#ifdef __AVX__
  __builtin_ia32_vzeroupper(); /* kernels leave it out, and the caller's SSE code would be slow */
#endif
  return status;
}
