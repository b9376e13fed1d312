"""Neural networks."""

import jax
import jax.numpy as jnp
from jax import lax


def _apply_gradient_step(compute_loss, params, *batch):
    value, gradients = jax.value_and_grad(compute_loss)(params, *batch)
    return value, jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients)


def _apply_convolution(x, w, **options):
    return lax.conv_general_dilated(x, w, padding="SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"), **options)


def build_decode_with_cache(sampler):
    """Rotary, grouped-query attention for one token, with a key-value cache."""

    def decode_token(x, wq, wk, wv, keys, values, position):
        def apply_rotary(y):
            angle = position * 10000.0 ** (-jnp.arange(4) / 4)
            rotated = lax.complex(y[..., :4], y[..., 4:]) * jnp.exp(1j * angle)
            return jnp.concatenate([rotated.real, rotated.imag], -1)

        x = x * lax.rsqrt(jnp.mean(x * x) + 1e-6)
        q, k = apply_rotary((x @ wq).reshape(2, 2, 8)), apply_rotary((x @ wk).reshape(1, 2, 8))
        keys = lax.dynamic_update_slice(keys, k, (position, 0, 0))
        values = values.at[position].set((x @ wv).reshape(2, 8))
        scores = jnp.where(jnp.arange(12) <= position, jnp.einsum("ghd,tgd->ght", q, keys), -jnp.inf)
        return jnp.einsum("ght,tgd->ghd", jax.nn.softmax(scores), values), keys, values

    weights = [sampler.draw_weights(32, n) for n in (32, 16, 16)]
    return decode_token, (
        sampler.draw_normal(32),
        *weights,
        sampler.draw_normal(12, 2, 8),
        sampler.draw_normal(12, 2, 8),
        jnp.int32(5),
    )


def build_unet_train(sampler):
    """Depthwise, dilated and transposed convolutions, both kinds of pooling, and resizing."""

    def compute_loss(params, x):
        a = jax.nn.silu(
            _apply_convolution(x, params[0], window_strides=(1, 1), feature_group_count=4, rhs_dilation=(2, 2))
        )
        pooled = lax.reduce_window(a, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        pooled += lax.reduce_window(a, 0.0, lax.add, (1, 3, 3, 1), (1, 2, 2, 1), "SAME") / 9
        up = lax.conv_transpose(pooled, params[1], (2, 2), "SAME") + jax.image.resize(pooled, a.shape, "bilinear")
        return jnp.mean((_apply_convolution(jnp.concatenate([up, a], -1), params[2], window_strides=(1, 1)) - x) ** 2)

    params = [sampler.draw_weights(3, 3, 1, 8), sampler.draw_weights(2, 2, 8, 8), sampler.draw_weights(1, 1, 16, 4)]
    return lambda params, x: _apply_gradient_step(compute_loss, params, x), (params, sampler.draw_normal(2, 8, 8, 4))


def build_graph_attention(sampler):
    """Segment maxima and sums over a graph's edges."""

    def compute_loss(params, nodes, senders, receivers):
        h = nodes @ params[0]
        scores = jax.nn.leaky_relu(jnp.concatenate([h[senders], h[receivers]], -1) @ params[1])[:, 0]
        weights = jnp.exp(scores - lax.stop_gradient(jax.ops.segment_max(scores, receivers, 10))[receivers])
        weights /= jax.ops.segment_sum(weights, receivers, 10)[receivers]
        return jax.nn.elu(jax.ops.segment_sum(weights[:, None] * h[senders], receivers, 10)).var()

    graph = sampler.draw_normal(10, 6), sampler.draw_integers(10, 40), sampler.draw_integers(10, 40)
    return lambda params, *graph: _apply_gradient_step(compute_loss, params, *graph), (
        [sampler.draw_weights(6, 8), sampler.draw_weights(16, 1)],
        *graph,
    )


def build_variational_autoencoder(sampler):
    """Threefry, normal samples and dropout, under rematerialization."""

    def compute_loss(params, x, key):
        noise_key, dropout_key = jax.random.split(key)
        hidden = jax.checkpoint(lambda x, w: jnp.tanh(x @ w))(x, params[0])
        mean, log_variance = jnp.split(hidden * jax.random.bernoulli(dropout_key, 0.8, hidden.shape), 2, -1)
        logits = (mean + jnp.exp(log_variance / 2) * jax.random.normal(noise_key, mean.shape)) @ params[1]
        return jnp.mean(jax.nn.softplus(logits) - x * logits) + jnp.mean(jnp.expm1(log_variance) + mean**2)

    params = [sampler.draw_weights(12, 8), sampler.draw_weights(4, 12)]
    return lambda params, *batch: _apply_gradient_step(compute_loss, params, *batch), (
        params,
        sampler.draw_uniform(0, 1, 6, 12),
        sampler.draw_key(),
    )


def build_state_space_model(sampler):
    """A complex associative scan."""

    def apply_layer(decay, phase, b, x):
        a = jnp.broadcast_to(jnp.exp(-jnp.exp(decay) + 1j * phase), (len(x), len(decay)))
        _, states = lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (a, x @ b + 0j))
        return jax.nn.gelu(states.real, approximate=False), jnp.abs(states[-1])

    return apply_layer, (
        sampler.draw_normal(8),
        sampler.draw_normal(8),
        sampler.draw_weights(4, 8),
        sampler.draw_normal(13, 4),
    )


def build_quantized_inference(sampler):
    """int4 and int8 weights, float8 activations and a float16 result."""

    def apply_layers(x, packed, w8, w):
        nibbles = jnp.concatenate([packed << 4 >> 4, packed >> 4]).astype(jnp.int4).astype(jnp.int8)
        steps = jnp.clip(jnp.round(x * 16), -127, 127).astype(jnp.int8)
        hidden = jnp.matmul(steps, nibbles, preferred_element_type=jnp.int32) >> 4
        hidden = jnp.matmul(jnp.clip(hidden, 0, 127).astype(jnp.int8), w8, preferred_element_type=jnp.int32)
        small = (hidden / 1024).astype(jnp.float8_e4m3fn)
        return hidden, small.astype(jnp.float32), (hidden / 1024 @ w).astype(jnp.float16)

    packed, w8 = (sampler.draw_integers(256, *shape).astype("i1") for shape in ((8, 12), (12, 8)))
    return apply_layers, (sampler.draw_normal(5, 16), packed, w8, sampler.draw_weights(8, 3))


def build_policy_gradient(sampler):
    """A reverse scan for advantages, and a clipped objective."""

    def compute_loss(w, states, actions, rewards, done, old):
        def accumulate_reward(total, step):
            total = step[0] + 0.95 * jnp.where(step[1], 0, total)
            return total, total

        advantage = lax.scan(accumulate_reward, 0.0, (rewards, done), reverse=True)[1]
        ratio = jnp.exp((jax.nn.log_softmax(states @ w) * jax.nn.one_hot(actions, 3)).sum(-1) - old)
        return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage).mean()

    batch = (
        sampler.draw_normal(9, 5),
        sampler.draw_integers(3, 9),
        sampler.draw_normal(9),
        sampler.draw_integers(4, 9) == 0,
        sampler.draw_uniform(-2, -1, 9),
    )
    return lambda w, *batch: _apply_gradient_step(compute_loss, w, *batch), (sampler.draw_weights(5, 3), *batch)


def build_recommender(sampler):
    """Embedding bags, sparse updates and top-k."""

    def update_table(table, history, items):
        users = table[history].mean(1)
        scores, best = lax.top_k(users @ table.T, 3)
        return scores, best, table.at[items].add(0.1 * users).at[best[:, 0]].multiply(0.99)

    return update_table, (sampler.draw_normal(30, 8), sampler.draw_integers(30, 4, 5), sampler.draw_integers(30, 4))
