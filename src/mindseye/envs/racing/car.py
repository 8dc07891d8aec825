"""Car physics: CarRacing-v3's tire model, and the result of Box2D's solver for a hull jointed to four wheels.

Lengths and masses are in Box2D's world units, times in seconds and angles in radians.
"""

import math

import numpy as np

from mindseye.envs.kernels import Record, kernel

FRAME_SECONDS = 1 / 50
WHEEL_COUNT = 4  # front left, front right, rear left, rear right
FRONT_WHEEL_COUNT = 2
AXLE_X = (-1.1, 1.1, -1.1, 1.1)  # from the hull's origin; +y is forward
AXLE_Y = (1.6, 1.6, -1.64, -1.64)
WHEEL_HALF_WIDTH = 0.28
WHEEL_RADIUS = 0.54

_HULL_MASS = 7.06
_HULL_INERTIA = 18.212279
_HULL_CENTER_Y = -0.08253069
_WHEEL_MASS = 0.06048
_WHEEL_INERTIA = 0.0074592  # about the vertical axis
_TOTAL_MASS = _HULL_MASS + WHEEL_COUNT * _WHEEL_MASS
_SPIN_INERTIA = 1.6  # of a wheel about its axle
_ENGINE_POWER = 40_000.0
_ENGINE_SPIN_OFFSET = 5.0  # rad/s; keeps the torque finite at zero spin
_MAX_GAS_INCREMENT = 0.1  # per frame
_BRAKE_RATE = 15.0  # rad/s of spin per frame, at brake 1
_BRAKE_LOCK_THRESHOLD = 0.9  # the brake value that locks the wheels
_TIRE_STIFFNESS = 82.0  # force per unit/s of slip
_ROAD_GRIP = 400.0  # the maximum tire force
_GRASS_GRIP = 240.0
_STEER_GAIN = 50.0  # 1/s
_MAX_STEER_RATE = 3.0  # rad/s
MAX_STEER_ANGLE = 0.4  # rad
# Box2D's limits and tolerances
_MAX_SPEED = 2.0 / FRAME_SECONDS
_ANGULAR_SLOP = math.radians(2)
_LINEAR_SLOP = 0.005
_POSITION_ITERATIONS = 60

CAR = np.dtype(
    [
        # The hull's center of mass
        ("x", "f8"),
        ("y", "f8"),
        ("vx", "f8"),
        ("vy", "f8"),
        ("heading", "f8"),
        ("yaw_rate", "f8"),
        ("gas", "f8"),
        ("wheel_x", "f8", WHEEL_COUNT),
        ("wheel_y", "f8", WHEEL_COUNT),
        ("wheel_vx", "f8", WHEEL_COUNT),
        ("wheel_vy", "f8", WHEEL_COUNT),
        ("wheel_heading", "f8", WHEEL_COUNT),
        ("wheel_yaw_rate", "f8", WHEEL_COUNT),
        ("steer_rate", "f8", WHEEL_COUNT),
        ("spin", "f8", WHEEL_COUNT),  # rad/s about the axle
        ("phase", "f8", WHEEL_COUNT),  # accumulated rotation about the axle, in radians
        ("on_road", "u1", WHEEL_COUNT),
    ],
    align=True,
)


@kernel
def place_car(car: Record, x: float, y: float, heading: float) -> None:
    """Set a zeroed car's hull origin to (x, y). As in Gymnasium, the wheel offsets are not rotated by `heading`.

    The joints correct the wheel positions in the first frame.
    """
    car.x, car.y = x - _HULL_CENTER_Y * math.sin(heading), y + _HULL_CENTER_Y * math.cos(heading)
    car.heading = heading
    for wheel in range(WHEEL_COUNT):
        car.wheel_x[wheel], car.wheel_y[wheel] = x + AXLE_X[wheel], y + AXLE_Y[wheel]
        car.wheel_heading[wheel] = heading


@kernel
def get_hull_origin(car: Record) -> tuple[float, float]:
    """Return the world position of the hull's origin, which is offset from its center of mass."""
    return car.x + _HULL_CENTER_Y * math.sin(car.heading), car.y - _HULL_CENTER_Y * math.cos(car.heading)


@kernel
def apply_controls(car: Record, steer: float, gas: float, brake: float) -> None:
    """Set the steering motors, update the wheels' spin and apply each tire's impulse for one frame."""
    car.gas = min(min(max(gas, 0.0), 1.0), car.gas + _MAX_GAS_INCREMENT)
    for wheel in range(WHEEL_COUNT):
        is_front = wheel < FRONT_WHEEL_COUNT
        angle = car.wheel_heading[wheel] - car.heading
        steer_rate = _STEER_GAIN * ((-steer if is_front else 0.0) - angle)
        at_joint_limit = abs(angle) >= MAX_STEER_ANGLE and steer_rate * angle > 0
        car.steer_rate[wheel] = 0.0 if at_joint_limit else min(max(steer_rate, -_MAX_STEER_RATE), _MAX_STEER_RATE)

        spin = car.spin[wheel]
        if not is_front:
            spin += FRAME_SECONDS * _ENGINE_POWER * car.gas / _SPIN_INERTIA / (abs(spin) + _ENGINE_SPIN_OFFSET)
        if brake >= _BRAKE_LOCK_THRESHOLD:
            spin = 0.0
        elif brake > 0:
            spin -= math.copysign(min(_BRAKE_RATE * brake, abs(spin)), spin)
        car.phase[wheel] += spin * FRAME_SECONDS

        cos, sin = math.cos(car.wheel_heading[wheel]), math.sin(car.wheel_heading[wheel])
        vx, vy = car.wheel_vx[wheel], car.wheel_vy[wheel]
        forward_force = _TIRE_STIFFNESS * (spin * WHEEL_RADIUS - (cos * vy - sin * vx))
        lateral_force = -_TIRE_STIFFNESS * (cos * vx + sin * vy)
        scale = _compute_clamp_factor(forward_force, lateral_force, _ROAD_GRIP if car.on_road[wheel] else _GRASS_GRIP)
        forward_force = forward_force * scale
        lateral_force = lateral_force * scale
        car.spin[wheel] = spin - FRAME_SECONDS * forward_force * WHEEL_RADIUS / _SPIN_INERTIA
        car.wheel_vx[wheel] += FRAME_SECONDS / _WHEEL_MASS * (lateral_force * cos - forward_force * sin)
        car.wheel_vy[wheel] += FRAME_SECONDS / _WHEEL_MASS * (lateral_force * sin + forward_force * cos)


@kernel
def integrate_car(car: Record) -> None:
    """Integrate one frame and solve the joint constraints, as `b2World.Step` does."""
    _solve_velocity_constraints(car)
    scale = _compute_clamp_factor(car.vx, car.vy, _MAX_SPEED)
    car.vx, car.vy = car.vx * scale, car.vy * scale
    car.x = car.x + FRAME_SECONDS * car.vx
    car.y = car.y + FRAME_SECONDS * car.vy
    car.heading = car.heading + FRAME_SECONDS * car.yaw_rate
    for wheel in range(WHEEL_COUNT):
        scale = _compute_clamp_factor(car.wheel_vx[wheel], car.wheel_vy[wheel], _MAX_SPEED)
        car.wheel_vx[wheel] *= scale
        car.wheel_vy[wheel] *= scale
        car.wheel_x[wheel] += FRAME_SECONDS * car.wheel_vx[wheel]
        car.wheel_y[wheel] += FRAME_SECONDS * car.wheel_vy[wheel]
        car.wheel_heading[wheel] += FRAME_SECONDS * car.wheel_yaw_rate[wheel]
    for _ in range(_POSITION_ITERATIONS):
        converged = True
        for wheel in range(WHEEL_COUNT - 1, -1, -1):
            converged &= _solve_position_constraint(car, wheel)
        if converged:
            break


@kernel
def _compute_clamp_factor(x: float, y: float, limit: float) -> float:
    """Return the factor that limits the norm of (x, y) to `limit`."""
    norm_squared = x * x + y * y
    return limit / math.sqrt(norm_squared) if norm_squared > limit * limit else 1.0


@kernel
def _compute_joint_offset(wheel: int, cos: float, sin: float) -> tuple[float, float]:
    """Return the vector from the hull's center of mass to the joint of `wheel`, in world coordinates."""
    x, y = AXLE_X[wheel], AXLE_Y[wheel] - _HULL_CENTER_Y
    return cos * x - sin * y, sin * x + cos * y


@kernel
def _solve_velocity_constraints(car: Record) -> None:
    """Set the velocities that Box2D's 180 iterations converge to: the rigid motion with the five bodies' momentum."""
    cos, sin = math.cos(car.heading), math.sin(car.heading)
    momentum_x, momentum_y = _HULL_MASS * car.vx, _HULL_MASS * car.vy
    angular_momentum = _HULL_INERTIA * car.yaw_rate
    inertia = _HULL_INERTIA
    center_x = center_y = 0.0
    for wheel in range(WHEEL_COUNT):
        x, y = _compute_joint_offset(wheel, cos, sin)
        momentum_x += _WHEEL_MASS * car.wheel_vx[wheel]
        momentum_y += _WHEEL_MASS * car.wheel_vy[wheel]
        angular_momentum += _WHEEL_MASS * (x * car.wheel_vy[wheel] - y * car.wheel_vx[wheel])
        angular_momentum += _WHEEL_INERTIA * (car.wheel_yaw_rate[wheel] - car.steer_rate[wheel])
        inertia += _WHEEL_MASS * (x * x + y * y) + _WHEEL_INERTIA
        center_x, center_y = center_x + _WHEEL_MASS / _TOTAL_MASS * x, center_y + _WHEEL_MASS / _TOTAL_MASS * y
    angular_momentum -= center_x * momentum_y - center_y * momentum_x
    car.yaw_rate = angular_momentum / (inertia - _TOTAL_MASS * (center_x**2 + center_y**2))
    car.vx = momentum_x / _TOTAL_MASS + car.yaw_rate * center_y
    car.vy = momentum_y / _TOTAL_MASS - car.yaw_rate * center_x
    for wheel in range(WHEEL_COUNT):
        x, y = _compute_joint_offset(wheel, cos, sin)
        car.wheel_vx[wheel], car.wheel_vy[wheel] = car.vx - car.yaw_rate * y, car.vy + car.yaw_rate * x
        car.wheel_yaw_rate[wheel] = car.yaw_rate + car.steer_rate[wheel]


@kernel
def _solve_position_constraint(car: Record, wheel: int) -> bool:
    """Correct the joint error of `wheel`, weighted by inverse mass. Return True if it was within tolerance."""
    # The joint limit is active only if the wheel started the frame beyond it, and it tolerates `_ANGULAR_SLOP`.
    angle = car.wheel_heading[wheel] - car.heading
    limit_error = 0.0
    if abs(angle - FRAME_SECONDS * car.steer_rate[wheel]) >= MAX_STEER_ANGLE:
        limit_error = math.copysign(max(abs(angle) - MAX_STEER_ANGLE - _ANGULAR_SLOP, 0.0), angle)
        hull_fraction = _WHEEL_INERTIA / (_WHEEL_INERTIA + _HULL_INERTIA)
        car.heading += limit_error * hull_fraction
        car.wheel_heading[wheel] -= limit_error * (1 - hull_fraction)

    x, y = _compute_joint_offset(wheel, math.cos(car.heading), math.sin(car.heading))
    error_x, error_y = car.wheel_x[wheel] - car.x - x, car.wheel_y[wheel] - car.y - y
    inverse_mass = 1 / _HULL_MASS + 1 / _WHEEL_MASS
    rotation = (x * error_y - y * error_x) / (inverse_mass * _HULL_INERTIA + x * x + y * y)
    impulse_x, impulse_y = (error_x + rotation * y) / inverse_mass, (error_y - rotation * x) / inverse_mass
    car.x = car.x + impulse_x / _HULL_MASS
    car.y = car.y + impulse_y / _HULL_MASS
    car.heading += rotation
    car.wheel_x[wheel] -= impulse_x / _WHEEL_MASS
    car.wheel_y[wheel] -= impulse_y / _WHEEL_MASS
    return error_x**2 + error_y**2 <= _LINEAR_SLOP**2 and abs(limit_error) <= _ANGULAR_SLOP
