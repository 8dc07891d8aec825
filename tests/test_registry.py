"""The environment registry: each definition meets one contract, and adding one needs no edit elsewhere."""

import ast
import base64
import json
import re
import shutil
from dataclasses import fields
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import toy_definition
import toy_envs  # noqa: F401
from conftest import HEADLESS_ENVIRON, get_cli_error, read_run_results, run_cli, train_tiny_run

import mindseye
from mindseye import MindseyeError
from mindseye.cli import main
from mindseye.config.presets import SHARED_PRESETS
from mindseye.config.settings import FRAME_SIZE, EnvSettings
from mindseye.envs.batched_env import ViewSampler
from mindseye.envs.defaults import check_no_ignored_settings, resolve_settings
from mindseye.envs.definition import EnvDefinition
from mindseye.envs.registry import EXTERNAL_NAME, get_built_in_names, get_definition, load_definitions
from mindseye.envs.selection import EnvSelection
from mindseye.study.definition import MEASURES

PACKAGE_DIRECTORY = Path(mindseye.__file__).parent
ALL_ENV_NAMES = [*get_built_in_names(), "toy", "BrightHalf-v0"]
"""An environment for each definition."""
RUNNABLE_ENV_NAMES = [name for name in ALL_ENV_NAMES if name != "dmlab"]
"""Those that need no external engine."""


@pytest.fixture
def registered_toy(monkeypatch):
    monkeypatch.setitem(load_definitions(), "toy", toy_definition.DEFINITION)


def create_env_and_interface(env_name):
    definition = get_definition(env_name)
    env_config = EnvSelection(env_name).resolve()
    interface = definition.build_interface(env_config, resolve_settings(env_name, "default", {}))
    return definition.create_env_for_agent(env_config, interface), interface


def test_env_added_in_one_file_trains_and_reports(tmp_path):
    package_copy = tmp_path / "src/mindseye"
    shutil.copytree(PACKAGE_DIRECTORY, package_copy, ignore=shutil.ignore_patterns("*.nbi", "*.nbc"))
    (package_copy / "envs/toy").mkdir()
    shutil.copy(toy_definition.__file__, package_copy / "envs/toy/definition.py")
    run_directory = tmp_path / "run"
    # Compiling the agent's kernels for the copy would take longer than the training.
    environ = HEADLESS_ENVIRON | {"PYTHONPATH": str(package_copy.parent), "NUMBA_OPT": "1"}

    training = run_cli("train", "toy", "--out", run_directory, "--workers=1", env=environ, cwd=tmp_path)
    assert training.returncode == 0, training.stderr
    score = json.loads((run_directory / "score.json").read_text())
    assert score["env"] == "toy" and score["episodes"] == toy_definition.DEFAULT_SETTINGS["test_episodes"]
    assert score["mean"] > 9  # The maximum is about 13, and a random policy scores under 1.
    assert f"final distance {score['final_distance']:.2f}" in training.stdout

    reporting = run_cli("report", run_directory, "--workers=1", env=environ, cwd=tmp_path)
    assert reporting.returncode == 0, reporting.stderr
    page = (run_directory / "report.html").read_text(encoding="utf-8")
    assert ">toy</h2>" in page and f"{score['mean']:.1f}" in page and "<video" in page
    plots = b"".join(map(base64.b64decode, re.findall(r"data:image/svg\+xml;base64,([\w+/=]+)", page))).decode()
    assert "Horizontal velocity" in plots and "Vertical velocity" in plots


@pytest.mark.usefixtures("registered_toy")
@pytest.mark.parametrize("env_name", ALL_ENV_NAMES)
def test_definition_declares_valid_settings_and_capabilities(env_name):
    definition = get_definition(env_name)
    assert definition.name == (env_name if env_name in get_built_in_names() else EXTERNAL_NAME)
    assert set(definition.setting_names) <= {field.name for field in fields(EnvSettings)}
    for preset in {*SHARED_PRESETS, *definition.preset_settings}:
        check_no_ignored_settings(env_name, preset, resolve_settings(env_name, preset, {}), definition.default_settings)
    if definition.has_cuda_kernels:
        assert type(definition).create_cuda_simulator is not EnvDefinition.create_cuda_simulator
    if spec := definition.gymnasium_spec:
        assert gymnasium.spec(spec.id).max_episode_steps == spec.max_episode_steps
        assert definition.matches_gymnasium_id(spec.id)
    assert len(definition.report_labels.action_names) == 2


@pytest.mark.usefixtures("registered_toy")
@pytest.mark.parametrize("env_name", RUNNABLE_ENV_NAMES)
def test_env_meets_batched_env_contract(env_name):
    definition = get_definition(env_name)
    env, interface = create_env_and_interface(env_name)
    assert isinstance(env, ViewSampler) == definition.samples_views
    assert env.steps_per_second > 0 and env.max_steps > 0 and env.batch_size > 0

    env.reset(np.arange(3))
    env_indices = np.array([0, 2])
    for size in (32, FRAME_SIZE):
        frames = env.render_frames(env_indices, size)
        assert (frames.shape, frames.dtype) == ((2, size, size, 3), np.uint8)
    preview = env.render_preview(1)
    assert (preview.shape[2:], preview.dtype) == ((3,), np.uint8)
    assert env.get_poses(env_indices).shape == (2, 3)
    assert env.compute_timeout_penalty(env_indices).shape == (2,)
    assert env.get_terminated().tolist() == [False] * 3

    agent_actions = np.random.default_rng(0).uniform(-1, 1, (2, interface.action_size))
    projected_actions = definition.project_actions(interface, agent_actions)
    assert projected_actions.shape == (2, 2) and np.abs(projected_actions).max() <= 1
    actions = interface.to_env_actions(agent_actions)
    rewards, done = env.step(env_indices, actions, 1)
    assert rewards.shape == (2,) and np.isfinite(rewards).all() and done.tolist() == [False, False]
    assert env.step(env_indices, actions, env.max_steps - 1)[1].tolist() == [True, True]

    outcomes = env.get_outcomes()
    assert all(values.shape == (3,) for values in outcomes.values())
    for name, template in definition.outcome_formats.items():
        assert template.format(outcomes[name].mean())
    assert set(definition.compute_measures(outcomes)) <= set(MEASURES)


@pytest.mark.usefixtures("registered_toy")
@pytest.mark.parametrize("env_name", RUNNABLE_ENV_NAMES)
def test_episode_depends_only_on_its_seed(env_name):
    env, interface = create_env_and_interface(env_name)

    def run_episode(seeds, env_index):
        env.reset(np.array(seeds))
        env_indices = np.arange(len(seeds))
        actions = interface.to_env_actions(np.full((len(seeds), interface.action_size), 0.5))
        history = []
        for _ in range(7):
            rewards, _ = env.step(env_indices, actions, 1)
            history.append((rewards[env_index], env.render_frames(env_indices, 32)[env_index].tobytes()))
        return history

    assert run_episode([5], 0) == run_episode([1, 2, 5], 2) != run_episode([6], 0)


def find_compared_strings(tree):
    """Yield the line and value of each string literal that is compared or matched in `tree`."""
    for node in ast.walk(tree):
        match node:
            case ast.Compare():
                operands = [node.left, *node.comparators]
            case ast.MatchValue():
                operands = [node.value]
            case ast.Call(func=ast.Attribute(attr="startswith" | "endswith")):
                operands = node.args
            case _:
                continue
        for operand in operands:
            for element in getattr(operand, "elts", [operand]):
                if isinstance(element, ast.Constant) and isinstance(element.value, str):
                    yield element.lineno, element.value


@pytest.mark.parametrize(
    "source",
    ['env == "maze"', '"maze" != env', 'env in ("maze",)', 'env.startswith("maze")', 'match env:\n case "maze": pass'],
)
def test_find_compared_strings_detects_branch(source):
    assert [value for _, value in find_compared_strings(ast.parse(source))] == ["maze"]


def test_shared_code_does_not_branch_on_env_names():
    definitions = load_definitions()
    env_names = {*definitions, *(each.gymnasium_spec.id for each in definitions.values() if each.gymnasium_spec)}
    paths = [path.relative_to(PACKAGE_DIRECTORY) for path in PACKAGE_DIRECTORY.rglob("*.py")]
    violations = [
        f"{path}:{line_number}: {value!r}"
        for path in paths
        if path.parts[0] not in ("envs", "bench")  # The benchmarks name the environments that they time.
        for line_number, value in find_compared_strings(ast.parse((PACKAGE_DIRECTORY / path).read_bytes()))
        if value in env_names
    ]
    assert not violations


def test_new_run_rejects_setting_of_another_env(tmp_path):
    message = get_cli_error("train", "racing", "--max-turn", 30, "--out", tmp_path / "run")
    assert all(fragment in message for fragment in ("max_turn", "30", "racing"))
    with pytest.raises(MindseyeError, match="car_actions"):
        mindseye.train("maze", tmp_path / "run", car_actions="three")
    assert not list(tmp_path.iterdir())


def test_stored_settings_file_is_valid_config_for_new_run(tmp_path):
    expected = train_tiny_run(tmp_path / "original")
    config_path = tmp_path / "original/settings.toml"
    assert "max_turn" in config_path.read_text()  # It lists the settings that racing ignores too.
    main(["train", "racing", "--config", str(config_path), "--out", str(tmp_path / "copy"), "--workers=1"])
    assert read_run_results(tmp_path / "copy") == expected
