/* Functions of each lane of a vector. A lane's result does not depend on its place or on its neighbours. */
#pragma once
#include "core.h"

/* As FUNCTIONS in elementwise.py, which starts with the ACTIVATIONS of operands.py. */
enum { SILU, GELU_TANH, GELU, RELU, COPY, ADD, MUL, DIV, NEG, CLAMP, SIGMOID, TANH, EXP, SOFTPLUS, RSQRT, POW };

INLINE vf vabs(vf x) { return (vf)((vu)x & 0x7FFFFFFF); }

/* vexp, but it overflows and underflows where float32 does. */
INLINE vf full_exp(vf x) {
    vi far = vabs(x) > 87.0f;
    vf power = vexp(choose(far, 0.5f * x, x));
    return power * choose(far, power, splat(1));
}

/* For x >= 0, from a Chebyshev fit in t = 1 / (1 + x / 2) whose relative error is 1.2e-7. */
INLINE vf verfc(vf x) {
    static const float terms[] = {-0.82215223f, 1.48851587f, -1.13520398f, 0.27886807f, -0.18628806f,
                                  0.09678418f,  0.37409196f, 1.00002368f,  -1.26551223f};
    vf t = 1 / (1 + 0.5f * x), series = splat(0.17087277f);
    UNROLL for (int i = 0; i < 9; i++) series = fmadd(series, t, splat(terms[i]));
    return t * vexp(fmadd(-x, x, series));
}

INLINE vf activation(i64 function, vf x) {
    if (function == SILU) return x / (1 + full_exp(-x));
    if (function == GELU_TANH) return x / (1 + full_exp(-1.5957691216f * (x + 0.044715f * x * x * x)));
    if (function == RELU) return vmax(splat(0), x);
    vf tail = 0.5f * verfc(vabs(x) * 0.70710678f);
    return x * choose(x > 0, 1 - tail, tail);
}

INLINE vf vsigmoid(vf x) { return 1 / (1 + full_exp(-x)); }

/* Near zero the exponential form cancels, so a Pade approximant takes over. */
INLINE vf vtanh(vf x) {
    vf size = vabs(x), square = x * x;
    vf near = size - size * square * (315 + 14 * square) / (945 + square * (420 + 15 * square));
    vf far = 1 - 2 / (vexp(2 * size) + 1);
    return (vf)((vu)choose(size < 0.6f, near, far) | ((vu)x & 0x80000000));
}

/* log(1 + e^x) = max(x, 0) + log(1 + u) with u = e^-|x|, and log(1 + u) = 2 atanh(u / (2 + u)). */
INLINE vf vsoftplus(vf x) {
    vf u = full_exp(-vabs(x)), s = u / (2 + u), series = splat(0);
    UNROLL for (int odd = 15; odd > 0; odd -= 2) series = fmadd(series, s * s, splat(2.0f / odd));
    return fmadd(s, series, vmax(splat(0), x));
}

INLINE vf vsqrt(vf x) {
    UNROLL for (int i = 0; i < LANES; i++) x[i] = sqrtf(x[i]);
    return x;
}

INLINE vf vpow(vf x, float exponent) {
    if (exponent == 2) return x * x;
    if (exponent == 3) return x * x * x;
    if (exponent == -1) return 1 / x;
    if (exponent == 0.5f) return vsqrt(x);
    if (exponent == -0.5f) return 1 / vsqrt(x);
    for (int i = 0; i < LANES; i++) x[i] = powf(x[i], exponent);
    return x;
}
