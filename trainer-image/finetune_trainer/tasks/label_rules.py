"""The rules of `data.validation` that hold for every task with classes."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from finetune_trainer.data.columns import listed, shown
from finetune_trainer.data.counts import MAX_CLASSES
from finetune_trainer.data.validation import Facts, Finding, Fix, Problem, warning
from finetune_trainer.tasks.labels import Classes, Label, are_integers, head_of, in_order, label_named

MOST_NAMES_SHOWN = 12
_LIST = re.compile(r"[\[({].*[^\s,](\s*,\s*|\s+(?=['\"0-9]))[^\s,].*[\])}]")

SEPARATORS = ",;|#+&/ "


def joined_labels(keys: Sequence[str]) -> list[str]:
    """Those that are lists, or other labels with a separator between them."""
    if lists := [key for key in keys if _LIST.fullmatch(key)]:
        return lists
    singles = set(keys)
    for separator in SEPARATORS:
        split = {key: [part.strip() for part in key.split(separator)] for key in keys if separator in key}
        joined = {key: parts for key, parts in split.items() if all(parts)}
        whole = sum(singles.issuperset(parts) for parts in joined.values())
        firsts, laters = {parts[0] for parts in joined.values()}, {p for parts in joined.values() for p in parts[1:]}
        partial = sum(not singles.isdisjoint(parts) for parts in joined.values())
        # Slashes and spaces also make hierarchies and phrases, such as billing/refund or very good.
        if whole > (separator == " ") or (separator not in "&/ " and (partial > 1 or firsts & laters)):
            return list(joined)
    return []


def lookalikes(keys: Sequence[str]) -> list[str]:
    groups = defaultdict(list)
    for key in keys:
        groups[unicodedata.normalize("NFKC", key).casefold().replace(" ", "").rstrip(".")].append(key)
    return [key for group in groups.values() if group[1:] for key in group]


def about_too_many(facts: Facts) -> Iterator[Problem]:
    if len(facts.first.labels) > MAX_CLASSES:
        yield Problem(
            f"{facts.first.name} has over {MAX_CLASSES:,} different labels, which is the limit. Check data.columns."
        )


def about_lookalikes(keys: Sequence[str], facts: Facts) -> Iterator[Problem]:
    if alike := lookalikes(keys):
        fixes, otherwise = as_separate_classes(keys)
        yield Problem(
            f"{facts.first.name} has labels that differ only in letter case, spaces or a full stop: {listed(alike)}. "
            f"Spell each class in one way.{otherwise}",
            fixes,
            can_guess=False,
        )


def as_separate_classes(keys: Sequence[str]) -> tuple[list[Fix], str]:
    """The fix that says so, or for many labels a sentence."""
    if len(keys) <= MOST_NAMES_SHOWN:
        return [Fix("each is a class of its own", {"labelNames": keys})], ""
    return [], " If each is a class of its own, list them all in data.labelNames."


def unfitting_names(facts: Facts) -> Problem:
    source = "data.labelNames" if facts.recipe.data.label_names else "The ClassLabel column"
    names = facts.recipe.data.label_names or facts.first.class_names or []
    return Problem(
        f"{source} names the labels 0 to {len(names) - 1}, or lists {listed(names)}, "
        f"but {facts.first.name} has {listed(in_order(facts.labels_in(facts.first)))}."
    )


def about_coverage(labels: Sequence[Label], facts: Facts) -> Iterator[Finding]:
    given = facts.labels_in(facts.counts["eval"]) if "eval" in facts.counts else Counter()
    if unseen := in_order(given.keys() - {label.key for label in labels}):
        yield Problem(f"The evaluation data has labels that the training data lacks: {listed(unseen)}.")
    yield from about_missing_classes(labels, facts)


def about_missing_classes(labels: Sequence[Label], facts: Facts) -> Iterator[Finding]:
    data = facts.recipe.data
    train_limit = data.max_train_examples and "maxTrainExamples"
    eval_limit = data.max_eval_examples and "maxEvalExamples"
    training = ("training", facts.by_label("train"), "The model cannot learn it", train_limit)
    evaluation = ("evaluation", facts.by_label("eval"), "No score says how well it is found", eval_limit)
    sides = [evaluation] if facts.recipe.training.only_evaluates else [training, evaluation]
    for purpose, counts, effect, limit in sides:
        if counts and (missing := [label.name for label in labels if not counts[label.key]]):
            advice = "Add examples of it" + (f", or raise data.{limit}" if limit else "")
            yield warning("ClassMissing", f"No {purpose} example has the class {listed(missing)}. {effect}. {advice}.")


def about_weights(labels: Sequence[Label], facts: Facts) -> Iterator[Problem]:
    if unknown := [name for name in facts.recipe.training.class_weights or {} if label_named(name, labels) is None]:
        names = listed([label.name for label in labels])
        yield Problem(f"training.classWeights has {listed(unknown)}, but the labels are {names}.")


def about_head(classes: Classes, facts: Facts) -> Iterator[Finding]:
    if facts.model is None or facts.legacy:
        return
    head, model = [label.name for label in head_of(facts.model)], facts.model.name
    unmatched = [label.name for label, row in zip(classes.labels, classes.head_rows, strict=True) if row is None]
    is_only_evaluated = facts.recipe.training.only_evaluates
    if is_only_evaluated and not head:
        yield Problem(f"{model} has no head for classification, so its scores would be chance. Train it first.")
    if not (head and unmatched and (is_only_evaluated or len(unmatched) == len(classes.labels))):
        return
    ours, fixes = [label.key for label in classes.labels], []
    if are_integers(head) and len(head) == len(ours):
        orders = (ours, ours[::-1]) if len(ours) == 2 else ()
        fixes = [Fix(f"the head's {head[0]} is {shown(order[0])}", {"labelNames": order}) for order in orders]
        advice = "If they are the same classes, list the labels in the head's order in data.labelNames."
    elif are_integers(ours) and not are_integers(head) and not classes.is_order_stated:
        fixes = [Fix("the numbers are the head's", {"labelNames": head})] if len(head) <= MOST_NAMES_SHOWN else []
        advice = "If they are the same classes, give the numbers the head's names in data.labelNames."
    else:
        advice = "If they are the same classes, spell them as the head does."
    fact = (
        f"The head of {model} is for the labels {listed(head)}, and nothing says which of them is {listed(unmatched)}."
    )
    if is_only_evaluated:
        yield Problem(f"{fact} A new head would score by chance. {advice}", fixes, can_guess=False)
    else:
        yield warning("HeadReplaced", f"{fact} So a new head is trained. {advice}")
