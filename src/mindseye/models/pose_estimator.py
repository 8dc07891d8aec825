"""The pose estimator, which infers the relative pose of each view from the frames and the actions between them."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_GRID_SIZE = 8  # The height and width of the feature maps.
_INVERSE_TEMPERATURE = 8.0  # Of the softmax over cosine similarities.
_FEATURE_CHANNELS = 16
_MATCH_EMBEDDING_SIZE = 64
_HIDDEN_SIZE = 128


class PoseEstimator(nn.Module):
    """Regresses poses from the correspondences between the feature map of the first view and that of each other view.

    The head receives no appearance features, so it generalizes to new scenes.
    """

    def __init__(self, action_size: int) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, _FEATURE_CHANNELS, 4, 4), nn.ReLU(), nn.Conv2d(_FEATURE_CHANNELS, _FEATURE_CHANNELS, 4, 2, 1)
        )
        self.features.to(memory_format=torch.channels_last)
        self.matches = nn.Linear(_GRID_SIZE**4, _MATCH_EMBEDDING_SIZE)
        self.head = nn.Sequential(
            nn.Linear(_MATCH_EMBEDDING_SIZE + action_size + 1, _HIDDEN_SIZE),
            nn.ReLU(),
            nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE),
            nn.ReLU(),
            nn.Linear(_HIDDEN_SIZE, 3),
        )

    def forward(self, frames: Tensor, cumulative_actions: Tensor) -> Tensor:
        """Return poses (scenes, views, 3) relative to the first of the uint8 `frames` (scenes, views, 64, 64, 3).

        `cumulative_actions` is (scenes, views, action_size + 1): the sum of each action component since the first view,
        followed by the number of decisions.
        """
        pixels = frames.flatten(0, 1).float().div_(64).sub_(2).permute(0, 3, 1, 2)
        features = functional.normalize(self.features(pixels).flatten(2)).unflatten(0, frames.shape[:2])
        correspondences = (_INVERSE_TEMPERATURE * features[:, :1].mT @ features[:, 1:]).softmax(-1).flatten(2)
        relative_poses = self.head(torch.cat([self.matches(correspondences), cumulative_actions[:, 1:]], -1))
        return functional.pad(relative_poses, (0, 0, 1, 0))
