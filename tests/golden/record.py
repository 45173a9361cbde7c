"""Run the scenarios through `cli.main`, and save their normalised outputs and stored files."""

import contextlib
import gc
import hashlib
import importlib
import itertools
import json
import os
import re
import shutil
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torch
from click.testing import CliRunner
from matplotlib.figure import Figure
from matplotlib.text import Text
from safetensors import safe_open

from .scenarios import SCENARIOS

AVAILABLE_MEMORY_BYTES = 8 << 30
CLOCK_TICK_SECONDS = 2**-20
RUN_NAME = re.compile(r"\d{8}-\d{6}-(.*)-[0-9a-f]{4}")
CELL_NAME = re.compile(r"[0-9a-f]{16}")
TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d+)?)?(\+00:00)?")
EMBEDDED_IMAGE = re.compile(r"(?<=data:image/png;base64,)[\w+/=]+")


def describe_axes(axes):
    """Return the plotted data and labels of `axes` as JSON values."""

    def convert_array(values):
        return np.ma.filled(np.ma.asarray(values, dtype=float), np.nan).tolist()

    legend = axes.get_legend()
    texts = [*axes.texts, *(legend.findobj(Text) if legend else [])]
    return {
        "labels": [axes.get_title("left"), axes.get_title(), axes.get_xlabel(), axes.get_ylabel()],
        "texts": [text.get_text() for text in texts],
        "limits": convert_array([axes.get_xlim(), axes.get_ylim()]),
        "lines": [convert_array(line.get_xydata()) for line in axes.lines],
        "images": [convert_array(image.get_array()) for image in axes.images],
        "patches": [
            convert_array(patch.get_patch_transform().get_matrix()) for patch in axes.patches
        ],
        "collections": [
            {
                "offsets": convert_array(collection.get_offsets()),
                "paths": [convert_array(path.vertices) for path in collection.get_paths()],
            }
            for collection in axes.collections
        ],
    }


def save_figure_data(figure, file, **options):
    """Replace `Figure.savefig`: the data is comparable, and rendering would dominate the time."""
    content = json.dumps([describe_axes(axes) for axes in figure.axes]).encode()
    if isinstance(file, str | Path):
        Path(file).write_bytes(content)
    else:
        file.write(content)


@contextlib.contextmanager
def patch_libraries():
    """Pin the free memory, which sets the batch sizes, and the clock, which sets the forecasts."""
    memory = psutil.virtual_memory()._replace(
        total=2 * AVAILABLE_MEMORY_BYTES, available=AVAILABLE_MEMORY_BYTES
    )
    ticks = itertools.count()
    with (
        mock.patch("psutil.virtual_memory", lambda: memory),
        mock.patch("time.perf_counter", lambda: next(ticks) * CLOCK_TICK_SECONDS),
        mock.patch.object(Figure, "savefig", save_figure_data),
    ):
        yield


def sort_by_creation(paths):
    """Sort directories that are written once, so that their mtime is their creation time."""
    return sorted(paths, key=lambda path: path.stat().st_mtime_ns)


def expand_arguments(line):
    arguments = []
    for argument in line.split():
        if argument.startswith("@"):
            pattern, _, index = argument[1:].partition("#")
            paths = [str(path) for path in sort_by_creation(Path().glob(pattern))]
            if index:
                paths = paths[int(index) :][:1]
            arguments += paths or [argument]
        else:
            arguments.append(argument)
    return arguments


def get_output_flags(command):
    """Return the flags of each execution of `command`, by the suffix of its output file."""
    flags = {"json": ["--json"]}
    if command.json_only:
        return flags
    name, *arguments = command.line.split()
    if name in ("evict", "unlearn") and "--dry-run" not in arguments:
        # --resume prints the finished runs without repeating them.
        return flags | {"txt": ["--resume"], "verbose.txt": ["--resume", "--verbose"]}
    if name in ("audit", "teach", "simulate") or "--retrain" in arguments:
        return flags | {"txt": []}
    return flags | {"txt": [], "verbose.txt": ["--verbose"]}


def run_commands(main, commands):
    """Return the outputs by file name, and a message for each unexpected result."""
    outputs = {}
    errors = []
    for index, command in enumerate(commands):
        arguments = expand_arguments(command.line)
        stem = f"{index}-{arguments[0]}"
        exit_statuses = {}
        for suffix, flags in get_output_flags(command).items():
            result = CliRunner().invoke(main, arguments + flags, prog_name="cli.py")
            exit_statuses[suffix] = result.exit_code
            if result.stdout:
                outputs[f"{stem}.stdout.{suffix}"] = result.stdout
            if result.exit_code == 2:
                outputs[f"{stem}.error.txt"] = result.stderr.splitlines()[-1]
            if not isinstance(result.exception, SystemExit | None):
                exit_statuses[suffix] = type(result.exception).__name__
                details = "".join(traceback.format_exception(result.exception))
                errors.append(f"{command.line}: {details}")
            elif result.exit_code not in command.exit_statuses:
                details = result.stderr[-500:]
                errors.append(f"{command.line}: exit status {result.exit_code}\n{details}")
        outputs[f"{stem}.exit-status.json"] = json.dumps(exit_statuses)
    return outputs, errors


def create_directory_aliases(runs_directory):
    """Map the directory names that hold a timestamp or a key to reproducible names."""
    aliases = {}
    label_counts = Counter()
    for directory in sort_by_creation(runs_directory.rglob("*/")):
        if match := RUN_NAME.fullmatch(directory.name):
            # The label of `audit --tofu-log DIRECTORY` contains the name of DIRECTORY.
            label = normalize_text(match[1], aliases)
        elif CELL_NAME.fullmatch(directory.name):
            label = "cell"
        else:
            continue
        aliases[directory.name] = f"{label}.{label_counts[label]}"
        label_counts[label] += 1
    return aliases


def normalize_text(text, replacements):
    text = EMBEDDED_IMAGE.sub("", text)
    for old in sorted(replacements, key=len, reverse=True):
        text = text.replace(old, replacements[old])
    return TIMESTAMP.sub("TIMESTAMP", text)


def describe_safetensors(path):
    description = {}
    with safe_open(path, "pt") as file:
        for name in file.keys():  # noqa: SIM118
            tensor = file.get_tensor(name)
            content = tensor.flatten().view(torch.uint8).numpy().tobytes()
            description[name] = {
                "shape": list(tensor.shape),
                "dtype": str(tensor.dtype),
                "sha256": hashlib.sha256(content).hexdigest(),
            }
    return description


def read_stored_file(path):
    """Return the recorded file's name and text. Binary files and tokenizers are hashed."""
    if path.suffix == ".safetensors":
        return f"{path}.json", json.dumps(describe_safetensors(path), indent=1)
    content = path.read_bytes()
    if path.name != "tokenizer.json":
        with contextlib.suppress(UnicodeDecodeError):
            is_figure = path.suffix in (".png", ".pdf", ".svg")
            return f"{path}.json" if is_figure else str(path), content.decode()
    return f"{path}.json", json.dumps({"sha256": hashlib.sha256(content).hexdigest()})


def hash_inputs(inputs_directory):
    digest = hashlib.sha256()
    for path in sorted(inputs_directory.rglob("*")):
        if path.is_file() and path.suffix != ".pyc":
            digest.update(path.read_bytes())
    return digest.hexdigest()


def record_scenario(main, name, source, inputs_directory):
    """Return the normalised outputs by file name, and the unexpected results."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        working_directory = Path(temporary_directory).resolve()
        (working_directory / "inputs").symlink_to(inputs_directory)
        with (
            contextlib.chdir(working_directory),
            mock.patch.dict(os.environ, FORGETLAB_CACHE=str(working_directory / "cache")),
        ):
            outputs, errors = run_commands(main, SCENARIOS[name])
            stored_paths = filter(Path.is_file, Path("runs").rglob("*"))
            outputs.update(map(read_stored_file, stored_paths))
            replacements = create_directory_aliases(Path("runs"))
    replacements |= {
        str(inputs_directory): "inputs",
        f"{working_directory}/": "",
        str(source): "CHECKOUT",
    }
    normalized_outputs = {
        normalize_text(file_name, replacements): normalize_text(text, replacements)
        for file_name, text in outputs.items()
    }
    return normalized_outputs, errors


def record_scenarios(names, source, inputs_directory, output_directory):
    """Replace each scenario's directory in `output_directory`. Return the unexpected results."""
    all_errors = []
    inputs_description = json.dumps({"sha256": hash_inputs(inputs_directory)})
    with patch_libraries():
        cli = importlib.import_module("cli")
        if Path(cli.__file__).parent != source:
            raise ImportError(f"cli was imported from {cli.__file__}, not from source {source}")
        for name in names:
            start_time = time.monotonic()
            outputs, errors = record_scenario(cli.main, name, source, inputs_directory)
            outputs["inputs.json"] = inputs_description
            shutil.rmtree(output_directory / name, ignore_errors=True)
            for file_name, text in outputs.items():
                path = output_directory / name / file_name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, encoding="utf-8")
            all_errors += [f"{name}: {error}" for error in errors]
            duration = time.monotonic() - start_time
            print(f"{name}: {len(outputs)} files, {duration:.1f} s", flush=True)
            # Each edit collects garbage, which would traverse all of the imported libraries.
            gc.collect()
            gc.freeze()
    gc.unfreeze()
    return all_errors
