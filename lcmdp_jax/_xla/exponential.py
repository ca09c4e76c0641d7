"""The exponential of a number that is not positive, which needs less care than XLA's general one takes."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lcmdp_jax._xla.compiler import store
from lcmdp_jax._xla.derivatives import differentiated_as
from lcmdp_jax._xla.switch import on_cpu, plain

_BIAS, _FRACTION_BITS = 127, 23  # of float32
# 2^x on [-1/2, 1/2], to within float32's rounding.
_POWER = np.polynomial.Chebyshev.interpolate(np.exp2, 6, [-0.5, 0.5]).convert(kind=np.polynomial.Polynomial)


def exp_of_non_positive(values: Array) -> Array:
    if values.dtype == jnp.float32 and on_cpu() and not plain.value:
        return differentiated_as(jnp.exp, _by_polynomial)(values)
    # The bound changes no result. It makes the kernel too long for LLVM to unroll a tile's runs instead of vectorising.
    return jnp.exp(jnp.where(values < -1e4, -1e4, values))


def _by_polynomial(values: Array) -> Array:
    exponent = values * math.log2(math.e)
    exponent = jnp.where(exponent < -_BIAS, -_BIAS, exponent)  # where the power of two below has the bits of 0
    whole = lax.round(exponent, lax.RoundingMethod.TO_NEAREST_EVEN)
    fraction, total = exponent - whole, jnp.zeros_like(values)
    for coefficient in _POWER.coef[:0:-1].tolist():
        total = (total + coefficient) * fraction
    power_of_two = lax.bitcast_convert_type((whole.astype(jnp.int32) + _BIAS) << _FRACTION_BITS, jnp.float32)
    return store((total + 1) * power_of_two)
