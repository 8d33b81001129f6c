/* What the parts of the runtime share. A program is an array of int64, written by encoding.py. */

/* Memory at an offset in bytes from one of the program's pointers. */
typedef struct { int64 slot, offset; } Address;
#define AT(address) ((char *)slots[(address).slot] + (address).offset)

/* Runs task(job, i) for each i < count, on any threads. */
typedef void (*Task)(void *job, int64 index);
void boat_parallel(Task task, void *job, int64 count);

void boat_product(const int64 *fields, const int64 *slots);
extern const Functions boat_functions;
