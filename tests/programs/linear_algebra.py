"""Programs that factor matrices. Their outputs do not depend on the signs of eigenvectors."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import lax


def build_gaussian_process(sampler):
    """Cholesky and triangular solves, with their gradients."""

    def compute_evidence(scale, x, y):
        kernel = jnp.exp(-jnp.sum((x[:, None] - x) ** 2, -1) / scale) + 0.5 * jnp.eye(len(x))
        factor = jnp.linalg.cholesky(kernel)
        return y @ jax.scipy.linalg.cho_solve((factor, True), y) / 2 + jnp.log(jnp.diag(factor)).sum()

    return jax.value_and_grad(compute_evidence), (jnp.float32(1.5), sampler.draw_normal(10, 2), sampler.draw_normal(10))


def build_kalman_filter(sampler):
    """LU inside a scan."""

    def run_filter(motion, sensor, readings):
        def update_state(state, reading):
            mean, covariance = motion @ state[0], motion @ state[1] @ motion.T + jnp.eye(4)
            innovation = sensor @ covariance @ sensor.T + jnp.eye(3)
            gain = jnp.linalg.solve(innovation, sensor @ covariance).T
            state = mean + gain @ (reading - sensor @ mean), covariance - gain @ sensor @ covariance
            return state, jnp.linalg.slogdet(innovation)[1]

        return lax.scan(update_state, (jnp.zeros(4), jnp.eye(4)), readings)

    return run_filter, (sampler.draw_weights(4, 4), sampler.draw_weights(3, 4), sampler.draw_normal(6, 3))


def build_least_squares(sampler):
    """Batched QR."""

    def solve_batch(a, b):
        q, r = jnp.linalg.qr(a)
        return jax.scipy.linalg.solve_triangular(r, q.mT @ b)

    return solve_batch, (sampler.draw_normal(3, 12, 4), sampler.draw_normal(3, 12, 2))


def build_whitening(sampler):
    """eigh."""

    def whiten_samples(x):
        values, vectors = jnp.linalg.eigh(jnp.cov(x, rowvar=False))
        return values, x @ (vectors * lax.rsqrt(values + 1e-3)) @ vectors.T

    return whiten_samples, (sampler.draw_normal(24, 5),)


def build_procrustes(sampler):
    """SVD, with and without vectors."""

    def align_points(x, y):
        u, _, vt = jnp.linalg.svd(x.T @ y)
        return u @ vt, jnp.linalg.pinv(x), jnp.linalg.norm(y, "nuc")

    return align_points, (sampler.draw_normal(9, 4), sampler.draw_normal(9, 4))


def build_matrix_exponential(sampler):
    """A switch among approximants, a solve, and squaring under a condition."""
    return lambda a: (jax.scipy.linalg.expm(a), jnp.linalg.inv(a + 4 * jnp.eye(5))), (sampler.draw_normal(5, 5),)
