"""The `finetune` command."""

import click

from finetune_client.cli.cluster_commands import COMMANDS
from finetune_client.cli.local_commands import check, init, render, run
from finetune_client.cli.options import cluster_options
from finetune_client.cli.result_commands import compare, predict


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, options and job names.

    Add `eval "$(finetune completion bash)"` to ~/.bashrc, or the like for zsh. For fish, add
    `finetune completion fish | source` to config.fish.
    """
    from click.shell_completion import get_completion_class

    completer = get_completion_class(shell)
    assert completer
    click.echo(completer(context.find_root().command, {}, "finetune", "_FINETUNE_COMPLETE").source())


@click.group(
    commands=[init, check, run, render, predict, compare, completion, *COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="finetune-operator")
@cluster_options
def main(**options: object) -> None:
    """Fine-tune a transformer from one YAML file."""
    # As with kubectl, these options can also stand before the command.
    given = {name: value for name, value in options.items() if value}
    context = click.get_current_context()
    if "as_json" in given and context.invoked_subcommand in (init.name, completion.name):
        raise click.UsageError(f"{context.invoked_subcommand} has no --json.")
    context.default_map = {str(context.invoked_subcommand): given}
