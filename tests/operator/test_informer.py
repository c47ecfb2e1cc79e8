"""The cache's copy of one kind, when watches, listings and answers overtake each other."""

import asyncio
import itertools

import pytest

from finetune_operator.kube.informer import Informer


def item(name, version, value=None, job="job"):
    return {
        "metadata": {"name": name, "resourceVersion": str(version), "job": job},
        "value": value or f"{name}{version}",
    }


@pytest.fixture
def news():
    return []


@pytest.fixture
def informer(news):
    return Informer(lambda metadata: metadata["job"], lambda found: found["value"], news.append)


def relist(informer, version, *items, meanwhile=lambda: None, **options):
    async def pages():
        meanwhile()
        for page in ([], *([one] for one in items)):
            yield {"metadata": {"resourceVersion": str(version)}, "items": page}

    asyncio.run(informer.replace(["job"], pages(), **options))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_latest_version_stays_and_a_deleted_object_stays_away(informer, order):
    for index in order:
        informer.update(item("a", [9, 10, 11][index]))
        informer.update(item("b", [9, 10, 10][index]), is_deleted=index == 2)
    assert informer.get("job") == ["a11"]


def test_a_namesake_follows_a_deleted_object(informer):
    informer.update(item("a", 3))
    informer.update(item("a", 2), is_deleted=True)
    assert informer.get("job") == ["a3"]


def test_only_a_change_to_what_is_kept_is_news(informer, news):
    informer.update(item("a", 1, "pending"))
    informer.update(item("a", 2, "pending"))
    relist(informer, 2, item("a", 2, "pending"))
    assert news == ["job"]
    informer.update(item("a", 3, "running"))
    informer.update(item("a", 4, "running"), is_deleted=True)
    assert news == ["job"] * 3


def test_an_own_write_is_no_news_and_hides_no_later_change(informer, news):
    informer.put("job", "a", 2, "ours")
    informer.update(item("a", 2))
    assert (informer.get("job"), news) == (["ours"], [])
    informer.update(item("a", 4))
    informer.put("job", "a", 3, "ours")
    assert informer.get("job") == ["a4"]


def test_a_listing_drops_what_vanished_and_nothing_that_it_does_not_cover(informer, news):
    informer.update(item("a", 1))
    informer.update(item("b", 2, job="other"))
    news.clear()
    relist(informer, 5)
    informer.update(item("a", 4))
    assert (informer.get("job"), informer.get("other"), news) == ([], ["b2"], ["job"])
    relist(informer, 6)
    assert informer.all_keys() == ["other"]


def test_a_listing_undoes_nothing_that_happened_while_it_came(informer):
    def meanwhile():
        informer.update(item("changed", 6))
        informer.update(item("deleted", 7), is_deleted=True)
        informer.update(item("new", 8))

    listed = [item("changed", 1), item("deleted", 2)]
    for one in listed:
        informer.update(one)
    relist(informer, 5, *listed, meanwhile=meanwhile)
    assert informer.get("job") == ["changed6", "new8"]


def test_a_listing_of_one_job_lets_no_older_listing_bring_an_object_back(informer):
    informer.update(item("a", 7), is_deleted=True)
    relist(informer, 8, keeps_deleted=True)
    informer.update(item("a", 5))
    assert informer.get("job") == []


def test_a_listing_from_a_restored_etcd_is_believed(informer):
    informer.update(item("a", 90))
    relist(informer, 5, item("a", 4))
    informer.update(item("a", 6))
    assert informer.get("job") == ["a6"]


def test_an_object_that_cannot_be_read_hides_no_other(informer, caplog):
    relist(informer, 5, {"metadata": item("odd", 1)["metadata"]}, item("plain", 2))
    assert (informer.get("job"), "Skipping odd" in caplog.text) == (["plain2"], True)
