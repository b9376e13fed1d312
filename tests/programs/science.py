"""Simulation, statistics and signal processing."""

import jax
import jax.numpy as jnp
import jax.scipy.signal
from jax import lax
from jax.scipy import ndimage, special


def build_molecular_dynamics(sampler):
    """Forces as gradients, in a loop whose length is an argument."""

    def compute_energy(x):
        offsets = (x[:, None] - x + 2) % 4 - 2
        return jnp.triu((jnp.sum(offsets**2, -1) + 0.5) ** -3, 1).sum()

    def run_simulation(x, v, steps):
        def advance_state(_, state):
            v = state[1] - 0.01 * jax.grad(compute_energy)(state[0])
            return state[0] + 0.01 * v, v

        return lax.fori_loop(0, steps, advance_state, (x, v))

    return run_simulation, (sampler.draw_uniform(0, 4, 8, 3), sampler.draw_normal(8, 3), jnp.int32(5))


def build_heat_equation(sampler):
    """Stencils by padding, rolling and strided slices, until convergence."""

    def solve_stencil(u):
        def apply_stencil(state):
            padded = jnp.pad(state[0], 1, "reflect")
            new = (padded[:-2, 1:-1] + padded[2:, 1:-1] + jnp.roll(state[0], 1, 1) + jnp.roll(state[0], -1, 1)) / 4
            new = (new + state[0]) / 2
            return new, jnp.abs(new - state[0]).max()

        return lax.while_loop(lambda state: state[1] > 0.05, apply_stencil, (u, jnp.inf))[0][::2, ::-2]

    return solve_stencil, (sampler.draw_normal(10, 10),)


def build_spectrogram(sampler):
    """Framing, real and complex transforms, and phases."""

    def analyze_signal(signal, taps):
        frames = jax.vmap(lambda start: lax.dynamic_slice(signal, (start,), (16,)))(jnp.arange(7) * 8)
        spectrum = jnp.fft.rfft(frames * jnp.hanning(16))
        phase = jnp.angle(spectrum[:, 1:-1])
        filtered = jax.scipy.signal.fftconvolve(signal, taps, "same") - jnp.convolve(signal, taps[::-1], "same")
        return jnp.log1p(jnp.abs(spectrum)), jnp.cos(phase), filtered, jnp.fft.ifft2(spectrum)

    return analyze_signal, (sampler.draw_normal(64), sampler.draw_normal(5))


def build_special_functions(sampler):
    def evaluate_functions(a, p):
        gammas = special.gammaln(a), special.digamma(a), special.polygamma(1, a), special.zeta(a + 1, p)
        tails = special.erfinv(p), special.erfc(a), special.i1e(a), special.gammainc(a, p), special.betainc(a, a, p)
        inverses = jnp.arcsin(p), jnp.arccos(p), jnp.arctanh(p), jnp.arcsinh(a), jnp.arccosh(a + 1), jnp.arctan(a)
        return gammas, tails, inverses, jnp.sinh(a), jnp.cosh(a), jnp.tan(p), jnp.cbrt(a), jnp.nextafter(a, p)

    return evaluate_functions, (sampler.draw_uniform(0.5, 4, 12), sampler.draw_uniform(0.1, 0.9, 12))


def build_metropolis(sampler):
    """Chains that accept or reject under a condition."""

    def sample_chain(key, start):
        def propose_move(x, key):
            move_key, test_key = jax.random.split(key)
            proposal = x + jax.random.uniform(move_key, x.shape, minval=-1)
            accepts = jnp.log(jax.random.uniform(test_key)) < jnp.sum(x**2 - proposal**2)
            x = lax.cond(accepts, lambda: proposal, lambda: x)
            return x, x

        return lax.scan(propose_move, start, jax.random.split(key, 6))[1], jax.random.permutation(key, 9)

    return sample_chain, (sampler.draw_key(), sampler.draw_normal(3))


def build_image_warp(sampler):
    """Interpolating gathers, and their gradient."""

    def compute_sharpness(angle, image):
        y, x = jnp.mgrid[-4:5, -4:5] * 0.83
        points = [4.1 + y * jnp.cos(angle) - x * jnp.sin(angle), 4.1 + y * jnp.sin(angle) + x * jnp.cos(angle)]
        return jnp.hypot(*jnp.gradient(ndimage.map_coordinates(image, points, 1, "mirror"))).mean()

    return jax.value_and_grad(compute_sharpness, (0, 1)), (jnp.float32(0.4), sampler.draw_normal(9, 9))


def build_summary_statistics(sampler):
    """Sorting, searching and counting, with missing values."""

    def compute_statistics(x):
        y = jnp.where(x > 1.2, jnp.nan, x)
        order = jnp.median(x), jnp.nanquantile(y, 0.3), jnp.argsort(-x), jnp.searchsorted(jnp.sort(x), x[:4])
        counts = jnp.histogram(x, 5, (-2, 2))[0], jnp.unique(jnp.floor(x), size=4, fill_value=9)
        return order, counts, jnp.nanstd(y), lax.cummax(x), lax.cumlogsumexp(x), jnp.cumprod(x[:9])

    return compute_statistics, (sampler.draw_normal(41),)
