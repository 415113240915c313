/* One function of up to two strided operands, for the torch ops that a model runs between ours. */
#include "calls.h"
#include "functions.h"

#define AXES ((int)(sizeof((Elementwise){0}.sizes) / sizeof(i64)))
#define LEAST_SHARE 4096 /* elements: fewer cost less than their trip to another core's cache */

INLINE vf gather(const float *x, i64 stride, i64 n) {
    if (stride == 0) return splat(*x);
    if (stride == 1) return load_n(x, n);
    vf lanes = splat(0);
    UNROLL for (int i = 0; i < LANES; i++)
        if (i < n) lanes[i] = x[i * stride];
    return lanes;
}

INLINE void scatter(float *out, i64 stride, vf lanes, i64 n) {
    if (stride == 1) return store_n(out, lanes, n);
    for (i64 i = 0; i < MIN(n, LANES); i++) out[i * stride] = lanes[i];
}

INLINE vf compute(i64 function, vf a, vf b, float p, float q) {
    switch (function) {
    case COPY: return a;
    case ADD: return fmadd(b, splat(p), a);
    case MUL: return a * b;
    case DIV: return a / b;
    case NEG: return -a;
    case CLAMP: return -vmax(splat(-q), -vmax(splat(p), a));
    case SIGMOID: return vsigmoid(a);
    case TANH: return vtanh(a);
    case EXP: return full_exp(a);
    case SOFTPLUS: return choose(a * p > q, a, vsoftplus(a * p) / p);
    case RSQRT: return 1 / vsqrt(a);
    case POW: return vpow(a, p);
    default: return activation(function, a);
    }
}

void elementwise(const Elementwise *given, Team team) {
    const Elementwise e = *given; /* which no store can change */
    i64 count = 1;
    for (int axis = 0; axis < AXES; axis++) count *= e.sizes[axis];
    const i64 share = MAX(CEIL_DIV(count, team.size * LANES) * LANES, LEAST_SHARE), first = team.rank * share;
    i64 left = MIN(share, count - first), index[AXES] = {0};
    if (left <= 0) return;

    const float scalar = e.scalar, *a = e.a ? e.a : &scalar, *b = e.b ? e.b : &scalar;
    float *out = e.out;
#define MOVE(axis, steps) (a += (steps) * e.a_strides[axis], b += (steps) * e.b_strides[axis], out += (steps) * e.out_strides[axis])
    for (i64 axis = 0, rest = first; rest; rest /= e.sizes[axis++]) {
        index[axis] = rest % e.sizes[axis];
        MOVE(axis, index[axis]);
    }
    for (;;) {
        const i64 n = MIN(left, e.sizes[0] - index[0]);
        for (i64 i = 0; i < n; i += LANES) {
            vf x = gather(a + i * e.a_strides[0], e.a_strides[0], n - i), y = gather(b + i * e.b_strides[0], e.b_strides[0], n - i);
            scatter(out + i * e.out_strides[0], e.out_strides[0], compute(e.function, x, y, e.p, e.q), n - i);
        }
        left -= n;
        if (!left) return;
        int axis = 0; /* on to the next row, as an odometer turns */
        do {
            MOVE(axis, -index[axis]);
            index[axis++] = 0;
        } while (index[axis] + 1 == e.sizes[axis]);
        index[axis]++;
        MOVE(axis, 1);
    }
}
