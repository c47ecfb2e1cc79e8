"""Python that makes a real rank misbehave. It takes effect as `sitecustomize.py` in a folder on PYTHONPATH."""

import textwrap


def _in_rank(rank, code):
    guard = f"import os, time\nif os.environ.get('TORCHELASTIC_RUN_ID') and os.environ['RANK'] == '{rank}':\n"
    return guard + textwrap.indent(textwrap.dedent(code), "    ")


def in_third_step(rank, statement):
    code = f"""
        from finetune_trainer.training import train_step as learner
        partition_by_tokens, calls = learner.partition_by_tokens, []
        def read_batch(*arguments):
            calls.append(1)
            if len(calls) == 3:
                {statement}
            return partition_by_tokens(*arguments)
        learner.partition_by_tokens = read_batch
    """
    return _in_rank(rank, code)


def slow_steps_while(path):
    code = f"""
        from finetune_trainer.training import train_step as learner
        partition_by_tokens = learner.partition_by_tokens
        learner.partition_by_tokens = lambda *arguments: time.sleep(0.5 * os.path.exists({path!r})) or partition_by_tokens(*arguments)
    """
    return _in_rank(0, code)


def while_importing(rank, statement):
    code = f"""
        import sys
        def load_driver(event, arguments):
            if event == "import" and arguments[0] == "torch":
                {statement}
        sys.addaudithook(load_driver)
    """
    return _in_rank(rank, code)


def slow_tokenising(seconds_for_each_chunk):
    code = f"""
        from finetune_trainer.tasks.text_classification.task import Classification
        encode = Classification.encode
        Classification.encode = lambda *a, **k: time.sleep({seconds_for_each_chunk}) or encode(*a, **k)
    """
    return _in_rank(0, code)
