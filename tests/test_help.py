"""The command line's help, `--version` and the generated settings reference."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from mindseye.cli import main
from mindseye.cli.commands import COMMANDS
from mindseye.cli.parser import KEY_SETTING_NAMES
from mindseye.cli.settings_help import format_flag, get_setting_groups
from mindseye.cli.settings_reference import format_settings_reference
from mindseye.config.settings import SETTING_NAMES
from mindseye.envs.defaults import get_preset_names, resolve_settings

REPOSITORY_ROOT = Path(__file__).parents[1]
MAX_HELP_LINE_COUNT = 70
TERMINAL_WIDTH = 80
SETTINGS = {setting.name: setting for group in get_setting_groups().values() for setting in group}
IMPORT_CHECK_SCRIPT = """
import sys
from mindseye.cli import main

for arguments in ("--help", "--version", "train --help", "train --help-all", "train racing --out run --population 1"):
    try:
        main(arguments.split())
    except SystemExit as error:
        print(error.code, sorted({"torch", "numba"} & set(sys.modules)), file=sys.stderr)
"""


@pytest.fixture
def get_output(capsys, monkeypatch):
    """Return a function that runs a command that exits with status 0, and returns its stdout."""
    monkeypatch.setenv("COLUMNS", str(TERMINAL_WIDTH))
    monkeypatch.setenv("PYTHON_COLORS", "0")

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(arguments)
        assert exit_info.value.code == 0
        return capsys.readouterr().out

    return run_command


def find_listed_settings(help_text):
    flags = re.findall(r"^  (--[\w-]+)", help_text, re.MULTILINE)
    return {name for name in SETTING_NAMES if format_flag(name) in flags}


def remove_whitespace(text):
    return "".join(text.split())


def test_train_help_is_within_line_and_width_limits(get_output):
    lines = get_output("train", "--help").splitlines()
    assert len(lines) <= MAX_HELP_LINE_COUNT
    assert max(map(len, lines)) <= TERMINAL_WIDTH


def test_train_help_lists_presets_and_key_settings(get_output):
    help_text = get_output("train", "--help")
    assert find_listed_settings(help_text) == set(KEY_SETTING_NAMES)
    assert "--help-all" in help_text
    for preset in get_preset_names():
        assert re.search(rf"^  {preset} +[A-Z].+\.$", help_text, re.MULTILINE)


def test_help_all_describes_every_setting(get_output):
    help_text = get_output("train", "--help-all")
    assert find_listed_settings(help_text) == set(SETTING_NAMES)
    for setting in SETTINGS.values():
        assert re.fullmatch(r"[A-Z].+\.", setting.description), setting.name
        assert remove_whitespace(setting.description) in remove_whitespace(help_text)


@pytest.mark.parametrize("env_name", ["racing", "maze", "dmlab"])
def test_help_shows_resolved_default_of_each_environment(get_output, env_name):
    expected = resolve_settings(env_name, "default", {}).vision_steps
    assert re.search(rf"{env_name}[a-z,]*:{expected}\b", remove_whitespace(get_output("train", "--help")))


def test_environment_option_shows_only_defaults_of_environments_that_use_it():
    assert SETTINGS["render_fallback"].format_defaults() == "false"
    assert SETTINGS["max_turn"].format_defaults() == str(resolve_settings("maze", "default", {}).max_turn)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(get_output, command):
    assert get_output(command, "--help").startswith(f"usage: mindseye {command} ")


def test_version_matches_pyproject(get_output):
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    assert get_output("--version") == f"mindseye {project['version']}\n"


def test_help_and_invalid_command_import_neither_torch_nor_numba(tmp_path):
    command = [sys.executable, "-c", IMPORT_CHECK_SCRIPT]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    *help_lines, error_line = result.stderr.splitlines()
    assert help_lines == ["0 []"] * 4
    assert re.fullmatch(r"mindseye: invalid setting population.* \[\]", error_line)


def test_settings_reference_is_up_to_date():
    actual = (REPOSITORY_ROOT / "docs/settings.md").read_text(encoding="utf-8")
    assert actual == format_settings_reference(), "run `python -m mindseye.cli.settings_reference > docs/settings.md`"
