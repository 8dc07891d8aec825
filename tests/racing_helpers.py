"""Gymnasium's CarRacing-v3 as a reference, and scripted drivers."""

import gymnasium
import numpy as np
import pytest

FIRST_ENV_INDICES = np.array([0])


def create_reference_env(seed, render=False):
    """Return a new CarRacing-v3 and its first observation. Rendering is optional, since it takes 90% of a step."""
    pytest.importorskip("Box2D", reason="Box2D is not installed: building it needs a C++ compiler")
    reference_env = gymnasium.make("CarRacing-v3", disable_env_checker=True)
    if not render:
        reference_env.unwrapped._render = lambda mode: None
    return reference_env, reference_env.reset(seed=seed)[0]


def copy_car_state(reference_env, env):
    """Copy the state of the Box2D car in `reference_env` to index 0 of `env`."""
    car = env.cars[0]
    hull = reference_env.unwrapped.car.hull
    wheels = reference_env.unwrapped.car.wheels
    car["x"], car["y"] = hull.worldCenter
    car["vx"], car["vy"] = hull.linearVelocity
    car["heading"] = hull.angle
    car["yaw_rate"] = hull.angularVelocity
    car["gas"] = wheels[2].gas
    for wheel_index, wheel in enumerate(wheels):
        car["wheel_x"][wheel_index], car["wheel_y"][wheel_index] = wheel.position
        car["wheel_vx"][wheel_index], car["wheel_vy"][wheel_index] = wheel.linearVelocity
        car["wheel_heading"][wheel_index] = wheel.angle
        car["wheel_yaw_rate"][wheel_index] = wheel.angularVelocity
        car["spin"][wheel_index] = wheel.omega
        car["phase"][wheel_index] = wheel.phase
        car["on_road"][wheel_index] = bool(wheel.tiles)


def find_nearest_tile(env):
    car = env.cars[0]
    tiles = env.tracks[0, : env.laps["tile_count"][0]]
    return np.hypot(tiles["x"] - car["x"], tiles["y"] - car["y"]).argmin()


def drive_straight(env, noise=0.0):
    """Return an action that holds the initial heading, with the most gas that does not spin the car."""
    car = env.cars[0]
    heading_error = car["heading"] - env.tracks[0, 0]["heading"]
    gas = 0.3 + np.hypot(car["vx"], car["vy"]) / 150
    return np.array([0.2 * heading_error + 0.05 * car["yaw_rate"] + noise, min(gas, 0.7), 0])


def follow_road(env, speed=55, offset=0):
    """Return an action that steers at a point 4 tiles ahead and `offset` to the right of the center line."""
    car = env.cars[0]
    target_tile = env.tracks[0, (find_nearest_tile(env) + 4) % env.laps["tile_count"][0]]
    x = target_tile["x"] + offset * target_tile["right_x"] - car["x"]
    y = target_tile["y"] + offset * target_tile["right_y"] - car["y"]
    heading_error = (np.arctan2(-x, y) - car["heading"] + np.pi) % (2 * np.pi) - np.pi
    return np.array([-0.6 * heading_error, 0.5 * (np.hypot(car["vx"], car["vy"]) < speed), 0])
