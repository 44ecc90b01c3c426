"""Writes the references of config keys, commands and findings from the source. `make docs` runs it.

Each page's text up to the line `MARKER` is written by hand, and is kept.
"""

import argparse
import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from scaffold.base.findings import FINDINGS
from scaffold.commands.cli import COMMANDS
from scaffold.config.schema import KEYS, OnResume, on_resume

ROOT = Path(__file__).resolve().parents[1]
MARKER = "<!-- docs/generate.py writes the rest of this page. -->\n"
YAML_LINE = re.compile(r"(?P<indent> *)(?P<item>- )?(?P<key>\w+): *(?P<value>.*?) *(?:# (?P<comment>.*))?")
ON_RESUME = {
    OnResume.LAUNCH_ONLY: "one launch",
    OnResume.FREE: "free",
    OnResume.WITH_RESUME: "`resume=`",
    OnResume.UNLESS_SCHEDULER: "`resume=`*",
    OnResume.FIXED: "fixed",
}


class Setting(NamedTuple):
    """One line of a config file."""

    key: str  # with its section, as in `batch.size`
    value: str
    comment: str
    is_group: bool  # whether it is an entry of the defaults list


def settings_in(path: Path, prefix: str = "") -> Iterator[Setting]:
    """Yield the lines of a config file that give a value. The files nest one level deep."""
    section = ""
    for line in path.read_text(encoding="utf-8").splitlines():
        match = YAML_LINE.fullmatch(line)
        if match is None:
            continue
        if not match["indent"]:
            section = ""
        if not match["value"]:
            section = match["key"] + "."
            continue
        is_group = bool(match["item"])
        key = match["key"] if is_group else prefix + section + match["key"]
        yield Setting(key, match["value"], match["comment"] or "", is_group)


def table(header: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def as_text(comment: str) -> str:
    """Return a comment as a sentence in which Markdown changes nothing but what is in backticks."""
    escaped = re.sub(r"[*\[\]<]", r"\\\g<0>", comment)
    return re.sub(r"docs/(\S+\.md)", r"[\1](\1)", escaped)


def config_keys() -> str:
    """Return the tables of the config groups, the library's keys, and the optimizers' and schedules' arguments."""
    conf = ROOT / "conf"
    settings = [*settings_in(conf / "config.yaml"), *settings_in(conf / "distributed/ddp.yaml", "distributed.")]
    groups = []
    keys = []
    for setting in settings:
        if setting.is_group:
            options = ", ".join(f"`{path.stem}`" for path in sorted((conf / setting.key).glob("*.yaml")))
            groups.append([f"`{setting.key}`", f"`{setting.value}`", options, as_text(setting.comment)])
        elif setting.key in KEYS:
            keys.append(_key_row(setting))
    text = "\n## Groups\n\n" + table(["Group", "Default", "Options", "Meaning"], groups)
    header = ["Key", "Default", "Meaning", "Change"]
    text += "\n## Keys\n\n" + table(header, keys)
    for path in [*sorted(conf.glob("optimizer/*.yaml")), *sorted(conf.glob("schedule/*.yaml"))]:
        group = path.parent.name
        rows = [_key_row(each) for each in settings_in(path, f"{group}.") if not each.key.endswith("_target_")]
        text += f"\n## `{group}={path.stem}`\n\n" + table(header, rows)
    return text


def _key_row(setting: Setting) -> list[str]:
    return [f"`{setting.key}`", f"`{setting.value}`", as_text(setting.comment), ON_RESUME[on_resume(setting.key)]]


def commands() -> str:
    """Return a section for each subcommand, with a table of its arguments."""
    text = ""
    for name in COMMANDS:
        module = importlib.import_module(f"scaffold.commands.{name}")
        text += f"\n## `scaffold {name}`\n\n{module.main.__doc__}\n"
        if not hasattr(module, "make_parser"):
            continue
        parser = module.make_parser()
        if parser.epilog:
            text += f"{parser.epilog}\n"
        actions = [action for action in parser._actions if action.dest != "help"]  # argparse has no public list.
        rows = [[f"`{_usage_of(action)}`", _help_of(action)] for action in actions]
        text += "\n" + table(["Argument", "Meaning"], rows)
    return text


def _usage_of(action: argparse.Action) -> str:
    value = str(action.metavar or action.dest.upper()).replace("|", " or ")
    if action.choices:
        value = "{" + ",".join(action.choices) + "}"
    if not action.option_strings:
        return value + "…" if action.nargs in ("*", "+") else " ".join([value] * int(action.nargs or 1))
    flag = action.option_strings[-1]
    return flag if action.nargs == 0 else f"{flag} {value}"


def _help_of(action: argparse.Action) -> str:
    is_required = action.required and action.option_strings
    return as_text(action.help or "") + (" (required)" if is_required else "")


def findings() -> str:
    """Return the table of findings."""
    rows = [[f"`{name}`", kind.cause, kind.remedy] for name, kind in FINDINGS.items()]
    return "\n" + table(["Name", "Cause", "Remedy"], rows)


def pages() -> dict[Path, str]:
    """Return the text that each generated page should have."""
    texts = {}
    for name, generate in (("config-keys", config_keys), ("commands", commands), ("findings", findings)):
        path = ROOT / "docs" / f"{name}.md"
        introduction, _ = path.read_text(encoding="utf-8").split(MARKER)
        texts[path] = introduction + MARKER + generate()
    return texts


if __name__ == "__main__":
    for page, content in pages().items():
        page.write_text(content, encoding="utf-8")
