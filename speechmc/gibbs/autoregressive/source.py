"""The full conditional of the clean frame S (equations 1 to 7), sampled exactly with no loop over time.

A circular AR model is diagonal in the Fourier domain. It differs from equations 1 and 2, with a flat prior on
the first P samples, only in P wrap-around innovations. Giving those a free mean cancels them, so that mean is
sampled from one P x P Toeplitz system, and then every frequency independently.

A *spectrum* here is a real tensor (..., 2, frequency): the real and imaginary parts of an FFT of even length.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from speechmc.inference.kalman import LinearGaussian
from speechmc.inference.memory import split_into_tiles
from speechmc.inference.randomness import Randomness


class FourierBasis(NamedTuple):
    """The rows of the DFT that an AR model needs. With O(order) rows, a matrix product is faster than an FFT.

    The tall matrices are column-major, which makes a CPU product with two or four columns four times faster.
    """

    forward: Tensor  # (order + 1, 2 * frequency): the DFT of the first samples of an otherwise zero frame
    inverse: Tensor  # (2 * frequency, 2 * order), float64: the inverse DFT at samples order - 1 ... -order
    cosine: Tensor  # (frequency, order + 1), float64: from a real, even spectrum to its first lags
    white_noise_std: Tensor  # (2, frequency): standard deviations of the spectrum of unit white noise
    parseval_weights: Tensor  # (2 * frequency,): the weight of each squared element in a frame's energy
    initial_inverse: Tensor  # (2 * frequency, order): `inverse` at samples 0 ... order - 1, in the working precision
    diagonal_index: Tensor  # ((order + 1)^2,): of each element of a symmetric matrix that is stored as (row, lag)

    @property
    def frame_length(self) -> int:
        """N, in samples."""
        return len(self.parseval_weights) - 2

    @property
    def bin_weights(self) -> Tensor:
        """(frequency,): the weights of a mean over all N frequencies of an even function."""
        return self.parseval_weights.chunk(2)[0]

    @property
    def normal_count(self) -> int:
        """The number of standard normal values in one draw of a frame: order + 2 * frequency."""
        return sum(self.initial_inverse.shape)

    def compute_energy(self, spectrum: Tensor) -> Tensor:
        """Return the sum of squares over time (...) of `spectrum` (..., 2, frequency), by Parseval's theorem."""
        return spectrum.square().flatten(-2) @ self.parseval_weights

    def compute_whitening_response(self, coefficients: Tensor) -> tuple[Tensor, ...]:
        """Return the real and imaginary response (..., frequency) of [1, -a], for `coefficients` (..., order)."""
        return torch.sub(self.forward[0], coefficients @ self.forward[1:]).chunk(2, -1)


@lru_cache(maxsize=8)
def get_fourier_basis(frame_length: int, order: int, dtype: torch.dtype, device: torch.device) -> FourierBasis:
    """Return the cached basis for an AR model of `order` on frames of even `frame_length`."""
    frequency = torch.arange(frame_length // 2 + 1, dtype=torch.float64, device=device)
    lag = torch.arange(-order, order + 1, device=device)
    angle = lag[:, None] * frequency * (2 * math.pi / frame_length)
    is_real_bin = (frequency == 0) | (frequency == frame_length / 2)
    forward = torch.stack([angle.cos(), -angle.sin().masked_fill(is_real_bin, 0)], 1)  # (lag, 2, frequency)
    inverse = forward * torch.where(is_real_bin, 1.0, 2.0) / frame_length
    relative_variance = torch.stack([torch.where(is_real_bin, 2.0, 1.0), torch.where(is_real_bin, 0.0, 1.0)])
    row = lag[order:, None]
    column = lag[order:]
    return FourierBasis(
        forward=forward[order:].flatten(1).to(dtype),
        inverse=inverse[:-1].flip(0).flatten(1).T,
        cosine=inverse[order:, 0].contiguous().T,
        white_noise_std=(relative_variance.double() * frame_length / 2).sqrt().to(dtype),
        parseval_weights=inverse[order, 0].repeat(2).to(dtype),
        initial_inverse=inverse[order:-1].flatten(1).to(dtype).T,
        diagonal_index=(torch.minimum(row, column) * (order + 1) + (row - column).abs()).flatten(),
    )


def make_toeplitz(lags: Tensor) -> Tensor:
    """Return the symmetric Toeplitz matrices (..., lag, lag) whose first rows are `lags` (..., lag)."""
    two_sided = torch.cat([lags[..., 1:].flip(-1), lags], -1)
    return two_sided.unfold(-1, lags.shape[-1], 1).flip(-2)


def transform_to_spectrum(frames: Tensor) -> Tensor:
    """Return the spectrum (..., 2, frequency) of `frames` (..., sample)."""
    return torch.view_as_real(torch.fft.rfft(frames)).mT.contiguous()


def transform_to_frames(spectrum: Tensor) -> Tensor:
    """Return the frames (..., sample) of `spectrum` (..., 2, frequency)."""
    return torch.fft.irfft(torch.complex(*spectrum.unbind(-2)))


class SourcePosterior(NamedTuple):
    """p(S | a, tau_epsilon, tau_eta, X), factorized. The leading axes are those of the parameters."""

    observed: Tensor  # (..., 2, frequency): X
    innovation_precision: Tensor  # (..., 1)
    noise_precision: Tensor  # (..., 1)
    response_real: Tensor  # (..., frequency): of the whitening filter [1, -a]
    response_imag: Tensor
    variance: Tensor  # (..., frequency): of the circular model's source, given X
    wiener_gain: Tensor  # (..., frequency)
    residual_precision: Tensor  # (..., frequency): of X after the whitening filter
    cholesky_factor: Tensor  # (..., order, order), float64: of the precision of the free mean
    whitened_shift: Tensor  # (..., order), float64: cholesky_factor.T @ the free mean's expectation
    is_solved: Tensor  # (...): whether the factorization succeeded

    def compute_spectrum(self, basis: FourierBasis, normal: Tensor | None) -> Tensor:
        """Return a draw of S (..., 2, frequency), or its mean if `normal` is None.

        Args:
            basis: The basis for this frame length and order.
            normal: (..., order + 2 * frequency): standard normal values.
        """
        order = self.whitened_shift.shape[-1]
        free_mean = self._solve_free_mean(0.0 if normal is None else normal[..., :order])
        free_real, free_imag = (free_mean.mul_(self.innovation_precision) @ basis.forward[:order]).chunk(2, -1)
        # The Wiener estimate, plus a boundary correction.
        correction_real = (self.response_real * free_real).addcmul_(self.response_imag, free_imag)
        correction_imag = (self.response_real * free_imag).addcmul_(self.response_imag, free_real, value=-1)
        source = torch.stack([correction_real, correction_imag], -2).mul_(self.variance[..., None, :])
        source.addcmul_(self.observed, self.wiener_gain[..., None, :])
        if normal is not None:
            white_noise = normal[..., order:].unflatten(-1, (2, -1)) * basis.white_noise_std
            source.addcmul_(white_noise, self.variance.sqrt()[..., None, :])
        return source

    def compute_residual(self, basis: FourierBasis) -> tuple[Tensor, Tensor]:
        """Return the real and imaginary parts (..., frequency) of the whitened X, minus the expected free mean."""
        order = self.whitened_shift.shape[-1]
        free_real, free_imag = (self._solve_free_mean(0.0) @ basis.forward[:order]).chunk(2, -1)
        real, imag = _multiply_spectrum(self.response_real, self.response_imag, self.observed)
        return real.sub_(free_real), imag.sub_(free_imag)

    def _solve_free_mean(self, normal: Tensor | float) -> Tensor:
        """Return the free mean (..., order) of the wrap-around innovations for standard `normal` values."""
        whitened = (self.whitened_shift + normal)[..., None]
        free_mean = torch.linalg.solve_triangular(self.cholesky_factor.mT, whitened, upper=True)[..., 0]
        return torch.where(self.is_solved[..., None], free_mean, 0).to(self.variance.dtype)


def compute_source_posterior(
    basis: FourierBasis, observed: Tensor, coefficients: Tensor, innovation_precision: Tensor, noise_precision: Tensor
) -> SourcePosterior:
    """Return the full conditional of S.

    Args:
        basis: The basis for this frame length and order.
        observed: (..., 2, frequency): the spectrum of X.
        coefficients: (..., order): a.
        innovation_precision: (...): tau_epsilon.
        noise_precision: (...): tau_eta.
    """
    tau_epsilon = innovation_precision[..., None]
    tau_eta = noise_precision[..., None]
    a_real, a_imag = basis.compute_whitening_response(coefficients)

    # The posterior of the circular model, per frequency.
    variance = torch.addcmul(tau_eta, a_real.square().addcmul_(a_imag, a_imag), tau_epsilon).reciprocal_()
    wiener_gain = variance * tau_eta
    residual_precision = wiener_gain * tau_epsilon

    # The free mean of the wrap-around innovations. Its P x P system is formed and solved in float64, because the
    # condition number is the frame's dynamic range.
    residual = _multiply_spectrum(a_real, a_imag, observed)
    shift = torch.cat([part.mul_(residual_precision) for part in residual], -1) @ basis.initial_inverse
    precision = make_toeplitz(residual_precision.double() @ basis.cosine[:, : coefficients.shape[-1]])
    upper_factor, error_code = torch.linalg.cholesky_ex(precision, upper=True)  # on a CPU, faster than the lower one
    cholesky_factor = upper_factor.mT
    return SourcePosterior(
        observed=observed,
        innovation_precision=tau_epsilon,
        noise_precision=tau_eta,
        response_real=a_real,
        response_imag=a_imag,
        variance=variance,
        wiener_gain=wiener_gain,
        residual_precision=residual_precision,
        cholesky_factor=cholesky_factor,
        whitened_shift=torch.linalg.solve_triangular(cholesky_factor, shift.double()[..., None], upper=False)[..., 0],
        is_solved=error_code == 0,
    )


def _multiply_spectrum(real: Tensor, imag: Tensor, spectrum: Tensor) -> tuple[Tensor, Tensor]:
    """Return the real and imaginary parts (..., frequency) of (`real` + j `imag`) times `spectrum`."""
    spectrum_real, spectrum_imag = spectrum.unbind(-2)
    product_real = (real * spectrum_real).addcmul_(imag, spectrum_imag, value=-1)
    product_imag = (real * spectrum_imag).addcmul_(imag, spectrum_real)
    return product_real, product_imag


def draw_source(
    frames: Tensor,
    coefficients: Tensor,
    innovation_precision: Tensor,
    noise_precision: Tensor,
    randomness: Randomness | None = None,
) -> Tensor:
    """Return exact posterior draws (batch, sample) of the clean signal in noisy `frames`.

    Args:
        frames: (batch, sample), with an even number of samples.
        coefficients: (batch, order): the AR coefficients.
        innovation_precision: (batch,).
        noise_precision: (batch,).
        randomness: The source of random numbers, or None to return the RTS smoother's mean.
    """
    frame_length = frames.shape[-1]
    if frame_length % 2:
        raise ValueError(f"frames must have an even number of samples, got {frame_length}")
    basis = get_fourier_basis(frame_length, coefficients.shape[-1], frames.dtype, frames.device)
    clean = torch.empty_like(frames)
    for tile in split_into_tiles(len(frames), 2 * frame_length, frames.device):
        parameters = (coefficients[tile], innovation_precision[tile], noise_precision[tile])
        posterior = compute_source_posterior(basis, transform_to_spectrum(frames[tile]), *parameters)
        normal = None if randomness is None else randomness.normal(len(frames[tile]), basis.normal_count)
        clean[tile] = transform_to_frames(posterior.compute_spectrum(basis, normal))
    return clean


def state_space(
    coefficients: Tensor, innovation_precision: Tensor, noise_precision: Tensor, initial_variance: float = 1e6
) -> LinearGaussian:
    """Return equations 3 to 5, for `kalman_filter` and `rts_smoother`. The state is [s[n], ..., s[n - P + 1]].

    Args:
        coefficients: (..., order): the AR coefficients.
        innovation_precision: (...).
        noise_precision: (...).
        initial_variance: The prior variance of each element of the initial state.
    """
    identity = torch.eye(coefficients.shape[-1], dtype=coefficients.dtype, device=coefficients.device)
    delay_rows = identity[:-1].expand(*coefficients.shape[:-1], -1, -1)
    return LinearGaussian(
        transition=torch.cat([coefficients[..., None, :], delay_rows], -2),
        process_covariance=identity[0].diag() / innovation_precision[..., None, None],
        observation=identity[0],
        observation_variance=1 / noise_precision,
        initial_mean=torch.zeros_like(coefficients),
        initial_covariance=initial_variance * identity,
    )
