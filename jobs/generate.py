"""Generate images or text for every row of an input, into a Parquet run directory."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import yaml

from jobs.cli import program, run_command
from jobs.launchers.launch import launch
from jobs.plan.config import group_choices
from jobs.plan.overrides import GROUPS, KEY_TYPES, likely_keys, refuse_expanded_braces
from jobs.plan.points import Invocation, expand
from jobs.plan.presets import describe_presets
from prompt_utils.errors import SettingsError
from prompt_utils.redaction import redact, without_secrets

_EXAMPLES = """\
examples:
  COMMAND +modality=text2img
  COMMAND +modality=text2img model=flux2_klein data.path=prompts.jsonl samples=4
  COMMAND +modality=img2text model=qwen3_vl data.path=photos/ prompt="Describe it."
  COMMAND -m +modality=text2img model=demo dit.guidance=1,3,5 output.dir=outputs/sweep
  COMMAND -m +modality=text2img model=sdxl 'dit.weights=train/checkpoint-*/unet' data.path=prompts.jsonl

exit codes: 0 done, 1 fatal, 2 bad settings or input, 3 done with failed rows"""


def parse_arguments(arguments: Sequence[str]) -> tuple[Invocation, argparse.Namespace, str]:
    parser = argparse.ArgumentParser(prog=program("generate"), description=__doc__, add_help=False)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("-h", "--help", action="store_true", help="show this text")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over listed values and globs")
    parser.add_argument("-c", "--cfg", choices=["job"], help="show the composed settings and exit")
    parser.add_argument(
        "-cd",
        "--config-dir",
        type=Path,
        action="append",
        default=[],
        help="a folder with your own model/*.yaml",
    )
    options, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        raise SettingsError(_not_an_option(unknown[0]))
    for folder in options.config_dir:
        if not folder.is_dir():
            raise SettingsError(f"--config-dir {folder} is not a folder.")
    invocation = Invocation(
        options.overrides, options.multirun, [folder.resolve() for folder in options.config_dir]
    )
    return invocation, options, parser.format_help()


def _not_an_option(argument: str) -> str:
    flag, _, value = argument.partition("=")
    keys = likely_keys(flag.lstrip("-").replace("-", "_"))
    meant = [f"{key}={value or ('true' if KEY_TYPES[key] is bool else 'VALUE')}" for key in keys]
    hint = f"Did you mean {' or '.join(meant)}?" if meant else "--help lists them."
    return f"{flag} is not an option. Settings are written key=value. {hint}"


def _choices(config_dirs: Sequence[Path]) -> str:
    lines = ["groups, with or without +:"]
    lines += [
        f"  {group}: {', '.join(group_choices(group, config_dirs))}" for group in GROUPS if group != "model"
    ]
    lines += ["  model:", *(f"    {name:22} {text}" for name, text in describe_presets(config_dirs).items())]
    sections: dict[str, list[str]] = {}
    for key in KEY_TYPES:
        section, _, name = key.rpartition(".")
        if key not in GROUPS:
            sections.setdefault(section and f"{section}.*: ", []).append(name)
    lines += ["", "settings:", *(f"  {section}{', '.join(names)}" for section, names in sections.items())]
    return "\n".join(lines)


def main(arguments: Sequence[str]) -> int:
    refuse_expanded_braces(arguments)
    invocation, options, usage = parse_arguments(arguments)
    if options.help:
        print(
            usage,
            _choices(invocation.config_dirs),
            "",
            _EXAMPLES.replace("COMMAND", program("generate")),
            sep="\n",
        )
        return 0
    if options.cfg:
        configs = [without_secrets(asdict(point.config)) for point in expand(invocation)]
        print(redact(yaml.safe_dump_all(configs, sort_keys=False, allow_unicode=True)), end="")
        return 0
    return launch(invocation).exit_code


if __name__ == "__main__":
    run_command(main)
