/* Vectors of LANES entries of any type, in the vector extension that GCC and Clang share. */

#if defined __AVX512F__
#define LANES 16
#elif defined __AVX2__
#define LANES 8
#else
#define LANES 4
#endif

/* No standard header is included, since reading one takes as long as compiling several kernels. */
typedef float float32;
typedef double float64;
typedef __INT8_TYPE__ int8;
typedef __INT16_TYPE__ int16;
typedef __INT32_TYPE__ int32;
typedef __INT64_TYPE__ int64;
typedef __UINT8_TYPE__ uint8;
typedef __UINT16_TYPE__ uint16;
typedef __UINT32_TYPE__ uint32;
typedef __UINT64_TYPE__ uint64;

/* v_T is a vector of T, and u_T one that may lie anywhere among other T. */
#define VECTOR(T) \
  typedef T v_##T __attribute__((vector_size(LANES * sizeof(T)))); \
  typedef T u_##T __attribute__((vector_size(LANES * sizeof(T)), aligned(1), may_alias));
VECTOR(float32) VECTOR(float64)
VECTOR(int8) VECTOR(int16) VECTOR(int32) VECTOR(int64)
VECTOR(uint8) VECTOR(uint16) VECTOR(uint32) VECTOR(uint64)
typedef v_float32 Floats;

#define INLINE static inline __attribute__((always_inline))
#define LIKELY(x) __builtin_expect(x, 1)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define CONVERT(T, x) __builtin_convertvector(x, v_##T)
#define SPLAT(T, x) ((T)(x) - (v_##T){0})
#define EACH(T, n, value) ({ v_##T each = {0}; for (int l = 0; l < n; l++) each[l] = value; each; })

/* F(l, k) for each lane l. */
#define FOUR(F, k, l) F(l, k), F(l + 1, k), F(l + 2, k), F(l + 3, k)
#if LANES == 16
#define BY_LANE(F, k) FOUR(F, k, 0), FOUR(F, k, 4), FOUR(F, k, 8), FOUR(F, k, 12)
#elif LANES == 8
#define BY_LANE(F, k) FOUR(F, k, 0), FOUR(F, k, 4)
#else
#define BY_LANE(F, k) FOUR(F, k, 0)
#endif
#define PARTNER(l, k) ((l) ^ (k))
#define IOTA ((v_int32){BY_LANE(PARTNER, 0)})

/* A truth value fills its lane with ones or zeros, as a comparison does. */
#define TRUTH(comparison) ((v_uint32)CONVERT(int32, comparison))
#define MASK_FOR(x, mask) __builtin_convertvector((v_int32)(mask), __typeof__((x) == (x)))
#define BLEND(mask, a, b) ({ __typeof__(mask) chosen = mask; \
  (__typeof__(a))((chosen & (__typeof__(chosen))(a)) | (~chosen & (__typeof__(chosen))(b))); })
#define SELECT(truth, a, b) BLEND(MASK_FOR(a, truth), a, b)

/* Lane l of the result is lane F(l, k) of a and b, laid end to end. */
#ifdef __clang__
#define SHUFFLE(a, b, F, k) __builtin_shufflevector(a, b, BY_LANE(F, k))
#else
#define SHUFFLE(a, b, F, k) __builtin_shuffle(a, b, MASK_FOR(a, ((v_int32){BY_LANE(F, k)})))
#endif

/* Loads and stores touch the first n lanes only. The others read as zero. */
#define GATHER(T, p, step, n) EACH(T, n, (p)[l * (step)])
#define SPREAD(T, p, step, n, x) ({ v_##T all = x; for (int l = 0; l < n; l++) (p)[l * (step)] = all[l]; })
#define LOAD(T, p, n) (LIKELY(n == LANES) ? (v_##T)*(u_##T *)(p) : GATHER(T, p, 1, n))
#define STORE(T, p, n, x) \
  ({ v_##T one = x; if (LIKELY(n == LANES)) *(u_##T *)(p) = one; else SPREAD(T, p, 1, n, one); })

/* The same for entries of four bytes, which x86 can mask. */
#if LANES == 16
#define LOAD4(T, p, n) ((v_##T)__builtin_ia32_loadups512_mask((float *)(p), (Floats){0}, (1 << n) - 1))
#define STORE4(T, p, n, x) __builtin_ia32_storeups512_mask((float *)(p), (Floats)(x), (1 << n) - 1)
#elif LANES == 8
#define LOAD4(T, p, n) ((v_##T)__builtin_ia32_maskloadps256((Floats *)(p), IOTA < n))
#define STORE4(T, p, n, x) ({ if (LIKELY(n == LANES)) *(u_##T *)(p) = x; \
  else __builtin_ia32_maskstoreps256((Floats *)(p), IOTA < n, (Floats)(x)); })
#else
#define LOAD4 LOAD
#define STORE4 STORE
#endif

/* Indices of the first n lanes. One that is out of range sets `bad`, and becomes zero. */
#define CHECKED(index, size, n) ({ v_int32 live = (index) & (IOTA < n); \
  v_int32 wrong = (v_uint32)live >= (uint32)(size); bad |= wrong; live & ~wrong; })

INLINE Floats from_bfloat16(v_uint16 x) { return (Floats)(CONVERT(uint32, x) << 16); }

INLINE v_uint16 to_bfloat16(Floats x) {
  v_uint32 bits = (v_uint32)x, nearest_even = bits + 0x7fff + (bits >> 16 & 1);
  return CONVERT(uint16, BLEND(x != x, bits | 0x400000, nearest_even) >> 16);
}

INLINE Floats from_float16(v_uint16 x) {
  v_int32 bits = CONVERT(int32, x), size = bits & 0x7fff;
  v_int32 normal = (size << 13) + (112 << 23) + ((size >= 0x7c00) & 112 << 23);
  v_int32 subnormal = (v_int32)(CONVERT(float32, size) * 0x1p-24f);
  return (Floats)(BLEND(size < 0x400, subnormal, normal) | (bits ^ size) << 16);
}

INLINE v_uint16 to_float16(Floats x) {
  v_int32 size = (v_int32)x & 0x7fffffff;
  v_int32 normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  v_int32 subnormal = (v_int32)((Floats)size + 0.5f) & 0x7ff; /* the sum rounds to 2^-24 */
  v_int32 bits = BLEND(size < 113 << 23, subnormal, normal);
  bits = BLEND(size >= 143 << 23, 0x7c00 | ((x != x) & 0x200), bits);
  return CONVERT(uint16, bits | ((v_int32)x >> 16 & 0x8000));
}

INLINE int64 integer_quotient(int64 a, int64 b) {
  return b == 0 ? 0 : b == -1 ? -a : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

INLINE int64 integer_power(int64 base, int64 exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  int64 result = 1;
  for (uint64 rest = exponent; rest; rest >>= 1, base *= base) result *= rest & 1 ? base : 1;
  return result;
}

/* Not floor(a / b), whose quotient may round up to a whole number. */
INLINE double real_quotient(double a, double b) {
  double rest = __builtin_fmod(a, b);
  return b == 0 ? a / b : __builtin_rint((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
}

INLINE double real_softplus(double x) {
  return (x < 0 ? 0 : x) + __builtin_log1p(__builtin_exp(-__builtin_fabs(x)));
}

/* The functions of functions.c. */
typedef Floats (*Function)(Floats);
typedef struct {
  Function exp, expm1, log, log1p, sqrt, sin, cos, tanh, sigmoid, softplus, erf, floor;
} Functions;

/* A fused kernel works on one tile of rows and columns. `p` points to each operand's corner, `s`
   has strides and sizes, and `first` says that reductions start here. True for a bad index. */
#define KERNEL(name) \
  int name(char **p, const int64 *s, int64 rows, int64 columns, int first, const Functions *f)
