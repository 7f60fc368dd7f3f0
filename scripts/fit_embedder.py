"""Train the speaker embedding network, speechmc/data/embedder.safetensors, to classify speakers in noise.

    python scripts/fit_embedder.py CORPUS

Each speaker is one class at each of five speeds. Examples are mixed as mel spectra, which costs far less than mixing
waveforms. The held-out speakers of fit_calibration.py are excluded.
"""

import numpy as np
import torch
import torch.nn.functional as F
from augmentation import SPEED_FACTORS, change_speed, normalize_power, sample_crop, sample_narrowband_response
from numpy.random import Generator
from torch import Tensor, nn
from training_data import load_training_data, make_parser
from training_loop import add_training_options, train_network

from speechmc.audio.stream import Samples
from speechmc.data import EMBEDDER_PATH
from speechmc.dsp import mel
from speechmc.dsp.stft import RATE
from speechmc.evaluation.channels import sample_microphone_response
from speechmc.networks.embedder import EMBEDDING_SIZE, Embedder

STEP_COUNT = 9000
LEARNING_RATE = 3e-3
BATCH_SIZE = 64
FRAME_COUNT = 144  # per example
NOISE_CLIP_COUNT = 4000
CLASS_WEIGHT_EXPONENT = 0.4  # a class is drawn in proportion to this power of its duration
SOFTMAX_MARGIN = 0.2  # of the additive-margin softmax
SOFTMAX_SCALE = 24
HALF_SECOND_FRAMES = slice(12, 24)  # of the network's output
HALF_SECOND_LOSS_WEIGHT = 0.3
MEL_FREQUENCIES = mel.get_mel_frequencies().numpy()
BANDWIDTH_FRACTIONS = np.gradient(MEL_FREQUENCIES) / (RATE / 2)


def compute_mel_spectrogram(waveform: Samples) -> np.ndarray:
    """Return the mel power (frame, mel) of `waveform` at mean power one."""
    return mel.compute_mel_power(torch.from_numpy(normalize_power(waveform))[None])[0].numpy()


def sample_filtered_crop(random: Generator, power: np.ndarray, response_strengths: list[float]) -> np.ndarray:
    """Crop `power` (frame, mel), and apply a microphone response with one of `response_strengths`."""
    frame_indices = sample_crop(random, np.arange(len(power)), FRAME_COUNT)
    response = sample_microphone_response(random, random.choice(response_strengths))
    return power[frame_indices] * response(MEL_FREQUENCIES) ** 2


def add_reverberation(random: Generator, power: np.ndarray) -> np.ndarray:
    """Add an exponential decay over time and a spectral ripple to `power` (frame, mel)."""
    lags = np.subtract.outer(np.arange(FRAME_COUNT), np.arange(FRAME_COUNT))
    rt60_seconds = random.uniform(0.2, 0.6)
    decay = np.where(lags > 0, 10 ** (-6 * np.abs(lags) * mel.HOP / RATE / rt60_seconds), 0)
    kernel = (decay / decay[-1].sum()).astype(np.float32)
    reverberation = kernel @ power * random.gamma(2, 0.5, power.shape)
    ripple = np.exp(random.normal(0, 0.25, mel.MEL_COUNT))
    return power * ripple + random.uniform(0.1, 0.9) * reverberation


def compute_mean_power(power: np.ndarray) -> np.ndarray:
    """Average `power` (frame, mel) over time and frequency."""
    return power.mean(0) @ BANDWIDTH_FRACTIONS


def sample_example(random: Generator, speech: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Mix random crops of the mel powers `speech` and `noise` into a mel power (`FRAME_COUNT`, mel)."""
    speech = sample_filtered_crop(random, speech, [0.3, 0.6, 1.0, 1.4])
    if random.random() < 0.3:
        speech = add_reverberation(random, speech)
    noise = sample_filtered_crop(random, noise, [0, 1.0])
    snr_db = random.uniform(-6, 20) if random.random() < 0.75 else random.uniform(20, 50)
    power_ratio = compute_mean_power(speech) / (compute_mean_power(noise) + 1e-2)
    noise = noise * (power_ratio * 10 ** (-snr_db / 10))
    cross_term = np.sqrt(speech * noise) * random.uniform(-1.5, 1.5, speech.shape)
    power = speech + noise + cross_term
    if random.random() < 0.15:
        power *= sample_narrowband_response(random)(MEL_FREQUENCIES) ** 2
    gain = 10 ** random.normal(0, 0.3)
    return (power / compute_mean_power(power) * gain).astype(np.float32) + 1e-12


def compute_margin_loss(embeddings: Tensor, centroids: Tensor, labels: Tensor, margin: float) -> Tensor:
    """Return the additive-margin softmax loss.

    Args:
        embeddings: (batch, dimension).
        centroids: (class, dimension).
        labels: (batch,): the true classes.
        margin: Subtracted from the cosine of the true class.
    """
    cosines = F.normalize(embeddings) @ F.normalize(centroids).T
    logits = SOFTMAX_SCALE * (cosines - margin * F.one_hot(labels, len(centroids)))
    return F.cross_entropy(logits, labels)


def main() -> None:
    parser = make_parser(__doc__)
    add_training_options(parser, "embedder", EMBEDDER_PATH, STEP_COUNT)
    parser.add_argument("--noise-clips", type=int, default=NOISE_CLIP_COUNT, help="2 s each, generated before training")
    arguments = parser.parse_args()
    data, _ = load_training_data(arguments).split_speakers()
    class_spectrograms = [
        compute_mel_spectrogram(change_speed(speech, speed))
        for speech in data.concatenate_speech()
        if len(speech)
        for speed in SPEED_FACTORS
    ]
    class_count = len(class_spectrograms)
    class_weights = np.array([len(power) for power in class_spectrograms]) ** CLASS_WEIGHT_EXPONENT
    noise_random = np.random.default_rng(0)
    noises = [compute_mel_spectrogram(data.sample_noise(noise_random, 2 * RATE)) for _ in range(arguments.noise_clips)]

    torch.manual_seed(0)
    embedder = Embedder()
    classifier = nn.Linear(EMBEDDING_SIZE, class_count, bias=False)

    def compute_batch_losses(random: Generator) -> dict[str, Tensor]:
        class_indices = random.choice(class_count, BATCH_SIZE, p=class_weights / class_weights.sum())
        examples = [
            sample_example(random, class_spectrograms[index], noises[random.integers(len(noises))])
            for index in class_indices
        ]
        power = torch.from_numpy(np.stack(examples)).to(arguments.device)
        labels = torch.tensor(class_indices).to(arguments.device)
        with torch.autocast(power.device.type, torch.bfloat16, enabled=arguments.bfloat16):
            embeddings = embedder(power).float()
        utterance_loss = compute_margin_loss(embeddings.sum(1), classifier.weight, labels, SOFTMAX_MARGIN)
        half_second_loss = compute_margin_loss(embeddings[:, HALF_SECOND_FRAMES].sum(1), classifier.weight, labels, 0)
        return {"whole": utterance_loss, "half_second": HALF_SECOND_LOSS_WEIGHT * half_second_loss}

    network = nn.ModuleList([embedder, classifier]).to(arguments.device)
    train_network(network, compute_batch_losses, arguments, LEARNING_RATE, exported_module=embedder)


if __name__ == "__main__":
    main()
