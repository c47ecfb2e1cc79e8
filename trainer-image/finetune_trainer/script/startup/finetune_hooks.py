"""Runs inside a script's own Python processes: it gives launchers the rendezvous, and detects ranks that train alone.

The script may bring another Python, so this uses the standard library alone, and no recent syntax.
"""

from __future__ import annotations

import atexit
import contextlib
import io
import json
import os
import re
import socket
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple, NoReturn

NODE_VARIABLE = "FINETUNE_NODE"
# Files in the node's folder, each with a message. The launcher fails the job at once for the first kind, and for the
# second if it is still there when the script has ended.
REFUSED, ALONE = "refused-", "alone-"
# A few steps before joining are harmless, as when a script warms up or looks for a learning rate.
_ALONE_SECONDS = 60
_LAUNCHERS = {
    **dict.fromkeys(("torchrun", "torch.distributed.run", "torch.distributed.launch"), "torchrun"),
    **dict.fromkeys(("accelerate", "accelerate-launch", "accelerate.commands.launch"), "accelerate launch"),
    "accelerate.commands.accelerate_cli": "accelerate launch",
    **dict.fromkeys(("deepspeed", "ds", "deepspeed.launcher.runner", "deepspeed.launcher.launch"), "deepspeed"),
}
_ACCELERATE_MODES = {"--multi_gpu", "--use_deepspeed", "--use_fsdp", "--use_megatron_lm", "--tpu", "--config_file"}
_IF_INTENDED = "If that is intended, or they join by other means, set script.independentRanks: true."


class Node(NamedTuple):
    folder: str
    nodes: int
    rank: int
    processes: int
    master: str
    port: str
    runs_for_each_rank: bool
    must_join: bool


def launcher_of(words: Sequence[str]) -> str | None:
    """The launcher that a command runs, such as `torchrun` for `python -m torch.distributed.run train.py`."""
    words = list(words)
    if words and re.fullmatch(r"[Pp]ython[0-9.]*", PurePath(words[0]).name):
        words = words[1:]
        while words and words[0].startswith("-") and words[0] != "-c":
            words = words[2:] if words[0] in ("-W", "-X") else words[1:]
    name = PurePath(words[0]).name if words else ""
    if name in ("accelerate", "accelerate.commands.accelerate_cli") and words[1:2] != ["launch"]:
        return None
    return _LAUNCHERS.get(name)


def _options(arguments: Sequence[str]) -> dict[str, str]:
    """The launcher's own, with underscores. The script's follow its file or module."""
    found = {}
    for index, word in enumerate(arguments):
        if word.endswith((".py", ".sh")) or word in ("-m", "--module"):
            break
        name, equals, value = word.partition("=")
        if name.startswith("-"):
            found[name[:2] + name[2:].replace("-", "_")] = value if equals else "".join(arguments[index + 1 :][:1])
    return found


def accelerate_arguments(given: list[str], node: Node, *, has_default_config: bool) -> list[str]:
    """Ours go first, so that the user's own win. Only `--multi_gpu` starts several processes, also on a CPU."""
    options = _options(given)
    ours = {"--num_machines": node.nodes, "--machine_rank": node.rank, "--num_processes": node.nodes * node.processes}
    added = [f"{name}={value}" for name, value in ours.items()]
    added += [f"--main_process_ip={node.master}", f"--main_process_port={node.port}", "--same_network"]
    added.append("--deepspeed_multinode_launcher=standard")
    if _ACCELERATE_MODES & options.keys() or has_default_config or options.get("--num_processes") == "1":
        return added + given
    without_cpu = given[: given.index("--cpu")] + given[given.index("--cpu") + 1 :] if "--cpu" in options else given
    return [*added, "--multi_gpu", *without_cpu]


def _prepare_launcher(launcher: str, node: Node) -> None:
    first = 2 if sys.argv[1:2] == ["launch"] else 1
    options = _options(sys.argv[first:])
    if node.runs_for_each_rank and node.processes > 1:
        _refuse(
            node,
            f"The script starts {launcher}, but it already runs once for each rank. Put {launcher} in script.command "
            f"itself, as in [bash, -c, 'source setup.sh && {launcher} train.py'], or run python in its place.",
        )
    if launcher == "torchrun" and node.nodes > 1 and ("--standalone" in options or options.get("--nnodes") == "1"):
        if node.must_join:
            _refuse(
                node,
                f"torchrun is told to use one node, so each of the {node.nodes} would train a model of its own. "
                f"Leave out --standalone and --nnodes. {_IF_INTENDED}",
            )
        os.environ.update(PET_NNODES="1", PET_NODE_RANK="0", PET_MASTER_ADDR="127.0.0.1")
    if node.runs_for_each_rank:  # it starts one process, which inherits the rendezvous
        if (
            launcher == "accelerate launch"
            and os.environ.get("ACCELERATE_USE_CPU")
            and not _ACCELERATE_MODES & options.keys()
        ):
            sys.argv.insert(first, "--cpu")
    elif launcher == "accelerate launch" and node.nodes * node.processes > 1:
        home = Path(os.environ.get("HF_HOME", "~/.cache/huggingface")).expanduser()
        has_config = (home / "accelerate/default_config.yaml").is_file()
        sys.argv[first:] = accelerate_arguments(sys.argv[first:], node, has_default_config=has_config)
        if "--cpu" in options:
            os.environ["ACCELERATE_USE_CPU"] = "true"
    elif launcher == "deepspeed" and not {"--hostfile", "-H", "--world_info"} & options.keys():
        added = [f"--master_addr={node.master}", f"--master_port={node.port}"]
        if node.nodes > 1:
            hosts = Path(node.folder, "hostfile")
            hosts.write_text("".join(f"node-{rank} slots={node.processes}\n" for rank in range(node.nodes)))
            added += [f"--hostfile={hosts}", "--no_ssh", f"--node_rank={node.rank}"]
        sys.argv[1:1] = added


def _refuse(node: Node, message: str) -> NoReturn:
    _leave(node, REFUSED, message)
    print(message, file=sys.stderr, flush=True)
    os._exit(1)


def _leave(node: Node, kind: str, message: str) -> None:
    draft = Path(node.folder, f"{os.getpid()}.draft")
    draft.write_text(message)
    draft.replace(Path(node.folder, f"{kind}{os.getpid()}"))


def _watch_optimizers(torch: Any, node: Node) -> None:
    """Uses torch's global hook on optimizer steps, until this process has joined all the others."""
    distributed, needed = torch.distributed, node.nodes * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if needed == 1 or not distributed.is_available():
        return
    first_step: list[float] = []
    advice = (
        "so each would train a model of its own. Call torch.distributed.init_process_group, or for Lightning set "
        f"num_nodes={node.nodes} and strategy='ddp'. {_IF_INTENDED}"
    )

    def spans_the_job(group: Any) -> bool:
        # torchrun may number the nodes in the order of their arrival.
        is_in_place = (
            "TORCHELASTIC_RUN_ID" in os.environ
            or node.rank == 0
            or group.rank() >= node.rank * group.size() // node.nodes
        )
        return bool(group.size() >= needed and is_in_place)

    def on_step(*_: object) -> None:
        if distributed.is_initialized():
            if not spans_the_job(distributed.group.WORLD):
                size = distributed.get_world_size()
                _refuse(node, f"The ranks take optimizer steps in separate process groups of {size}, {advice}")
            return
        message = f"The ranks take optimizer steps without having joined each other, {advice}"
        if not first_step:
            first_step.append(time.monotonic())
            _leave(node, ALONE, message)
        if time.monotonic() - first_step[0] > _ALONE_SECONDS:
            _refuse(node, message)

    hook = sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(on_step)
    update = distributed.distributed_c10d._update_default_pg

    def on_join(group: Any) -> None:
        update(group)
        if group is not None and spans_the_job(group):
            hook.remove()
            Path(node.folder, f"{ALONE}{os.getpid()}").unlink(missing_ok=True)
            os.environ[NODE_VARIABLE] = json.dumps(node._replace(must_join=False))  # for what it starts later

    distributed.distributed_c10d._update_default_pg = on_join


def keep_stores_on_loopback(torch: Any) -> None:
    """torch's rendezvous store has no authentication, and listens on every interface whatever its address."""
    original = torch.distributed.TCPStore.__init__

    def __init__(store: Any, *positional: Any, **named: Any) -> None:  # noqa: N807
        names = ("host_name", "port", "world_size", "is_master")[: len(positional)]
        named.update({name: positional[index] for index, name in enumerate(names)})
        if (
            named.get("is_master")
            and named["host_name"] in ("127.0.0.1", "localhost")
            and not named.get("master_listen_fd")
        ):
            with contextlib.suppress(OSError):  # this process has the port already, and the stores share a server
                listener = socket.create_server(("127.0.0.1", named["port"]), backlog=socket.SOMAXCONN)
                named.update(port=listener.getsockname()[1], master_listen_fd=listener.detach())
        leading = [named.pop(name) for name in names]
        original(store, *leading, *positional[4:], **named)

    torch.distributed.TCPStore.__init__ = __init__


def _leave_gloo(torch: Any, pid: int) -> None:
    """Otherwise its threads can free the last collective's tensors while Python ends, which aborts the process."""
    distributed, has_raised = torch.distributed, hasattr(sys, "last_value")  # then a collective may never end
    with contextlib.suppress(Exception):
        if (
            os.getpid() == pid
            and not has_raised
            and distributed.is_initialized()
            and distributed.get_backend() == "gloo"
        ):
            distributed.destroy_process_group()


class _AfterImport:
    """Calls a function once torch has been imported, since importing it here would slow every process down."""

    def __init__(self, then: Callable[[Any], None]) -> None:
        self._then = then

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        others: list[Any] = [finder for finder in sys.meta_path if name == "torch" and finder is not self]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                self._then(module)

            spec.loader.exec_module = exec_module
        return spec


def _write_whole_lines() -> None:
    """Unbuffered, `print` writes each argument by itself, and processes that share a pipe mix theirs in one line."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)


def install() -> None:
    if NODE_VARIABLE not in os.environ:
        return
    _write_whole_lines()
    node = Node(*json.loads(os.environ[NODE_VARIABLE]))
    if launcher := launcher_of(getattr(sys, "orig_argv", sys.argv)):
        _prepare_launcher(launcher, node)

    def on_torch(torch: Any) -> None:
        atexit.register(_leave_gloo, torch, os.getpid())
        with contextlib.suppress(AttributeError, KeyError):  # a torch that lacks one of these still runs the script
            if node.master == "127.0.0.1":
                keep_stores_on_loopback(torch)
            if node.must_join:
                _watch_optimizers(torch, node)

    sys.meta_path.insert(0, _AfterImport(on_torch))
