"""Sampling views of random positions near a track, to train the vision model."""

import numpy as np

from mindseye.envs.batched_env import Scenes, Views, rotate_offsets
from mindseye.envs.racing.car import FRONT_WHEEL_COUNT, MAX_STEER_ANGLE, WHEEL_COUNT
from mindseye.envs.racing.raster import create_canvas
from mindseye.envs.racing.renderer import DEFAULT_COLORS, VIEW, ZOOM_FRAMES, render_views
from mindseye.envs.racing.track import MAX_TILES, TILE, build_track

# Standard deviations of the sampled camera poses, in world units and radians.
_SCENE_POSITION_STD = 4.0
_SCENE_HEADING_STD = 0.3
_VIEW_POSITION_STD = 3.0
_VIEW_HEADING_STD = 0.2
POSE_UNITS = _VIEW_POSITION_STD, _VIEW_POSITION_STD, 1
_ZOOM_PROBABILITY = 0.04  # The probability that a scene is in an episode's initial zoom.
_ZOOM_TILE_COUNT = 8  # Such a scene is on one of this many first tiles.
_SCENES_PER_TRACK = 8
_CANDIDATE_COUNT = 8
_LOOKAHEAD_TILES = 10
_STRAIGHT_WEIGHT = 0.25  # The sampling weight of a straight. A 90-degree turn ahead adds 1.


def sample_scenes(
    rng: np.random.Generator, scene_count: int, view_count: int, view_offsets: np.ndarray | None = None
) -> Scenes:
    """Return the cameras and tracks that `sample_views` renders."""
    tracks = np.zeros((-(-scene_count // _SCENES_PER_TRACK), MAX_TILES), TILE)
    tile_counts = np.array([build_track(rng, tiles) for tiles in tracks])
    track_indices = np.arange(scene_count) // _SCENES_PER_TRACK
    is_zooming = rng.random(scene_count) < _ZOOM_PROBABILITY * (view_offsets is None)
    # Tracks are mostly straights and left turns, but sharp right turns determine whether a lap is finished.
    # Therefore oversample turns, and reverse the heading in half of the scenes.
    is_reversed = (rng.random(scene_count) < 0.5) & ~is_zooming
    scene_tile_counts = tile_counts[track_indices]
    candidate_limits = np.where(is_zooming, _ZOOM_TILE_COUNT, scene_tile_counts)
    candidates = rng.integers(candidate_limits, size=(_CANDIDATE_COUNT, scene_count))
    lookahead_tiles = (candidates + np.where(is_reversed, -_LOOKAHEAD_TILES, _LOOKAHEAD_TILES)) % scene_tile_counts
    headings = tracks["heading"]
    turn_weights = 1 - np.cos(headings[track_indices, lookahead_tiles] - headings[track_indices, candidates])
    # The Gumbel-max trick selects a candidate with probability proportional to its weight.
    selected = (np.log(turn_weights + _STRAIGHT_WEIGHT) + rng.gumbel(size=turn_weights.shape)).argmax(0)
    center_tiles = tracks[track_indices, candidates[selected, np.arange(scene_count)]]
    poses = np.stack([center_tiles["x"], center_tiles["y"], center_tiles["heading"] + np.pi * is_reversed], -1)[:, None]
    poses = poses + rng.normal(0, [_SCENE_POSITION_STD, _SCENE_POSITION_STD, _SCENE_HEADING_STD], (scene_count, 1, 3))
    offsets = (
        rng.standard_normal((scene_count, view_count, 3))
        if view_offsets is None
        else rotate_offsets(view_offsets, poses[..., 2])
    )
    poses = poses + offsets * [_VIEW_POSITION_STD, _VIEW_POSITION_STD, _VIEW_HEADING_STD]

    cameras = np.zeros((scene_count, view_count), VIEW)
    cameras["x"], cameras["y"], cameras["heading"] = np.moveaxis(poses, -1, 0)
    cameras["frame"] = np.where(is_zooming, rng.integers(1, ZOOM_FRAMES, scene_count), ZOOM_FRAMES)[:, None]
    cameras["colors"] = DEFAULT_COLORS
    if view_offsets is None:
        cameras["wheel_angle"][..., :FRONT_WHEEL_COUNT] = rng.uniform(
            -MAX_STEER_ANGLE, MAX_STEER_ANGLE, (scene_count, view_count, 1)
        )
        cameras["wheel_phase"] = rng.uniform(0, 2 * np.pi, (scene_count, view_count, WHEEL_COUNT))
    return Scenes(cameras.ravel(), (tracks, tile_counts), track_indices.repeat(view_count), poses / POSE_UNITS)


def sample_views(
    rng: np.random.Generator, scene_count: int, view_count: int, size: int, view_offsets: np.ndarray | None = None
) -> Views:
    """Implement `ViewSampler.sample_views` on newly generated tracks."""
    cameras, (tracks, tile_counts), track_indices, poses = sample_scenes(rng, scene_count, view_count, view_offsets)
    frames = np.empty((scene_count * view_count, size, size, 3), np.uint8)
    render_views(cameras, tracks, tile_counts, track_indices, create_canvas(size, size), frames)
    return Views(frames.reshape(scene_count, view_count, size, size, 3), poses)
