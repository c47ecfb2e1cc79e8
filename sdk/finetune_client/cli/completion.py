"""`finetune completion`."""

import click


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
