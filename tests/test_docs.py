"""Every code block, link, source path and API signature in the README, the changelog and docs/ matches the code."""

import argparse
import importlib.util
import inspect
import re
import shlex
import sys
import tomllib
from annotationlib import Format
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock
from urllib.parse import urlsplit

import pytest
from conftest import TINY_SETTINGS
from markdown_it import MarkdownIt

import mindseye
from mindseye.cli import main
from mindseye.envs.defaults import resolve_settings
from mindseye.envs.maze.layout import parse_layout
from mindseye.interop.latents import LatentObservation
from mindseye.interop.sb3 import BatchedVecEnv
from mindseye.models.agent import Agent
from mindseye.models.gqn import GQN
from mindseye.models.vision import VisionModel
from mindseye.study.definition import read_study

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
BENCHMARK_PEERS = {"envpool", "reinfors"}


class CodeBlock(NamedTuple):
    page: str
    line_number: int
    language: str
    file_name: str
    """The word after the language. The commands on the same page find the block's text in a file of this name."""
    text: str


class CommandInterruptedError(Exception):
    """Raised by a mock, to stop a command before it starts any work."""


@cache
def parse_page(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def get_inline_tokens(page):
    return [child for token in parse_page(page) for child in token.children or []]


def get_code_spans(page):
    return [token.content for token in get_inline_tokens(page) if token.type == "code_inline"]


def get_code_blocks(page):
    blocks = []
    for token in parse_page(page):
        if token.type in ("fence", "code_block"):
            language, _, file_name = token.info.partition(" ")
            blocks.append(CodeBlock(page, token.map[0] + 1, language, file_name, token.content))
    return blocks


def get_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    tokens = parse_page(page)
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def enter_page_directory(page, directory, monkeypatch):
    """Change to `directory`, with the examples and the files that the named blocks of `page` define."""
    monkeypatch.chdir(directory)
    Path("examples").symlink_to(ROOT / "examples")
    for block in get_code_blocks(page):
        if block.file_name:
            Path(block.file_name).write_text(block.text, encoding="utf-8")


def mock_run_execution():
    return mock.patch("mindseye.training.run.execute_run", side_effect=CommandInterruptedError)


def check_mindseye_command(arguments):
    """Parse `arguments` with the real parser. For `train`, also resolve the environment and the settings."""
    parse_known_args = argparse.ArgumentParser.parse_known_args

    def parse_and_interrupt(parser, *args, **kwargs):
        namespace, unknown_arguments = parse_known_args(parser, *args, **kwargs)
        if parser.prog != "mindseye":  # A subcommand's parser, which the top-level one calls.
            return namespace, unknown_arguments
        assert not unknown_arguments, f"unknown arguments {unknown_arguments} in {shlex.join(arguments)}"
        raise CommandInterruptedError

    if arguments[0] == "train":
        interruption = mock_run_execution()
    else:
        interruption = mock.patch.object(argparse.ArgumentParser, "parse_known_args", parse_and_interrupt)
    with interruption, pytest.raises((CommandInterruptedError, SystemExit)) as raised:
        main(arguments)
    assert raised.type is CommandInterruptedError or raised.value.code == 0  # `--help` and `--version` exit with 0.


def check_requirement(requirement):
    if local_package := re.fullmatch(r"\.(?:\[(\w+)\])?", requirement):
        assert local_package[1] in (None, *PYPROJECT["project"]["optional-dependencies"])
    else:
        assert requirement in BENCHMARK_PEERS


def check_shell_line(line):
    match shlex.split(line, comments=True):
        case ["mindseye", *arguments] | ["python", "-m", "mindseye.bench.run_cost", *arguments] if arguments:
            check_mindseye_command(arguments)
        case ["sbatch", *_, "--wrap", command]:
            check_shell_line(command)
        case ["make", target]:
            assert re.search(rf"^{re.escape(target)}:", (ROOT / "Makefile").read_text(encoding="utf-8"), re.MULTILINE)
        case ["python" | "python3", "-m", module, *_]:
            assert importlib.util.find_spec(module), f"module {module} does not exist"
        case ["python" | "pytest", path, *_]:
            assert (ROOT / path).is_file()
        case ["pip", "install", *requirements]:
            for requirement in requirements:
                check_requirement(requirement)
        case ["export", assignment]:
            assert re.fullmatch(r"DASK_DISTRIBUTED__COMM__TLS__[A-Z_{},]+=\w+\.pem", assignment)
        case [] | ["source", ".venv/bin/activate"]:
            pass
        case _:
            pytest.fail(f"check_shell_line has no rule for {line!r}")


def check_shell_block(block):
    for line in block.text.replace("\\\n", " ").splitlines():
        check_shell_line(line)


def run_python_block(block):
    """Run the block as a script, in one process, with `TINY_SETTINGS` and a mock of SLURM."""
    train = mindseye.train
    evaluate = mindseye.evaluate

    def train_tiny_agent(*args, **kwargs):
        if "cluster" in kwargs:  # The mock has no scheduler to connect to, so only resolve the settings.
            with mock_run_execution(), pytest.raises(CommandInterruptedError):
                train(*args, **kwargs | {"cluster": None})
            return None
        overrides = {**TINY_SETTINGS, "vision_steps": 2, "replay_frames": 32, "generations": 1, "workers": 1}
        return train(*args, **kwargs | overrides)

    def evaluate_in_process(*args, **kwargs):
        return evaluate(*args, **kwargs | {"workers": 1})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mindseye, "train", train_tiny_agent)
        patch.setattr(mindseye, "evaluate", evaluate_in_process)
        patch.setitem(sys.modules, "dask_jobqueue", mock.MagicMock())
        exec(compile(block.text, f"{block.page}:{block.line_number}", "exec"), {"__name__": "__main__"})


def check_toml_block(block):
    values = tomllib.loads(block.text)
    if "rows" not in values:
        resolve_settings("racing", "default", values)
        return
    Path("study.toml").write_text(block.text, encoding="utf-8")
    study = read_study(Path("study.toml"))
    for row in study.rows:
        resolve_settings(row.env or study.env, row.preset or study.preset or "default", study.settings | row.settings)


def check_layout_block(block):
    parse_layout(block.text)


def check_mermaid_block(block):
    header, *edges = block.text.splitlines()
    node = r"\w+(\[[^\]]+\])?"
    assert header == "flowchart LR"
    for edge in edges:
        assert re.fullmatch(rf" +{node} (-- .+ -->|-\. .+ \.->) {node}", edge)


BLOCK_CHECKS = {
    "sh": check_shell_block,
    "python": run_python_block,
    "toml": check_toml_block,
    "layout": check_layout_block,
    "mermaid": check_mermaid_block,
}


@pytest.mark.parametrize(
    "block",
    [block for page in PAGES for block in get_code_blocks(page)],
    ids=lambda block: f"{block.page}:{block.line_number}",
)
def test_code_block(block, tmp_path, monkeypatch):
    assert block.language in BLOCK_CHECKS, f"language is {block.language!r}; expected one of {list(BLOCK_CHECKS)}"
    enter_page_directory(block.page, tmp_path, monkeypatch)
    BLOCK_CHECKS[block.language](block)


@pytest.mark.parametrize(
    "line",
    [
        "mindseye evaluate racing-gqn --no-such-flag",
        "mindseye train racing --out run --latents 0",
        "mindseye train racing --out run --config missing.toml",
        "make missing-target",
        "python -m mindseye.missing_module",
        "pip install '.[missing]'",
        "unknown-command",
    ],
)
def test_invalid_shell_line_fails_its_check(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        check_shell_line(line)


@pytest.mark.parametrize("page", PAGES)
def test_inline_commands_are_valid(page, tmp_path, monkeypatch):
    enter_page_directory(page, tmp_path, monkeypatch)
    for span in get_code_spans(page):
        is_command = re.match(r"(mindseye|python) .*-\w|make \w", span)
        has_placeholder = re.search(r"\b[A-Z]{2,}\b|\.\.\.", span)
        if is_command and not has_placeholder:
            check_shell_line(span)


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_and_anchors_exist(page):
    for token in get_inline_tokens(page):
        address = urlsplit(token.attrs.get("href") or token.attrs.get("src") or "")
        if address.scheme:
            continue
        target = (ROOT / page).parent / address.path if address.path else ROOT / page
        assert target.exists(), f"{address.geturl()} does not exist"
        if address.fragment:
            assert address.fragment in get_anchors(target), f"{address.geturl()} matches no heading"


@pytest.mark.parametrize("page", PAGES)
def test_cited_source_paths_exist(page):
    for span in get_code_spans(page):
        if re.fullmatch(r"[\w/]+\.(py|lua)|(src|tests|docs|examples)/\S*", span):
            pattern = span.replace("NAME", "*")
            directories = ROOT, ROOT / "src/mindseye", ROOT / "examples"
            assert any(next(directory.glob(pattern), None) for directory in directories), f"{span} does not exist"


def format_signature(name, function):
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    return f"{name}{inspect.Signature(parameters)}".replace("'", '"')


PUBLIC_CALLABLES = {
    **{f"mindseye.{name}": getattr(mindseye, name) for name in mindseye.__all__ if name != "MindseyeError"},
    **{f"agent.{name}": getattr(Agent, name) for name in ("reset", "act", "encode", "predict")},
    "vision.decode": VisionModel.decode,
    "gqn.imagine": GQN.imagine,
    "LatentObservation": LatentObservation.__init__,
    "BatchedVecEnv": BatchedVecEnv.__init__,
}


@pytest.mark.parametrize("name", PUBLIC_CALLABLES)
def test_api_reference_has_signature(name):
    assert format_signature(name, PUBLIC_CALLABLES[name]) in get_code_spans("docs/api.md")


def test_layer_table_matches_import_contract():
    section = (ROOT / "docs/development.md").read_text(encoding="utf-8").split("## Layers")[1].split("\n## ")[0]
    documented_layers = [re.findall(r"\w+", cell) for cell in re.findall(r"^\| (`.+?) \|", section, re.MULTILINE)]
    contract = PYPROJECT["tool"]["importlinter"]["contracts"][0]
    assert documented_layers == [layer.split(" | ") for layer in contract["layers"] if layer != "__main__"]


def test_citation_has_package_version():
    assert f"\nversion: {PYPROJECT['project']['version']}\n" in (ROOT / "CITATION.cff").read_text(encoding="utf-8")
