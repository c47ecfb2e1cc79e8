"""Python that makes a real rank misbehave, at the trainer's audit events.

It takes effect as `sitecustomize.py` in a folder on PYTHONPATH.
"""


def _on_event(rank, condition, statement):
    return f"""\
import os, sys, time
def injected_fault(event, arguments):
    if {condition} and os.environ["RANK"] == "{rank}":
        {statement}
if "finetune_trainer.worker" in sys.orig_argv:
    sys.addaudithook(injected_fault)
"""


def in_third_step(rank, statement):
    return _on_event(rank, "event == 'finetune_trainer.step' and arguments == (2,)", statement)


def slow_steps_while(path):
    """One rank is slower still, or a job could finish while it waits to grow."""
    seconds = "(3 if os.environ['WORLD_SIZE'] == '1' else 0.5)"
    return _on_event(0, "event == 'finetune_trainer.step'", f"time.sleep({seconds} * os.path.exists({path!r}))")


def rows_noted_in(folder):
    """Each rank lists the rows of each of its steps, in a file named by the attempt and the rank."""
    return f"""\
import json, os, sys
def note_rows(event, arguments):
    if event == "finetune_trainer.rows":
        with open("{folder}/%(FINETUNE_ATTEMPT)s-%(RANK)s" % os.environ, "a") as file:
            file.write(json.dumps([int(os.environ["FINETUNE_ATTEMPT"]), arguments[0], arguments[1].tolist()]) + "\\n")
if "finetune_trainer.worker" in sys.orig_argv:
    sys.addaudithook(note_rows)
"""


def while_importing(rank, statement):
    return _on_event(rank, "event == 'import' and arguments[0] == 'torch'", statement)


def slow_tokenising(seconds_for_each_chunk):
    return _on_event(0, "event == 'finetune_trainer.tokenise'", f"time.sleep({seconds_for_each_chunk})")


def slow_steps(seconds):
    """So that a test can interrupt a small model's run on any machine."""
    return _on_event(0, "event == 'finetune_trainer.step'", f"time.sleep({seconds})")


def without_file(rank, name):
    """As on a node that has another volume at the same path."""
    return _on_event(rank, f"event == 'open' and str(arguments[0]).endswith({name!r})", "raise FileNotFoundError")
