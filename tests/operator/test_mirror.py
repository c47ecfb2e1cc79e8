"""The cache's copy of one kind, when watches, listings and answers overtake each other."""

import asyncio
import itertools

import pytest

from finetune_operator.shell.mirror import Mirror


def item(name, version, value=None, job="job"):
    return {
        "metadata": {"name": name, "resourceVersion": str(version), "job": job},
        "value": value or f"{name}{version}",
    }


@pytest.fixture
def news():
    return []


@pytest.fixture
def mirror(news):
    return Mirror(lambda metadata: metadata["job"], lambda found: found["value"], news.append)


def relist(mirror, version, *items, meanwhile=lambda: None, **options):
    async def pages():
        meanwhile()
        for page in ([], *([one] for one in items)):
            yield {"metadata": {"resourceVersion": str(version)}, "items": page}

    asyncio.run(mirror.replace(["job"], pages(), **options))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_latest_version_stays_and_a_deleted_object_stays_away(mirror, order):
    for index in order:
        mirror.note(item("a", [9, 10, 11][index]))
        mirror.note(item("b", [9, 10, 10][index]), is_deleted=index == 2)
    assert mirror.get("job") == ["a11"]


def test_a_namesake_follows_a_deleted_object(mirror):
    mirror.note(item("a", 3))
    mirror.note(item("a", 2), is_deleted=True)
    assert mirror.get("job") == ["a3"]


def test_only_a_change_to_what_is_kept_is_news(mirror, news):
    mirror.note(item("a", 1, "pending"))
    mirror.note(item("a", 2, "pending"))
    relist(mirror, 2, item("a", 2, "pending"))
    assert news == ["job"]
    mirror.note(item("a", 3, "running"))
    mirror.note(item("a", 4, "running"), is_deleted=True)
    assert news == ["job"] * 3


def test_an_own_write_is_no_news_and_hides_no_later_change(mirror, news):
    mirror.put("job", "a", 2, "ours")
    mirror.note(item("a", 2))
    assert (mirror.get("job"), news) == (["ours"], [])
    mirror.note(item("a", 4))
    mirror.put("job", "a", 3, "ours")
    assert mirror.get("job") == ["a4"]


def test_a_listing_drops_what_vanished_and_nothing_that_it_does_not_cover(mirror, news):
    mirror.note(item("a", 1))
    mirror.note(item("b", 2, job="other"))
    news.clear()
    relist(mirror, 5)
    mirror.note(item("a", 4))
    assert (mirror.get("job"), mirror.get("other"), news) == ([], ["b2"], ["job"])
    relist(mirror, 6)
    assert mirror.all_keys() == ["other"]


def test_a_listing_undoes_nothing_that_happened_while_it_came(mirror):
    def meanwhile():
        mirror.note(item("changed", 6))
        mirror.note(item("deleted", 7), is_deleted=True)
        mirror.note(item("new", 8))

    listed = [item("changed", 1), item("deleted", 2)]
    for one in listed:
        mirror.note(one)
    relist(mirror, 5, *listed, meanwhile=meanwhile)
    assert mirror.get("job") == ["changed6", "new8"]


def test_a_listing_of_one_job_lets_no_older_listing_bring_an_object_back(mirror):
    mirror.note(item("a", 7), is_deleted=True)
    relist(mirror, 8, keeps_deleted=True)
    mirror.note(item("a", 5))
    assert mirror.get("job") == []


def test_a_listing_from_a_restored_etcd_is_believed(mirror):
    mirror.note(item("a", 90))
    relist(mirror, 5, item("a", 4))
    mirror.note(item("a", 6))
    assert mirror.get("job") == ["a6"]


def test_an_object_that_cannot_be_read_hides_no_other(mirror, caplog):
    relist(mirror, 5, {"metadata": item("odd", 1)["metadata"]}, item("plain", 2))
    assert (mirror.get("job"), "Passing over odd" in caplog.text) == (["plain2"], True)
