"""The rules of `data.validation` for token classification, and the tags that the model gets."""

from collections.abc import Iterable, Iterator, Sequence

from finetune_trainer.data.columns import listed
from finetune_trainer.data.counts import RowCounts, rows
from finetune_trainer.data.validation import (
    MAX_SKIPPED_SHARE,
    Facts,
    Finding,
    Problem,
    about_blank_labels,
    about_blank_lists,
    about_offsets,
    warning,
)
from finetune_trainer.tasks.label_rules import about_missing_classes, about_too_many, lookalikes
from finetune_trainer.tasks.labels import Label
from finetune_trainer.tasks.token_classification.tags import OUTSIDE, as_iob, split_tag, tag_set

ONE_WORD = "of one word"
INSIDE_A_WORD = "with a span that starts inside a word, and is widened"
_FEW = 10


def tags_for(facts: Facts) -> list[str]:
    """A trained head keeps its own tags if they cover the data's, so that it can be evaluated as it is."""
    found = {*facts.first.labels}
    if "tokens" in facts.first.columns:
        found |= {*(facts.recipe.data.label_names or facts.first.class_names or [])}
    head = list(facts.model.head_labels) if facts.model else []
    is_covered = not _lacking(facts.first, head)
    is_same = _labels(head) == _labels(found) and head == list(map(as_iob, head))
    return head if is_covered and (facts.recipe.training.only_evaluates or is_same) else tag_set(found)


def _labels(tags: Iterable[str]) -> set[str]:
    return {split_tag(tag)[1] for tag in tags}


def _lacking(counts: RowCounts, tags: Sequence[str]) -> list[str]:
    """A head for IOB1 may have no B- tag for a label."""
    known = {*tags, *(f"B-{tag[2:]}" for tag in tags if tag.startswith("I-"))}
    return sorted(tag for tag in counts.labels if tag not in known and as_iob(tag) not in known)


def rules(facts: Facts) -> Iterator[Finding]:
    yield from about_offsets(facts, "token classification")
    is_split = "tokens" in facts.first.columns
    yield from about_blank_labels(facts) if is_split else about_blank_lists(facts, "entities")
    for counts in facts.counts.values():
        yield from _about_file(counts)
    if not facts.first.kept:
        return
    labels = sorted(_labels(facts.first.labels))
    if problems := list(about_too_many(facts)):
        yield from problems
    elif labels == [OUTSIDE]:
        yield Problem(f"{facts.first.name} has no entities, so it cannot be scored or learnt from.")
    elif len(tags := tags_for(facts)) < 2:
        yield Problem(f"Every word of {facts.first.name} has the tag {listed(tags)}. Two tags are the least.")
    elif {"B", "I"} <= {*labels} <= {*"BIOES"}:
        yield Problem(f"The tags of {facts.first.name} are {listed(labels)}. Give each a label, as in B-TERM.")
    elif (alike := lookalikes(labels)) and not facts.recipe.data.label_names:
        yield Problem(
            f"{facts.first.name} has labels that differ only in letter case, spaces or a full stop: {listed(alike)}. "
            "Spell each in one way, or list all tags in data.labelNames."
        )
    else:
        yield from _about_tags(tags, facts)


def _about_file(counts: RowCounts) -> Iterator[Finding]:
    if counts.kept >= _FEW and counts.noted.count(ONE_WORD) == counts.kept:
        yield Problem(
            f"Every row of {counts.name} has one word. Put a sentence in each row, with its words and its tags as "
            "lists, or save the file as .conll, with no header and a blank line after each sentence."
        )
    if counts.bad_spans:
        fact = f"{counts.name} has {' and '.join(counts.bad_spans.described('span'))}, of {counts.spans:,}."
        if counts.bad_spans.total > MAX_SKIPPED_SHARE * counts.spans:
            yield Problem(
                f"{fact} That is over a tenth. A word can have one label, and offsets count characters from 0."
            )
        else:
            yield warning("SpansLeftOut", f"{fact} They are left out. Correct them to have them used.")
    if counts.spans >= _FEW and (inside := counts.noted.count(INSIDE_A_WORD)) > counts.spans / 3:
        yield Problem(
            f"{rows(inside, 'span')} of the {counts.spans:,} in {counts.name} start inside a word (first at "
            f"{counts.noted[INSIDE_A_WORD].first}). Offsets must count characters from 0, and not words or bytes."
        )


def _about_tags(tags: Sequence[str], facts: Facts) -> Iterator[Finding]:
    only_evaluates = facts.recipe.training.only_evaluates
    if model := facts.model:
        head = list(model.head_labels)
        if only_evaluates and not head:
            yield Problem(f"{model.name} has no head for tokens, so its scores would be chance. Train it first.")
        elif only_evaluates and (lacking := _lacking(facts.first, head)):
            yield Problem(f"The head of {model.name} has the tags {listed(head)}, and lacks {listed(lacking)}.")
        elif head and not ({*head} & {*tags}) - {OUTSIDE}:
            yield warning(
                "HeadReplaced", f"The head of {model.name} has the tags {listed(head)}, so a new one is trained."
            )
    if "eval" in facts.counts and (unseen := _lacking(facts.counts["eval"], tags)):
        yield Problem(f"The evaluation data has tags that the training data lacks: {listed(unseen)}.")
    yield from about_missing_classes([Label(name, name) for name in sorted(_labels(tags) - {OUTSIDE})], facts)
