"""The job file, and the options that change it, for `run`, `submit`, `check` and `render`."""

import functools
import io
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from finetune_client.cli.options import Command

if TYPE_CHECKING:
    from finetune_client.job_input import JobFile
    from finetune_client.transfer.project import Snapshot

_RUNS = "runs/$(FINETUNE_JOB)/$(FINETUNE_RUN)"


@dataclass(frozen=True)
class GivenJob:
    file: BinaryIO | None
    settings: Sequence[str]
    name: str | None
    folders: dict[str, Path] = field(default_factory=dict)
    grid: Sequence[str] = ()
    code: Path | None = None
    command: Sequence[str] = ()

    def read(self, runtime_files: Sequence[BinaryIO], *, is_local: bool) -> tuple[list["JobFile"], "Snapshot | None"]:
        from finetune_client.job_input import read_job_file
        from finetune_client.overrides import Override
        from finetune_client.preparation import Changes

        overrides, axes = list(map(Override.parse, self.settings)), list(map(Override.parse_all, self.grid))
        changes = Changes(overrides, axes, self.code, self.command, self.name, self.folders)
        file = read_job_file(self.file or self._stand_in(is_local), runtime_files, changes.edit if changes else None)
        job = file.job
        if is_local and axes and not (job.spec.output or job.spec.discard_output):  # so that it can be started again
            job = job.model_copy(update={"spec": job.spec.model_copy(update={"output": _RUNS})})
        jobs, snapshot = changes.jobs_of(job)
        return [replace(file, job=one) for one in jobs], snapshot

    def _stand_in(self, is_local: bool) -> BinaryIO:
        """A project with no job file has its folder's name, each volume at /NAME, and its output on the first."""
        from finetune_api.runs import slug
        from finetune_client.job_input import build_document

        if not self.code:
            raise click.UsageError("Missing argument 'FILE'.")
        name = slug(self.code.resolve().name, 63) or "project"
        volumes = [{"name": use, "claimName": f"{name}-{use}", "mountPath": f"/{use}"} for use in self.folders]
        output = f"{volumes[0]['mountPath']}/{_RUNS}" if volumes else _RUNS if is_local else None
        content = io.BytesIO(
            json.dumps(build_document(name, {"volumes": volumes or None, "output": output}, {})).encode()
        )
        content.name = "The job"
        return content


class _WithCommand(click.Command):
    """With --code, all that follows `--` is the project's command. click would take its first word for FILE."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        has_code = any(word == "--code" or word.startswith("--code=") for word in args[:end])
        rest = super().parse_args(ctx, args[:end] if has_code else args)
        ctx.params["command"] = args[end + 1 :] if has_code else []
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


def _parse_volumes(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Path]:
    folders = {}
    for pair in pairs:
        name, _equals, folder = pair.partition("=")
        if not name or not folder:
            raise click.BadParameter(f"{pair!r} is not of the form NAME=DIR")
        if name in folders:
            raise click.BadParameter(f"{name} is given twice")
        folders[name] = Path(folder).expanduser().resolve()
        if not folders[name].is_dir():
            raise click.BadParameter(f"{folder} is not a folder")
    return folders


def job_command(
    *, volume_help: str | None = None, has_grid: bool = False, has_code: bool = False
) -> Callable[[Command], click.Command]:
    """Makes a command whose first argument is a GivenJob."""
    parameters: list[click.Parameter] = [
        click.Argument(["file"], type=click.File("rb"), required=not has_code),
        click.Option(
            ["--set", "settings"],
            multiple=True,
            metavar="PATH=VALUE",
            help="Change a field under spec, such as recipe.training.learningRate=1e-5. null removes it.",
        ),
        click.Option(["--name"], help="The job's name, in place of the file's."),
    ]
    if has_grid:
        text = "Make a job for each of these values. With several, for each combination."
        parameters.append(click.Option(["--grid"], multiple=True, metavar="PATH=A,B,C", help=text))
    if has_code:
        folder = click.Path(exists=True, file_okay=False, path_type=Path)
        text = "Run the COMMAND after -- in a snapshot of this project folder. FILE is then optional."
        parameters.append(click.Option(["--code"], type=folder, metavar="DIR", help=text))
    if volume_help:
        names = ["--volume", "folders"]
        parameters.append(
            click.Option(names, multiple=True, metavar="NAME=DIR", callback=_parse_volumes, help=volume_help)
        )

    def decorate(function: Command) -> click.Command:
        @functools.wraps(function)
        def wrapper(**options: Any) -> None:
            own = {name: options.pop(name) for name in GivenJob.__dataclass_fields__ if name in options}
            function(GivenJob(**own), **options)

        return click.command(cls=_WithCommand if has_code else click.Command, params=parameters)(wrapper)

    return decorate
