"""Argument parsing. It imports neither torch nor Numba, so that help and usage errors are fast."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn, get_origin

from mindseye.api import MAX_EPISODES
from mindseye.bench import BENCHMARK_GROUPS
from mindseye.cli.settings_help import SettingInfo, describe_preset, format_flag, get_setting_groups
from mindseye.config.compute import MAX_WORKERS, ComputeOptions
from mindseye.config.seeds import FIRST_TEST_SEED, MAX_SEED
from mindseye.config.settings import SETTING_NAMES, format_suggestion
from mindseye.envs.defaults import get_preset_names
from mindseye.envs.registry import get_built_in_names
from mindseye.errors import MindseyeError
from mindseye.storage.shipped import SHIPPED_AGENTS

KEY_SETTING_NAMES = (
    "seed",
    "vision",
    "optimizer",
    "latents",
    "memory_size",
    "repeat",
    "vision_steps",
    "vision_rate",
    "generations",
    "population",
    "trials",
)
"""The settings that `train --help` lists."""
_TRAIN_PARSER_OPTIONS: dict[str, Any] = {
    "prog": "mindseye train",
    "usage": "%(prog)s ENV --out DIR [options] [settings]",
    "description": "Train an agent, or resume the run in DIR.",
    "formatter_class": argparse.RawDescriptionHelpFormatter,
}
_DEFAULTS_NOTE = (
    "Each setting is also a key in a --config file: --vision-rate is vision_rate.\n"
    "The defaults shown are those of the default preset and vision model."
)


class _ArgumentParser(argparse.ArgumentParser):
    """Rejects abbreviated flags, and raises `MindseyeError` for a usage error."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise MindseyeError(message)


class _PrintAction(argparse.Action):
    """Prints the result of `get_text` and exits, as `--help` does."""

    def __init__(self, option_strings: Sequence[str], dest: str, get_text: Callable[[], str], help: str) -> None:
        super().__init__(option_strings, dest, nargs=0, default=argparse.SUPPRESS, help=help)
        self._get_text = get_text

    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> NoReturn:
        print(self._get_text().rstrip())
        parser.exit()


def _format_version() -> str:
    try:
        return f"mindseye {metadata.version('mindseye')}"
    except metadata.PackageNotFoundError:
        raise MindseyeError("the version is unknown, because the mindseye distribution is not installed") from None


def _format_full_train_help() -> str:
    parser = _ArgumentParser(**_TRAIN_PARSER_OPTIONS)
    _add_train_arguments(parser, show_all_settings=True)
    return parser.format_help()


def _parse_integer(minimum: int, maximum: int, text: str) -> int:
    with suppress(ValueError):
        if minimum <= (value := int(text)) <= maximum:
            return value
    raise argparse.ArgumentTypeError(f"got {text!r}; expected an integer from {minimum} to {maximum}")


def _parse_json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"""got {text!r}; expected a JSON object such as '{{"frame_skip": 4}}'""")


def _parse_array_task(text: str) -> tuple[int, int]:
    """Return the task index and the task count in "I/N"."""
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"got {text!r}; expected I/N with I from 0 to N - 1")
    return int(match[1]), int(match[2])


def _add_setting(group: argparse._ArgumentGroup, setting: SettingInfo, help_text: str | None) -> None:
    """Add the flag of `setting`, hidden if `help_text` is None. `create_settings` converts and validates numbers."""
    options: dict[str, Any] = {"metavar": {float: "X", str: "TEXT"}.get(setting.value_type, "N")}
    if setting.value_type is bool:
        options = {"action": argparse.BooleanOptionalAction}
    elif setting.choices:
        options = {"choices": setting.choices, "type": str.lower if isinstance(setting.choices[0], str) else int}
    elif get_origin(setting.value_type) is tuple:
        options["nargs"] = "+"
    options["help"] = help_text.replace("%", "%%") if help_text else argparse.SUPPRESS
    group.add_argument(format_flag(setting.name), default=argparse.SUPPRESS, **options)


def _add_key_settings(parser: argparse.ArgumentParser) -> None:
    """Add every setting, and show `KEY_SETTING_NAMES` alone in the help."""
    group = parser.add_argument_group("key settings (--help-all lists every setting)")
    for settings in get_setting_groups().values():
        for setting in settings:
            is_shown = setting.name in KEY_SETTING_NAMES
            _add_setting(
                group, setting, f"{setting.summary} (default: {setting.format_defaults()})" if is_shown else None
            )


def _add_all_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument_group("settings", _DEFAULTS_NOTE)
    for title, settings in get_setting_groups().items():
        group = parser.add_argument_group(title)
        for setting in settings:
            details = "; ".join(filter(None, [setting.format_range(), f"default: {setting.format_defaults()}"]))
            _add_setting(group, setting, f"{setting.description} ({details})")


def _add_workers_argument(parser: argparse.ArgumentParser, help_text: str) -> None:
    parser.add_argument("--workers", type=partial(_parse_integer, 1, MAX_WORKERS), metavar="N", help=help_text)


def _add_cluster_argument(container: argparse._ActionsContainer) -> None:
    container.add_argument("--cluster", metavar="ADDRESS", help="run episodes on this Dask scheduler's workers")


def _add_compute_arguments(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each field of `ComputeOptions`."""
    _add_workers_argument(parser, "number of CPU workers (default: all available cores)")
    parser.add_argument(
        "--device",
        choices=["auto", "cpu", "cuda"],
        default="auto",
        help="auto (default) uses a GPU only to train large models",
    )
    _add_cluster_argument(parser)
    parser.add_argument(
        "--simulate-on-gpu", action="store_true", help="--device cuda, but fail if episodes need the CPU"
    )


def _add_env_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--env-arguments", type=_parse_json_object, metavar="JSON", help="keyword arguments of a Gymnasium environment"
    )
    maze_group = parser.add_mutually_exclusive_group()
    maze_group.add_argument("--layouts", type=Path, nargs="+", metavar="FILE", help="text files with maze layouts")
    maze_group.add_argument("--generated", action="store_true", help="generate a new maze for every episode")


def _add_agent_argument(parser: argparse.ArgumentParser) -> None:
    help_text = f"a run directory, an agent file, or a pretrained agent: {', '.join(SHIPPED_AGENTS)}"
    parser.add_argument("agent_source", metavar="AGENT", help=help_text)


def _add_episode_arguments(parser: argparse.ArgumentParser, seed_help: str) -> None:
    _add_agent_argument(parser)
    parser.add_argument("--env", help="a built-in environment or a Gymnasium id (default: the agent's environment)")
    parser.add_argument(
        "--seed",
        type=partial(_parse_integer, 0, MAX_SEED),
        default=FIRST_TEST_SEED,
        metavar="N",
        help=f"{seed_help} (default: %(default)s, the first test seed)",
    )
    _add_env_arguments(parser)


def _add_output_file_arguments(parser: argparse.ArgumentParser, suffix: str) -> None:
    parser.add_argument(
        "--out", dest="output_path", type=Path, required=True, metavar=f"FILE{suffix}", help="output file"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the output file if it exists")


def _add_output_directory_argument(parser: argparse.ArgumentParser, help_text: str, required: bool = True) -> None:
    parser.add_argument("--out", dest="output_directory", type=Path, required=required, metavar="DIR", help=help_text)


def _add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", dest="as_json", action="store_true", help="print the result as one JSON object")


def _add_train_arguments(parser: argparse.ArgumentParser, show_all_settings: bool = False) -> None:
    parser.add_argument("env", metavar="ENV", help=f"{', '.join(get_built_in_names())}, or a Gymnasium id")
    parser.add_argument(
        "--help-all", action=_PrintAction, get_text=_format_full_train_help, help="show the help with every setting"
    )
    _add_output_directory_argument(parser, "run directory, for checkpoints and results")
    parser.add_argument("--preset", metavar="NAME", help="one of the presets below")
    parser.add_argument("--config", type=Path, metavar="FILE.toml", help="settings file; flags override it")
    parser.add_argument("--vision-from", type=Path, metavar="DIR", help="reuse the vision model of another run")
    _add_env_arguments(parser)
    _add_compute_arguments(parser)
    presets = get_preset_names()
    name_width = max(map(len, presets))
    parser.add_argument_group("presets", "\n".join(f"{name:{name_width}}  {describe_preset(name)}" for name in presets))
    if show_all_settings:
        _add_all_settings(parser)
    else:
        _add_key_settings(parser)


def _add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    _add_episode_arguments(parser, "episode i uses seed N + i")
    parser.add_argument(
        "--episodes",
        type=partial(_parse_integer, 1, MAX_EPISODES),
        default=100,
        metavar="N",
        help="number of episodes (default: %(default)s)",
    )
    _add_json_argument(parser)
    _add_compute_arguments(parser)


def _add_watch_arguments(parser: argparse.ArgumentParser) -> None:
    _add_episode_arguments(parser, "seed of the episode")
    _add_output_file_arguments(parser, ".mp4")
    mode_group = parser.add_mutually_exclusive_group()
    _add_cluster_argument(mode_group)
    mode_group.add_argument(
        "--dream", action="store_true", help="show the RNN's decoded predictions next to the real frames"
    )


def _add_export_arguments(parser: argparse.ArgumentParser) -> None:
    _add_agent_argument(parser)
    _add_output_file_arguments(parser, ".onnx")


def _add_report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "input_directories", type=Path, nargs="+", metavar="DIR", help="a run, a study or a directory of runs"
    )
    _add_output_directory_argument(parser, "directory for report.html (default: the input directory)", required=False)
    parser.add_argument("--env", metavar="MODULE:ID", help="import MODULE, which registers the runs' environment ID")
    _add_compute_arguments(parser)


def _add_reproduce_arguments(parser: argparse.ArgumentParser) -> None:
    _add_output_directory_argument(parser, "study directory, for the runs and the report")
    parser.add_argument(
        "--study", dest="study_path", type=Path, metavar="FILE.toml", help="study file (default: the thesis' study)"
    )
    parser.add_argument("--preset", choices=["smoke"], help="shorten every run, to test the study")
    parser.add_argument("--seeds", type=int, nargs="+", metavar="N", help="run seeds (default: the study's seeds)")
    parser.add_argument(
        "--task",
        dest="array_task",
        type=_parse_array_task,
        metavar="I/N",
        help="train only partition I (from 0) of N, and write no report; a SLURM array does not need this",
    )
    parser.add_argument("--dry-run", action="store_true", help="only validate the study and estimate its duration")
    _add_compute_arguments(parser)


def _add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only",
        dest="groups",
        nargs="+",
        choices=BENCHMARK_GROUPS,
        default=BENCHMARK_GROUPS,
        metavar="GROUP",
        help="benchmark groups to run: %(choices)s (default: all)",
    )
    _add_workers_argument(parser, "number of CPU cores to use (default: at most 2)")
    _add_json_argument(parser)


def _create_parser() -> argparse.ArgumentParser:
    parser = _ArgumentParser(prog="mindseye", description="Train and run World Models agents.")
    parser.add_argument("--version", action=_PrintAction, get_text=_format_version, help="show the version and exit")
    subparsers = parser.add_subparsers(dest="command", required=True, title="commands")

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        return subparsers.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")

    _add_train_arguments(
        subparsers.add_parser("train", help="train an agent, or resume a run", **_TRAIN_PARSER_OPTIONS)
    )
    _add_evaluate_arguments(add_command("evaluate", "compute an agent's mean return"))
    _add_watch_arguments(add_command("watch", "record a video of one episode"))
    _add_export_arguments(add_command("export", "export an agent to an ONNX file"))
    _add_report_arguments(add_command("report", "write an HTML report with plots, tables and videos"))
    _add_reproduce_arguments(add_command("reproduce", "run or resume a study, and write its report"))
    _add_bench_arguments(add_command("bench", "benchmark mindseye against other installed simulators"))
    return parser


def _run_command(argv: Sequence[str] | None) -> None:
    arguments, unknown_arguments = _create_parser().parse_known_args(argv)
    if unknown_arguments:
        setting_flags = map(format_flag, SETTING_NAMES if arguments.command == "train" else ())
        suggestion = format_suggestion(unknown_arguments[0].partition("=")[0], setting_flags)
        raise MindseyeError(f"unknown argument {unknown_arguments[0]}{suggestion}")
    from mindseye.cli.commands import COMMANDS

    options = vars(arguments)
    if "device" in options:
        options["compute"] = ComputeOptions(*map(options.pop, ComputeOptions._fields))
    COMMANDS[options.pop("command")](**options)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command in `argv`, or in `sys.argv`. Exits with 1 and a one-line message on error, and 130 on Ctrl-C."""
    try:
        _run_command(argv)
    except (MindseyeError, OSError) as error:
        sys.exit(f"mindseye: {error}")
    except KeyboardInterrupt:
        print("mindseye: interrupted", file=sys.stderr)
        sys.exit(130)
