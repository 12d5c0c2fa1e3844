"""docs/commands.md, as the commands' own help gives it."""

from pathlib import Path

import click

from jitkit.cli import program
from jitkit.cli.data_options import data_options

PAGE = Path(__file__).parents[2] / "docs" / "commands.md"
INTRODUCTION = """# Commands

<!-- Written by `python -m tools.docs.command_page`. -->

`jitkit` and `python -m jitkit` are the same program. Results go to standard output; progress and warnings go to
standard error. The exit status is 0, 1 for a refusal or a failed check, 2 for wrong usage, and 130 after Ctrl-C.

With `--json`, standard output holds one object and nothing else. Accuracies in it are fractions, and a number that is
not finite is `null`. A refusal is `{"ok": false, "error": "..."}`. The main keys are:

| Command | Keys |
|---|---|
| `demo`, `train` | `output`, `initial_accuracy`, `accuracy` (the saved file's), `best_epoch`, `epochs` |
| `eval` | `accuracy`, `loss`, `samples`, `runtime`, `device`, `top_k_accuracy`, `classes`, `confusion` |
| `predict` | `predictions` |
| `convert` | `output`, `max_abs_diff` |
| `compare` | `ok`, `max_abs_diff` |
| `inspect` | `format`, `inputs`, `outputs`, `parameters`, `findings` |
| `doctor` | `ok`, `no_gradient` |
| `new` | `output` |

Epochs, classes and predictions have the fields of their [Python counterparts](reference.md).
"""


def flag_rows(command, context):
    records = (option.get_help_record(context) for option in command.params if isinstance(option, click.Option))
    cells = ((flag.replace("|", "\\|"), " ".join(text.split()).replace("|", "\\|")) for flag, text in records)
    return [f"| `{flag}` | {text} |" for flag, text in cells]


def flag_table(rows):
    return "\n".join(["| Flag | Meaning |", "|---|---|", *rows]) + "\n\n" if rows else ""


def page():
    commands = {name: program.get_command(None, name) for name in program.list_commands(None)}
    contexts = {name: click.Context(command) for name, command in commands.items()}
    rows = {name: flag_rows(command, contexts[name]) for name, command in commands.items()}
    everywhere = [row for row in rows["train"] if all(row in others for others in rows.values())]
    for_data = flag_rows(click.command("data")(data_options(lambda: None)), contexts["train"])
    text = f"{INTRODUCTION}\n## Every command\n\n{flag_table(everywhere)}"
    for name, command in commands.items():
        arguments = " ".join(piece for piece in command.collect_usage_pieces(contexts[name]) if piece != "[OPTIONS]")
        text += f"## {name}\n\n`{f'jitkit {name} {arguments}'.strip()}`\n\n{command.get_short_help_str(200)}"
        text += " It also takes the [data flags](#data-flags).\n\n" if for_data[0] in rows[name] else "\n\n"
        text += flag_table([row for row in rows[name] if row not in everywhere + for_data])
    return f"{text}## Data flags\n\nThese settle what a [data file](data.md) leaves open.\n\n{flag_table(for_data)}"[
        :-1
    ]
