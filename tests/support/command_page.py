"""docs/commands.md, as the commands' own help gives it."""

from collections import Counter
from pathlib import Path

import click

from jitkit.cli import program
from jitkit.cli.data_options import data_options
from jitkit.cli.options import binding_options

PAGE = Path(__file__).parents[2] / "docs" / "commands.md"
GROUPS = {
    "input flags": ("These say how the data [meets the model](preprocessing.md).", binding_options),
    "data flags": ("These settle what a [data file](data.md) leaves open.", data_options),
}
INTRODUCTION = """# Commands

<!-- Written by `python -m tools.docs.command_page`. -->

`jitkit` and `python -m jitkit` are the same program. Results go to standard output; progress and warnings go to
standard error. The exit status is 0, 1 for a refusal or a failed check, 2 for wrong usage, and 130 after Ctrl-C.

With `--json`, standard output holds one object and nothing else. Accuracies in it are fractions, and a number that is
not finite is `null`. A refusal is `{"ok": false, "error": "..."}`. The main keys are:

| Command | Keys |
|---|---|
| `demo`, `train` | `output`, `initial_accuracy`, `initial_metrics`, \
`accuracy` and `metrics` (the saved file's), `best_epoch`, `epochs` |
| `eval` | `accuracy`, `metrics`, `loss`, `samples`, `runtime`, `device`, `top_k_accuracy`, `classes`, `confusion` |
| `predict` | `predictions` |
| `convert` | `output`, `max_abs_diff` |
| `compare` | `ok`, `max_abs_diff` and [more](converting.md#comparing-two-files) |
| `bench` | [`results`](shipping.md#timing) |
| `inspect` | `format`, `inputs`, `outputs`, `parameters`, `findings` |
| `doctor` | `ok`, `no_gradient` |
| `new` | `output` |

Epochs, classes and predictions have the fields of their [Python counterparts](reference.md).
"""


def flag_rows(command):
    """Each flag's row of a table, and its long name."""
    rows = {}
    for option in command.params:
        if isinstance(option, click.Option):
            flag, text = (cell.replace("|", "\\|") for cell in option.get_help_record(click.Context(command)))
            rows[f"| `{flag}` | {' '.join(text.split())} |"] = option.opts[-1]
    return rows


def flag_table(rows):
    return "\n".join(["| Flag | Meaning |", "|---|---|", *rows]) if rows else ""


def command_section(name, command, uses, groups):
    rows = flag_rows(command)
    arguments = [piece for piece in command.collect_usage_pieces(click.Context(command)) if piece != "[OPTIONS]"]
    whole = {title: group for title, group in groups.items() if group.keys() <= rows.keys()}
    grouped = {row for group in whole.values() for row in group}
    shared = [f"`{flag}`" for row, flag in rows.items() if 1 < uses[row] < max(uses.values()) and row not in grouped]
    shared += [f"all [{title}](#{title.replace(' ', '-')})" for title in whole]
    return [
        f"## {name}",
        f"`{' '.join(['jitkit', name, *arguments])}`",
        command.get_short_help_str(200),
        flag_table([row for row in rows if uses[row] == 1]),
        f"[Shared flags](#shared-flags): {', '.join(shared)}.",
    ]


def page():
    commands = {name: program.get_command(None, name) for name in program.list_commands(None)}
    uses = Counter(row for command in commands.values() for row in flag_rows(command))
    groups = {title: flag_rows(click.command(title)(add(lambda: None))) for title, (_, add) in GROUPS.items()}
    grouped = {row for group in groups.values() for row in group}
    parts = [INTRODUCTION.strip(), "## Every command", flag_table([row for row in uses if uses[row] == len(commands)])]
    for name, command in commands.items():
        parts += command_section(name, command, uses, groups)
    shared = [row for row in uses if 1 < uses[row] < len(commands) and row not in grouped]
    parts += ["## Shared flags", flag_table(shared)]
    for title, (sentence, _) in GROUPS.items():
        parts += [f"### {title.capitalize()}", sentence, flag_table(groups[title])]
    return "\n\n".join(filter(None, parts)) + "\n"
