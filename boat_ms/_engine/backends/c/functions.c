/* Elementary functions of float32 vectors, to a few units in the last place. */

#define LN2_HIGH 0.693359375f /* so few bits that its whole multiples are exact */
#define LN2_LOW -2.12194440e-4f
#define ROUNDER 0x1.8p23f /* adding this leaves the nearest whole number in the low bits */
#define NUMBER(x) SPLAT(float32, x)
#define SIGN(x) ((v_uint32)(x) & 0x80000000u)
#define FLIP(x, sign) ((Floats)((v_uint32)(x) ^ (sign)))
#define ABS(x) FLIP(x, SIGN(x))
#define CAPPED(x, most) BLEND((x) > (most), NUMBER(most), x)
/* By Horner's rule, from the highest power. */
#define POLYNOMIAL(x, ...) ({ const float terms[] = {__VA_ARGS__}; Floats at = x, sum = NUMBER(terms[0]); \
  _Pragma("GCC unroll 8") for (unsigned i = 1; i < sizeof terms / 4; i++) sum = sum * at + terms[i]; sum; })

INLINE Floats two_to(v_int32 n) { return (Floats)((v_uint32)(n + 127) << 23); }

/* q and n such that exp(x) = (1 + q) 2^n. */
INLINE Floats reduced_exp(Floats x, v_int32 *n) {
  Floats shifted = x * 1.44269504f + ROUNDER, whole = shifted - ROUNDER;
  Floats r = x - whole * LN2_HIGH - whole * LN2_LOW;
  *n = (v_int32)shifted - (v_int32)NUMBER(ROUNDER);
  return r + r * r * POLYNOMIAL(r, 1 / 5040.f, 1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f);
}

static Floats exp_of(Floats x) {
  v_int32 n, vanishes = x < -104; /* an underflow is slow on some processors */
  Floats q = reduced_exp((Floats)((v_int32)CAPPED(x, 89) & ~vanishes), &n);
  return (Floats)((v_int32)((q + 1) * two_to(n >> 1) * two_to(n - (n >> 1))) & ~vanishes);
}

static Floats expm1_of(Floats x) {
  v_int32 n;
  Floats q = reduced_exp(-CAPPED(-CAPPED(x, 89), 20), &n), half = two_to(n - 1);
  return (q * half + (half - 0.5f)) * 2;
}

static Floats tanh_of(Floats x) {
  v_int32 n;
  Floats q = reduced_exp(2 * CAPPED(ABS(x), 10), &n), grown = q * two_to(n) + (two_to(n) - 1);
  return FLIP(grown / (grown + 2), SIGN(x));
}

static Floats sigmoid_of(Floats x) { return 1 / (1 + exp_of(-x)); }

static Floats log_of(Floats x) {
  v_int32 tiny = x < 0x1p-126f, bits = (v_int32)BLEND(tiny, x * 0x1p23f, x);
  v_int32 n = (bits - (v_int32)NUMBER(0.70710678f)) >> 23;
  /* x = m 2^n with m near 1, and log(m) = 2 atanh(s). */
  Floats m = (Floats)((v_uint32)bits - ((v_uint32)n << 23)), s = (m - 1) / (m + 1);
  Floats whole = CONVERT(float32, n - (tiny & 23));
  Floats rest = s * s * s * POLYNOMIAL(s * s, 2 / 9.f, 2 / 7.f, 2 / 5.f, 2 / 3.f) + whole * LN2_LOW;
  Floats edge = BLEND(x < 0, NUMBER(__builtin_nanf("")), BLEND(x == 0, NUMBER(-__builtin_inff()), x));
  return BLEND((x > 0) & (x < __builtin_inff()), whole * LN2_HIGH + (2 * s + rest), edge);
}

static Floats log1p_of(Floats x) {
  Floats sum = 1 + x, lost = (x - (sum - 1)) / sum;
  return log_of(sum) + BLEND(lost == lost, lost, NUMBER(0));
}

static Floats softplus_of(Floats x) { return BLEND(x < 0, NUMBER(0), x) + log1p_of(exp_of(-ABS(x))); }

/* Fits of erf(x) / x below 1, and of log(erfc(x)) from 1 to 4. */
static Floats erf_of(Floats x) {
  Floats size = CAPPED(ABS(x), 4);
  Floats near = size * POLYNOMIAL(size * size, 7.87587511e-5f, -8.0168643e-4f, 5.18908743e-3f,
                                  -0.026854212f, 0.112835947f, -0.376126267f, 1.12837917f);
  v_int32 n;
  Floats q = reduced_exp(POLYNOMIAL(size - 1, 1.52217947e-4f, -1.69795867e-3f, 9.71476924e-3f,
                                    -0.0413939953f, -0.843146663f, -2.63896402f, -1.84960558f), &n);
  return FLIP(BLEND(size < 1, near, 1 - (q + 1) * two_to(n)), SIGN(x));
}

/* sin(x + quarters pi / 2) */
static __attribute__((noinline)) Floats wave(Floats x, int quarters) {
  Floats shifted = x * 0.636619772f + ROUNDER, whole = shifted - ROUNDER;
  Floats r = x - whole * 1.5703125f - whole * 4.837512969970703e-4f - whole * 7.54978995e-8f, s = r * r;
  Floats sine = r + r * s * POLYNOMIAL(s, 1 / 362880.f, -1 / 5040.f, 1 / 120.f, -1 / 6.f);
  Floats cosine = POLYNOMIAL(s, -1 / 3628800.f, 1 / 40320.f, -1 / 720.f, 1 / 24.f, -0.5f, 1);
  v_uint32 quadrant = (v_uint32)shifted + quarters;
  Floats y = FLIP(BLEND((quadrant & 1) == 0, sine, cosine), (quadrant & 2) << 30);
  for (int l = 0; l < LANES; l++) /* beyond this, three parts of pi / 2 are too few */
    if (!LIKELY(__builtin_fabsf(x[l]) < 4096)) y[l] = quarters ? __builtin_cosf(x[l]) : __builtin_sinf(x[l]);
  return y;
}

static Floats sin_of(Floats x) { return wave(x, 0); }
static Floats cos_of(Floats x) { return wave(x, 1); }

static Floats floor_of(Floats x) {
  Floats nearest = FLIP((ABS(x) + 0x1p23f) - 0x1p23f, SIGN(x));
  return BLEND(ABS(x) < 0x1p23f, BLEND(nearest > x, nearest - 1, nearest), x);
}

static Floats sqrt_of(Floats x) {
#if LANES > 4
  __asm__("vsqrtps %0, %0" : "+x"(x));
#elif defined __aarch64__
  __asm__("fsqrt %0.4s, %0.4s" : "+w"(x));
#else
  x = EACH(float32, LANES, __builtin_sqrtf(x[l]));
#endif
  return x;
}

const Functions boat_functions = {exp_of, expm1_of, log_of, log1p_of, sqrt_of, sin_of, cos_of,
                                  tanh_of, sigmoid_of, softplus_of, erf_of, floor_of};
