"""A command line's arguments, and the points that they stand for: one, or a sweep's grid."""

import copy
import functools
import itertools
import math
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from jobs.cli import program
from jobs.plan.config import Config, compose_groups, explain
from jobs.plan.globs import expand_globs
from jobs.plan.overrides import GROUPS, LITERAL_KEYS, MAX_POINTS, Assignment, parse_overrides, without_secret
from pipelines.hardware import detect_platform
from prompt_utils.errors import SettingsError

COMMAND_VARIABLE = "GENBATCH_COMMAND"


@dataclass(frozen=True)
class Invocation:
    overrides: Sequence[str]
    sweep: bool = False
    config_dirs: Sequence[Path] = ()

    @property
    def arguments(self) -> list[str]:
        flags = ["-m"] * self.sweep + [f"--config-dir={folder}" for folder in self.config_dirs]
        return [*flags, *self.overrides]

    @property
    def command(self) -> str:
        """For a cluster's task, the command that submitted it."""
        if submitted := os.environ.get(COMMAND_VARIABLE):
            return submitted
        arguments = shlex.join(map(without_secret, self.arguments))
        return f"cd {shlex.quote(str(Path.cwd()))} && {program('generate')} {arguments}"


@dataclass(frozen=True)
class Point:
    config: Config
    assignments: Sequence[Assignment]
    varied: Sequence[Assignment]

    @property
    def is_ready(self) -> bool:
        """False if a glob has matched a checkpoint that is half written, or nothing."""
        return not any(assignment.not_ready for assignment in self.assignments)

    def typed(self, key: str) -> Any:
        """The value that the command line gave, if any."""
        return next((assignment.value for assignment in self.assignments if assignment.key == key), None)


def expand(invocation: Invocation) -> list[Point]:
    axes = parse_overrides(invocation.overrides, invocation.sweep, invocation.config_dirs)
    axes = [[each for value in axis for each in expand_globs(value, invocation.sweep)] for axis in axes]
    axes = [list({value.argument: value for value in axis}.values()) for axis in axes]
    if not 0 < math.prod(map(len, axes)) <= MAX_POINTS:
        raise SettingsError(f"A sweep must have from 1 to {MAX_POINTS:,} points.")
    # A glob's one match may get company later.
    varied_keys = {axis[0].key for axis in axes if len(axis) > 1 or axis[0].globs}
    names_platform = any(axis[0].key == "platform" for axis in axes)
    detected = {} if names_platform else {"platform": f"platform={detect_platform()}"}

    @functools.cache
    def composed(*choices: str) -> DictConfig:
        return compose_groups(choices, invocation.config_dirs)

    points = []
    for assignments in itertools.product(*axes):
        groups = {a.key: ("" if a.key in GROUPS else "+") + a.argument for a in assignments if a.is_group}
        base = composed(*(detected | groups).values())
        config = _assign(base, [a for a in assignments if not a.is_group])
        points.append(Point(config, assignments, [a for a in assignments if a.key in varied_keys]))
    return points


def _assign(base: DictConfig, assignments: Sequence[Assignment]) -> Config:
    node = copy.deepcopy(base)
    OmegaConf.set_struct(node, False)
    for assignment in assignments:
        if assignment.key not in LITERAL_KEYS:
            try:
                OmegaConf.update(node, assignment.key, assignment.value)
            except (OmegaConfBaseException, ValueError) as error:
                raise SettingsError(f"{assignment.argument} is not valid: {explain(error)}") from None
    try:
        config = cast(Config, OmegaConf.to_object(node))
    except OmegaConfBaseException as error:
        raise SettingsError(f"{error.full_key} is not valid: {explain(error)}") from None
    # Set last, so that OmegaConf never sees a `${...}` or `???` in them.
    for assignment in assignments:
        if assignment.key in LITERAL_KEYS:
            section, _, name = assignment.key.rpartition(".")
            setattr(getattr(config, section) if section else config, name, assignment.value)
    return config
