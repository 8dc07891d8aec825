"""Every setting, with its range, default and description. Presets and environments override the defaults.

The docstrings of the groups and their fields are the text of `mindseye train --help-all` and `docs/settings.md`.
`train --help` shows the first sentence of a key setting. After a change, regenerate the page:

    python -m mindseye.cli.settings_reference > docs/settings.md
"""

import difflib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from mindseye.errors import MindseyeError

SettingValues = Mapping[str, Any]
"""The values of any subset of the settings, by name."""
FRAME_SIZE = 64
"""Side in pixels of the frames that the API, the decoders and custom models use."""
_MAX_EPISODES_PER_GENERATION = 2**18

_LayerSizes = Annotated[tuple[Annotated[int, Meta(ge=1, le=1024)], ...], Meta(min_length=1, max_length=8)]


@dataclass(frozen=True)
class VisionArchitecture:
    """Vision model architecture."""

    vision: Literal["gqn", "vae", "custom"] = "gqn"
    """Type of vision model. `gqn` is a Generative Query Network, which predicts one view of a scene from others. `vae`
    is a variational autoencoder, which reconstructs its input. `custom` is the `vision_model` of `mindseye.train`."""
    latents: Annotated[int, Meta(ge=1, le=1024)] = 32
    """Size of the latent vector z of a frame."""
    sample_latents: bool = False
    """Whether the agent samples z from the VAE's posterior instead of using its mean. Requires the VAE."""
    standardize_frames: bool = False
    """Whether the VAE's input and target are the frame minus the training data's mean image, divided by the standard
    deviation of that difference. This keeps a static background from hiding small objects. Requires the VAE."""
    encoder_size: Literal[16, 32, 64] = 64
    """Side in pixels of the encoder's input. Rollouts render at this size, and 64x64 frames are averaged down to it."""
    conv_channels: _LayerSizes = (16, 32)
    """Number of output channels of each convolutional layer of the encoder."""
    conv_kernels: _LayerSizes = (8, 3)
    """Kernel size of each convolutional layer of the encoder. The first is in pixels of a 64x64 frame."""
    conv_strides: _LayerSizes = (8, 2)
    """Stride of each convolutional layer of the encoder. The first is in pixels of a 64x64 frame."""
    conv_padding: bool = True
    """Whether the encoder's convolutional layers after the first use zero padding."""
    encoder_hidden: Annotated[int, Meta(ge=0, le=4096)] = 128
    """Width of the encoder's two hidden dense layers. 0 removes them, which a GQN allows only with `pool_channels`."""
    pool_channels: Annotated[int, Meta(ge=0, le=512)] = 0
    """Number of channels of the GQN paper's pool encoder, which replaces the convolutional and dense layers. It must be
    even and requires the GQN. 0 disables the pool encoder."""
    bfloat16: bool = False
    """Whether the vision model uses bfloat16 mixed precision on hardware that supports it. This speeds up only large
    networks."""

    def __post_init__(self) -> None:
        layer_counts = len(self.conv_channels), len(self.conv_kernels), len(self.conv_strides)
        if len(set(layer_counts)) > 1:
            raise ValueError(
                f"conv_channels, conv_kernels and conv_strides have lengths {layer_counts}; expected equal lengths"
            )
        pooling_factor = FRAME_SIZE // self.encoder_size
        if pooling_factor > 1 and (self.pool_channels or self.vision == "custom"):
            raise ValueError(
                f"encoder_size is {self.encoder_size}; expected {FRAME_SIZE} with pool_channels above 0 or "
                "vision=custom"
            )
        if self.conv_kernels[0] % pooling_factor or self.conv_strides[0] % pooling_factor:
            raise ValueError(
                f"conv_kernels[0] is {self.conv_kernels[0]} and conv_strides[0] is {self.conv_strides[0]}; "
                f"expected multiples of {pooling_factor} for encoder_size={self.encoder_size}"
            )
        if self.sample_latents and self.vision != "vae":
            raise ValueError(f"sample_latents is for the VAE only, but vision is {self.vision}; expected vae")
        if self.standardize_frames and self.vision != "vae":
            raise ValueError(f"standardize_frames is for the VAE only, but vision is {self.vision}; expected vae")
        if self.pool_channels and self.vision != "gqn":
            raise ValueError(f"pool_channels is {self.pool_channels} with vision={self.vision}; expected 0 or gqn")
        if self.pool_channels % 2:
            raise ValueError(f"pool_channels is {self.pool_channels}; expected an even number")
        if self.vision == "gqn" and not (self.encoder_hidden or self.pool_channels):
            raise ValueError(
                "encoder_hidden and pool_channels are 0 with vision=gqn; expected one above 0 for the pose input"
            )


@dataclass(frozen=True)
class Architecture(VisionArchitecture):
    """Memory (RNN) and controller architecture."""

    memory_size: Annotated[int, Meta(ge=0, le=2048)] = 24
    """Hidden size of the memory, an LSTM RNN. 0 removes the memory, and requires `controller_input` to be `z`."""
    memory_action: Literal["previous", "current"] = "previous"
    """Action that the RNN takes as input with z. With `previous` the RNN steps before the controller acts, and with
    `current` it steps afterward."""
    memory_layers: Annotated[int, Meta(ge=1, le=8)] = 3
    """Number of dense layers in the RNN's head, which predicts z from the hidden state."""
    memory_hidden: Annotated[int, Meta(ge=1, le=4096)] = 64
    """Width of the hidden layers in the RNN's prediction head."""
    predict_change: bool = True
    """Whether the RNN predicts the difference between the future z and the current z instead of the future z."""
    delta: Annotated[int, Meta(ge=1, le=32)] = 2
    """Prediction horizon of the RNN: the number of decisions between its input z and the z that it predicts."""
    mixtures: Annotated[int, Meta(ge=1, le=32)] = 3
    """Number of Gaussian components for each latent in the RNN's mixture density head. Only the VAE uses that head;
    with other vision models the RNN predicts a point estimate."""
    temperature: Annotated[float, Meta(ge=0.001, le=10)] = 1.0
    """Sampling temperature of the RNN's predicted z. It applies to the VAE with `controller_input` `z+prediction`."""
    controller_input: Literal["z", "z+h", "z+prediction"] = "z+h"
    """Input of the controller: z alone, z and the RNN's hidden state h, or z and the RNN's predicted z."""
    controller_reads_action: bool = True
    """Whether the controller's input includes its previous action."""
    controller_reads_reward: bool = False
    """Whether the controller's input includes the RNN's predicted reward. Ignored if `controller_input` is `z`."""
    time_horizon: Annotated[int, Meta(ge=0, le=10**6)] = 0
    """If above 0, the controller's input includes the elapsed fraction of this many decisions, and PPO treats the end
    of an episode of this length as terminal."""
    optimizer: Literal["cmaes", "ppo"] = "cmaes"
    """Optimizer of the controller. `cmaes` evolves a small tanh network, and `ppo` trains a larger actor-critic by
    gradient descent. If it is omitted, a setting that only one optimizer uses selects that optimizer."""
    policy_hidden: Annotated[int, Meta(ge=1, le=2048)] = 128
    """Width of the hidden layers of PPO's actor-critic."""
    policy_layers: Annotated[int, Meta(ge=1, le=8)] = 2
    """Number of hidden layers of PPO's actor-critic."""
    policy_lstm_size: Annotated[int, Meta(ge=0, le=1024)] = 0
    """Hidden size of an LSTM after the first layer of PPO's actor-critic. Unlike the memory, it trains on PPO's loss.
    0 gives a plain MLP."""
    controller_hidden: Annotated[int, Meta(ge=0, le=256)] = 0
    """Number of tanh units in the hidden layer of CMA-ES' controller. 0 gives one linear layer with a tanh output."""
    repeat: Annotated[int, Meta(ge=1, le=64)] = 2
    """Action repeat: environment steps per decision."""
    dream: bool = False
    """Whether the controller trains in dreams, which are rollouts that the RNN simulates, instead of in the
    environment. The RNN then also predicts rewards and terminations. The `dream` preset sets all that this requires."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.memory_action == "current" and self.controller_input == "z+prediction":
            raise ValueError(
                "memory_action is current with controller_input=z+prediction; expected previous, because the "
                "prediction precedes the current action"
            )
        if self.dream and not (self.memory_size and self.memory_action == "current" and self.delta == 1):
            raise ValueError(
                f"dream is true with memory_size={self.memory_size}, memory_action={self.memory_action} and "
                f"delta={self.delta}; expected memory_size above 0, memory_action=current and delta=1, as in "
                "--preset dream"
            )
        if self.controller_input != "z" and not self.memory_size:
            raise ValueError(
                f"memory_size is 0 with controller_input={self.controller_input}; expected memory_size above 0, or "
                "controller_input=z"
            )


@dataclass(frozen=True)
class VisionTrainingSettings:
    """Vision model training and decoder."""

    vision_steps: Annotated[int, Meta(ge=1, le=10**8)] = 3200
    """Number of gradient steps of the vision model."""
    vision_batch: Annotated[int, Meta(ge=2, le=4096)] = 48
    """Batch size of the vision model, in scenes. A scene is several views for the GQN and one frame for the VAE."""
    vision_shards: Annotated[int, Meta(ge=1, le=256)] = 2
    """Number of shards of a vision batch, whose gradients CPU threads compute in parallel. A GPU uses one shard."""
    vision_optimizer: Literal["adam", "muon"] = "adam"
    """Optimizer of the vision model's weight matrices. Muon suits large batches. Other parameters always use Adam."""
    vision_rate: Annotated[float, Meta(ge=0, le=1)] = 0.003
    """Peak learning rate of the vision model. The learning rate decays linearly to 0 after a short warm-up."""
    first_pixel_sigma: Annotated[float, Meta(ge=0.001, le=100)] = 1.0
    """Initial standard deviation of the Gaussian pixel likelihood, for pixel values from 0 to 1. It is annealed
    linearly to `pixel_sigma`."""
    pixel_sigma: Annotated[float, Meta(ge=0.001, le=100)] = 0.5
    """Final standard deviation of the Gaussian pixel likelihood, for pixel values from 0 to 1. A lower value increases
    the weight of the reconstruction loss relative to the KL divergence. With `standardize_frames`, this and
    `first_pixel_sigma` are in units of the frames' standard deviation."""
    context_views: Annotated[int, Meta(ge=1, le=16)] = 5
    """Maximum number of context views from which the GQN predicts a query view. Each step samples from 1 to this."""
    poses: Literal["teleport", "reported", "estimated"] = "teleport"
    """Source of the vision model's training views and their camera poses. `teleport` trains before the controller, on
    views rendered at random poses or, in a Gymnasium environment, on episodes of random actions. `reported` trains
    online on the agent's episodes, with the environment's poses. `estimated` does so with a learned pose estimator."""
    vision_rounds: Annotated[int, Meta(ge=1, le=1000)] = 8
    """Number of rounds of frame collection and vision training if `poses` is `reported` or `estimated`."""
    pose_lessons: Annotated[float, Meta(ge=0, le=1)] = 0.25
    """Initial fraction of `vision_steps` in which the environment's poses supervise the pose estimator, if `poses` is
    `estimated`. With 0 the estimator trains on the GQN's loss, and the environment need not report poses."""
    replay_frames: Annotated[int, Meta(ge=16, le=10**6)] = 20_000
    """Capacity in frames of the vision model's replay buffer. The buffer is used in a Gymnasium environment, or if
    `poses` is not `teleport`."""
    view_span: Annotated[int, Meta(ge=1, le=100)] = 3
    """Maximum distance in decisions between a view and the center of its scene, for scenes from the replay buffer."""
    whiten_latents: bool = True
    """Whether z is whitened by PCA after the vision model has trained."""
    decoder: Literal["compact", "thesis"] = "compact"
    """Decoder architecture of the vision model. `compact` is small enough to train on a CPU. `thesis` is the World
    Models paper's decoder for the VAE, and the GQN paper's convolutional DRAW for the GQN."""
    decoder_hidden: Annotated[int, Meta(ge=1, le=4096)] = 128
    """Width of the compact decoder's dense layers."""
    decoder_channels: Annotated[int, Meta(ge=4, le=512)] = 32
    """Number of channels of the decoder's convolutions. The VAE's `thesis` decoder ignores it."""
    decoder_grid: Literal[4, 8, 16, 32] = 8
    """Side of the decoder's feature maps. The VAE's `thesis` decoder ignores it."""
    decoder_kernel: Literal[1, 3, 5, 7] = 3
    """Kernel size of the decoder's convolutions. The VAE's `thesis` decoder ignores it."""
    draw_steps: Annotated[int, Meta(ge=1, le=32)] = 1
    """Number of recurrent steps of DRAW, the GQN's decoder."""
    draw_latents: Annotated[int, Meta(ge=1, le=256)] = 2
    """Number of latent channels that the GQN's DRAW decoder samples in each step."""
    inference_channels: Annotated[int, Meta(ge=1, le=512)] = 8
    """Number of channels of the inference LSTM in the GQN's DRAW decoder."""


@dataclass(frozen=True)
class MemoryTrainingSettings:
    """Memory (RNN) training."""

    memory_generations: Annotated[int, Meta(ge=1, le=10**6)] = 32
    """Number of initial generations in which the RNN trains. The RNN is then frozen, and CMA-ES restarts in a whitened
    search space (see `whitening_floor`)."""
    memory_round: Annotated[int, Meta(ge=0, le=10**6)] = 0
    """Interval in generations between rounds of RNN training. A round takes the gradient steps of the whole interval.
    With 0 the RNN trains in every generation, concurrently with the rollouts."""
    read_unfrozen_memory: bool = True
    """Whether CMA-ES optimizes the controller's weights for the RNN's outputs while the RNN still trains. If false,
    those weights are 0 for the first `memory_generations` generations."""
    memory_updates: Annotated[int, Meta(ge=1, le=10**4)] = 22
    """Number of gradient steps of the RNN per generation."""
    memory_batch: Annotated[int, Meta(ge=1, le=1024)] = 12
    """Batch size of the RNN, in sequences."""
    memory_window: Annotated[int, Meta(ge=0, le=10**5)] = 0
    """Length in decisions of the RNN's training sequences. 0 uses whole episodes."""
    memory_noise: Annotated[float, Meta(ge=0, le=10)] = 0.0
    """Mean standard deviation of the Gaussian noise on the RNN's input z in training, relative to that of z."""
    memory_unroll: Annotated[int, Meta(ge=0, le=1000)] = 0
    """Maximum number of consecutive decisions in training for which the RNN's input is its own predicted z. 0 always
    uses the true z (teacher forcing). Above 0, it requires `delta` 1 and `memory_action` `current`."""
    memory_rate: Annotated[float, Meta(ge=0, le=1)] = 0.015
    """Peak learning rate of the RNN's Adam optimizer. The learning rate decays linearly to 0 after a short warm-up."""
    reward_weight: Annotated[float, Meta(ge=0, le=100)] = 1.0
    """Weight of the RNN's reward prediction loss, relative to its loss for predicting z."""
    reward_horizon: Annotated[int, Meta(ge=0, le=1000)] = 0
    """Number of future decisions whose mean reward the RNN predicts. With 0 it predicts the sum over `delta`."""
    memory_span: Annotated[int, Meta(ge=0, le=10**5)] = 0
    """Longest time constant in decisions of the LSTM's chrono initialization. 0 uses PyTorch's initialization."""
    replay_episodes: Annotated[int, Meta(ge=1, le=10**5)] = 256
    """Capacity in episodes of the RNN's replay buffer. Each generation replaces at most a quarter of it."""


@dataclass(frozen=True)
class SearchSettings:
    """Controller optimization and evaluation."""

    generations: Annotated[int, Meta(ge=1, le=10**6)] = 124
    """Number of generations. Each is one update of CMA-ES, or one rollout and update of PPO. A higher value continues a
    finished run."""
    ramp_generations: Annotated[int, Meta(ge=1, le=10**6)] = 120
    """Length in generations of the schedules: the episodes per candidate of CMA-ES, or the learning rate and
    exploration of PPO. With PPO it defaults to `generations`."""
    patience: Annotated[int, Meta(ge=0, le=10**6)] = 25
    """Reward timeout: the number of consecutive decisions without a positive reward that ends a training episode. 0
    disables it. Validation and test episodes have no reward timeout."""
    validate_every: Annotated[int, Meta(ge=1, le=10**6)] = 62
    """Interval in generations between validations. A validation also follows the last generation."""
    validation_episodes: Annotated[int, Meta(ge=1, le=10**5)] = 384
    """Number of episodes in each validation. The agent with the highest mean return is saved (with `dream`, the latest
    agent)."""
    test_episodes: Annotated[int, Meta(ge=1, le=10**5)] = 1000
    """Number of episodes in the final test of the saved agent, which use held-out seeds."""
    shard_episodes: Annotated[int, Meta(ge=1, le=4096)] = 192
    """Maximum number of episodes that a CPU worker runs as one batch. 1 runs them one at a time."""


@dataclass(frozen=True)
class CMAESSettings:
    """CMA-ES."""

    population: Annotated[int, Meta(ge=4, le=4096)] = 76
    """Population size of CMA-ES. Each generation scores this many candidate controllers."""
    first_trials: Annotated[int, Meta(ge=1, le=1024)] = 2
    """Initial number of episodes per candidate. It changes linearly to `trials` over `ramp_generations`."""
    trials: Annotated[int, Meta(ge=1, le=1024)] = 4
    """Final number of episodes per candidate. It applies from generation `ramp_generations` on."""
    sigma: Annotated[float, Meta(ge=1e-6, le=100)] = 0.15
    """Initial step size of CMA-ES: the standard deviation of its search distribution."""
    whitening_floor: Annotated[float, Meta(ge=0, le=100)] = 0.015
    """Regularizer for whitening the CMA-ES search space, added to the eigenvalues of the second moments of the
    controller's inputs. A higher value scales up low-variance directions less. 0 disables the whitening."""
    early_whitening: Annotated[int, Meta(ge=0, le=10**6)] = 0
    """Generation at which CMA-ES restarts in a whitened search space, in addition to the restart at
    `memory_generations`. 0 disables the additional restart."""
    min_sigma_share: Annotated[float, Meta(ge=0, le=1)] = 0.65
    """Lower bound of the CMA-ES step size, as a fraction of `sigma`."""
    rank_generations: Annotated[int, Meta(ge=0, le=10**6)] = 76
    """Number of initial generations in which a candidate's fitness is the mean of its ranks on each seed. Later
    generations use the rank of its mean return."""
    lenient_generations: Annotated[int, Meta(ge=0, le=10**6)] = 0
    """Number of initial generations in which a candidate's fitness excludes negative rewards."""
    weight_decay: Annotated[float, Meta(ge=0, le=10)] = 0.12
    """Rank-based weight decay of the controller. The rank of a candidate's weight norm, multiplied by this, is
    subtracted from the rank of its return."""
    pool: Annotated[int, Meta(ge=1, le=10**5)] = 128
    """Number of random controllers that run before the first generation. CMA-ES starts from the best one (with `dream`,
    from their mean), and their episodes are the RNN's first training data."""
    pool_distribution: Literal["normal", "cauchy"] = "normal"
    """Distribution of the initial random controllers' weights."""
    pool_scale: Annotated[float, Meta(ge=0, le=100)] = 0.08
    """Scale of the distribution of the initial random controllers' weights."""
    start_at_zero: bool = False
    """Whether CMA-ES starts from zero weights instead of from the best random controller. Ignored with `dream`."""
    hard_share: Annotated[float, Meta(ge=0, le=1)] = 0.5
    """Fraction of each candidate's episodes that use hard seeds: training seeds on which the mean controller had its
    lowest returns. 0 disables the search for hard seeds."""
    scout_every: Annotated[int, Meta(ge=1, le=10**6)] = 6
    """Interval in generations between searches for hard seeds. The searches start when the RNN is frozen."""
    scout_episodes: Annotated[int, Meta(ge=1, le=10**5)] = 192
    """Number of new training seeds in each search for hard seeds. With `rest_stops_turn`, it is also the number of
    episodes that score each variant of the controller that stops on a low predicted reward."""
    average_share: Annotated[float, Meta(ge=0, le=1)] = 0.25
    """Fraction of the generations, the most recent, over which the CMA-ES mean is averaged to give the controller that
    is validated and saved. 0 uses the latest mean."""


@dataclass(frozen=True)
class PPOSettings:
    """PPO."""

    ppo_episodes: Annotated[int, Meta(ge=1, le=4096)] = 64
    """Number of episodes that each generation of PPO collects."""
    ppo_epochs: Annotated[int, Meta(ge=1, le=100)] = 2
    """Number of passes over a generation's decisions."""
    ppo_batch_size: Annotated[int, Meta(ge=2, le=2**20)] = 1024
    """Number of decisions in each gradient step of PPO."""
    ppo_learning_rate: Annotated[float, Meta(ge=0, le=1)] = 0.003
    """Peak learning rate of PPO, with Muon for the hidden layers and Adam for the rest. It decays over
    `ramp_generations`, to 2% of the peak."""
    ppo_clip_range: Annotated[float, Meta(ge=0.001, le=1)] = 0.2
    """Clipping range of the probability ratio in PPO's policy loss."""
    discount: Annotated[float, Meta(ge=0, le=1)] = 0.985
    """Discount factor per decision."""
    gae_lambda: Annotated[float, Meta(ge=0, le=1)] = 0.9
    """Lambda of generalized advantage estimation. A lower value has less variance and more bias."""
    value_weight: Annotated[float, Meta(ge=0, le=100)] = 1.0
    """Weight of the critic's loss, whose targets are divided by `value_scale`."""
    value_scale: Annotated[float, Meta(ge=0, le=1e9)] = 0.0
    """Unit of the critic's output. 0 uses the root mean square of its targets."""
    entropy_weight: Annotated[float, Meta(ge=0, le=10)] = 0.01
    """Initial weight of the entropy bonus for discrete actions. It decays over `ramp_generations`."""
    initial_action_std: Annotated[float, Meta(ge=0.001, le=10)] = 0.35
    """Initial standard deviation of the exploration noise on continuous actions, which range from -1 to 1."""
    final_action_std: Annotated[float, Meta(ge=0.001, le=10)] = 0.1
    """Standard deviation of the exploration noise after `ramp_generations`. Validation and tests use no noise."""
    real_episodes: Annotated[int, Meta(ge=1, le=4096)] = 64
    """Number of episodes in each real rollout, if PPO trains in a dream."""


@dataclass(frozen=True)
class DreamSettings:
    """Dream training."""

    dream_length: Annotated[int, Meta(ge=1, le=1024)] = 36
    """Length in decisions of a dream, a rollout that the RNN simulates from a state of a real episode."""
    dream_reward_cap: Annotated[float, Meta(ge=0, le=1e9)] = 0.0
    """Upper bound of the predicted reward per decision in a dream. 0 disables the bound."""
    dream_hard_share: Annotated[float, Meta(ge=0, le=1)] = 0.3
    """Fraction of dreams that start shortly before the last positive reward of a recent episode with a low return."""
    real_every: Annotated[int, Meta(ge=1, le=10**6)] = 10
    """Interval in generations between real rollouts, if `dream` is true. Each candidate of CMA-ES runs one episode. The
    episodes train the RNN and supply the dreams' start states."""


@dataclass(frozen=True)
class EnvSettings:
    """Environment options."""

    observation_key: str = ""
    """Key of the image to use if a Gymnasium environment's `Dict` observation has several images."""
    render_fallback: bool = True
    """Whether to train on `env.render()` if a Gymnasium environment's observation is an image of an unsupported shape.
    If false, such an environment is rejected."""
    car_actions: Literal["scaled", "two", "three"] = "scaled"
    """Mapping from the controller's outputs to steering, gas and brake in `racing`. `two` is the thesis' mapping, with
    one output for both gas and brake. `scaled` is `two` with less steering and brake, and more gas. `three` is the
    World Models paper's, with one output for each."""
    max_turn: Annotated[int, Meta(ge=1, le=512)] = 120
    """Maximum turn rate in `maze` and `dmlab`, in DeepMind Lab's pixels per frame. One pixel is about 0.1 degrees."""
    turn_dead_zone: Annotated[float, Meta(ge=0, le=0.9)] = 0.2
    """Dead zone of the turn action in `maze` and `dmlab`. A controller output of smaller magnitude gives no turn, so
    that the agent can stop."""
    rest_stops_turn: bool = False
    """Whether the turn's dead zone in `maze` and `dmlab` widens to the full range as the forward output falls from 0 to
    -0.5. One output can then stop all motion. With PPO the critic sets that output, so that the agent stops
    when its value estimate is negative."""
    initial_turn: Annotated[float, Meta(ge=-1, le=1)] = 0.0
    """Initial bias of the turn action in `maze` and `dmlab`; positive is to the right. It breaks the symmetry between
    left and right, so that the agent learns to follow one wall."""
    train_in_simulator: bool = False
    """Whether a `dmlab` run trains and validates in `maze`, with DeepMind Lab's layouts, and only tests in the engine,
    which is about a hundred times slower."""
    generated_share: Annotated[float, Meta(ge=0, le=1)] = 0.0
    """Fraction of training seeds in `maze`, or with `train_in_simulator`, that use a procedurally generated maze
    instead of one of the layouts."""


@dataclass(frozen=True)
class RunSettings:
    """Reproducibility."""

    seed: Annotated[int, Meta(ge=0, le=2**32 - 1)] = 0
    """Random seed of the whole run. It determines the initial weights, batches, candidates and training episodes."""


@dataclass(frozen=True)
class Settings(
    EnvSettings,
    DreamSettings,
    PPOSettings,
    CMAESSettings,
    SearchSettings,
    MemoryTrainingSettings,
    VisionTrainingSettings,
    Architecture,
    RunSettings,
):
    """All settings in one flat class, so that a flag, a TOML key and a field have the same name."""

    @property
    def trains_vision_online(self) -> bool:
        """True if the vision model trains on the agent's episodes, during the search."""
        return self.poses != "teleport"

    @property
    def has_compact_gqn(self) -> bool:
        """True if the vision model is a GQN with the compact decoder and no pool encoder."""
        return self.vision == "gqn" and self.decoder == "compact" and not self.pool_channels

    @property
    def can_halve_frames(self) -> bool:
        """True if the first convolution allows an `encoder_size` of 32."""
        return self.conv_kernels[0] % 2 == self.conv_strides[0] % 2 == 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.memory_unroll and not (self.delta == 1 and self.memory_action == "current"):
            raise ValueError(
                f"memory_unroll is {self.memory_unroll} with delta={self.delta} and "
                f"memory_action={self.memory_action}; expected delta=1 and memory_action=current"
            )
        if self.poses == "estimated" and self.vision != "gqn":
            raise ValueError(f"vision is {self.vision} with poses=estimated; expected gqn")
        if self.trains_vision_online:
            self._validate_online_vision()
        candidate_count = max(self.population, self.pool)
        trial_count = max(self.trials, self.first_trials)
        if candidate_count * trial_count > _MAX_EPISODES_PER_GENERATION:
            raise ValueError(
                f"population or pool ({candidate_count}) times trials or first_trials ({trial_count}) is "
                f"{candidate_count * trial_count}; expected at most {_MAX_EPISODES_PER_GENERATION}"
            )

    def _validate_online_vision(self) -> None:
        if self.vision_rounds > min(self.vision_steps, self.memory_generations):
            raise ValueError(
                f"vision_rounds is {self.vision_rounds}; expected at most vision_steps ({self.vision_steps}) and "
                f"memory_generations ({self.memory_generations})"
            )
        if not self.whiten_latents:
            raise ValueError(f"whiten_latents is false with poses={self.poses}; expected true")
        if self.generations < self.memory_generations:
            raise ValueError(
                f"generations is {self.generations} with poses={self.poses}; expected at least "
                f"memory_generations ({self.memory_generations})"
            )


SETTING_GROUPS = (
    RunSettings,
    VisionArchitecture,
    Architecture,
    VisionTrainingSettings,
    MemoryTrainingSettings,
    SearchSettings,
    CMAESSettings,
    PPOSettings,
    DreamSettings,
    EnvSettings,
)
"""The sections of the help and of the reference, in order."""
SETTING_NAMES = tuple(field.name for field in fields(Settings))
VISION_SETTING_NAMES = tuple(
    field.name for group in (VisionArchitecture, VisionTrainingSettings) for field in fields(group)
)
OPTIMIZER_SETTING_NAMES = {
    "cmaes": ("controller_hidden", *(field.name for field in fields(CMAESSettings))),
    "ppo": ("policy_hidden", "policy_layers", "policy_lstm_size", *(field.name for field in fields(PPOSettings))),
}
"""The settings that only one optimizer reads."""


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return a suffix for an error message that suggests the closest of `known_names`, or "" if none is close."""
    matches = difflib.get_close_matches(name.lower(), list(known_names), 1)
    return f"; did you mean {matches[0]}?" if matches else ""


def _normalize_value(value: Any) -> Any:
    """Convert values that msgspec rejects: numeric strings such as ".5", uppercase choices, arrays and tensors."""
    if isinstance(value, list | tuple):
        return list(map(_normalize_value, value))
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    with suppress(ValueError):
        return float(value)
    return str(value).lower()


def create_settings(values: SettingValues) -> Settings:
    """Return `Settings` with `values`, in which numbers may be strings.

    Raises `MindseyeError` for an unknown name, a value of the wrong type or range, or an invalid combination.
    """
    for name in values:
        if name not in SETTING_NAMES:
            raise MindseyeError(f"unknown setting {name!r}{format_suggestion(name, SETTING_NAMES)}")
    normalized = {
        name: value if name == "observation_key" else _normalize_value(value) for name, value in values.items()
    }
    try:
        return msgspec.convert(normalized, Settings, strict=False)
    except msgspec.ValidationError as error:
        message, _, path = str(error).partition(" - at `$.")
        name = path.rstrip("`").partition("[")[0]
        raise MindseyeError(f"invalid setting {name} = {values[name]!r}: {message}" if name else message) from None
