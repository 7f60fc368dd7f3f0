"""The simulation smoother of Durbin and Koopman (2002) for an AR signal in white noise, as a JAX user would write it.

It uses the companion structure of the transition, so a step costs O(order^2) and needs no matrix product.
"""

from typing import Any

import jax
import jax.numpy as jnp
from ar_frames import INNOVATION_PRECISION, NOISE_PRECISION

Array = Any

_INITIAL_VARIANCE = 100.0  # diffuse for audio of unit power; float32 loses the covariance's precision above it


def _apply_transition(coefficients: Array, state: Array) -> Array:
    """Multiply `state` (order, ...) by the companion matrix of `coefficients` (order,)."""
    prediction = (state.T * coefficients).sum(-1)
    return jnp.concatenate([prediction[None], state[:-1]])


def _smooth_signal(observations: Array, coefficients: Array) -> Array:
    """Return the posterior mean (sample,) by the Kalman filter and the disturbance smoother."""

    def filter_sample(carry: tuple[Array, Array], observation: Array) -> tuple[Any, Any]:
        mean, covariance = carry
        innovation = observation - mean[0]
        variance = covariance[0, 0] + 1 / NOISE_PRECISION
        gain = covariance[:, 0] / variance
        mean = _apply_transition(coefficients, mean + gain * innovation)
        covariance = _apply_transition(coefficients, covariance - jnp.outer(gain, gain) * variance)
        covariance = _apply_transition(coefficients, covariance.T).at[0, 0].add(1 / INNOVATION_PRECISION)
        return (mean, covariance), (innovation / variance, gain)

    def smooth_sample(score: Array, filtered: tuple[Array, Array]) -> tuple[Array, Array]:
        scaled_innovation, gain = filtered
        score = coefficients * score[0] + jnp.append(score[1:], 0)  # the transposed transition
        smoothing_error = scaled_innovation - (gain * score).sum()
        return score.at[0].add(smoothing_error), smoothing_error

    zeros = jnp.zeros_like(coefficients)
    _, filtered = jax.lax.scan(filter_sample, (zeros, _INITIAL_VARIANCE * jnp.eye(len(zeros))), observations)
    _, smoothing_errors = jax.lax.scan(smooth_sample, zeros, filtered, reverse=True)
    return observations - smoothing_errors / NOISE_PRECISION


def _draw_signal(observations: Array, coefficients: Array, key: Array) -> Array:
    def simulate_sample(state: Array, innovation: Array) -> tuple[Array, Array]:
        return _apply_transition(coefficients, state).at[0].add(innovation), state[0]

    state_key, innovation_key, noise_key = jax.random.split(key, 3)
    initial_state = _INITIAL_VARIANCE**0.5 * jax.random.normal(state_key, coefficients.shape)
    innovations = INNOVATION_PRECISION**-0.5 * jax.random.normal(innovation_key, observations.shape)
    noise = NOISE_PRECISION**-0.5 * jax.random.normal(noise_key, observations.shape)
    _, prior_draw = jax.lax.scan(simulate_sample, initial_state, innovations)
    return prior_draw + _smooth_signal(observations - prior_draw - noise, coefficients)


def _draw_signals(frames: Array, coefficients: Array, key: Array | None) -> Array:
    """Return a posterior draw for `frames` (frame, sample) and `coefficients` (frame, order); with no key, the mean."""
    if key is None:
        return jax.vmap(_smooth_signal)(frames, coefficients)
    return jax.vmap(_draw_signal)(frames, coefficients, jax.random.split(key, len(frames)))


draw_signals = jax.jit(_draw_signals)
