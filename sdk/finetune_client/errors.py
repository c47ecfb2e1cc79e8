"""Errors that the command prints without a traceback."""

import click


class Unusable(click.ClickException):
    """The job file, an argument or the installation is wrong, and nothing has been run."""

    exit_code = 2
