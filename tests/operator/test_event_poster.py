from finetune_operator.controller.deferred_writes import MOST_WAITING, EventPoster
from finetune_operator.kube.client import JobKey
from finetune_operator.planner.actions import Event


def test_events_beyond_the_backlog_are_logged_and_hold_up_no_pass(caplog):
    poster = EventPoster(api=None)
    for number in range(MOST_WAITING + 1):
        poster.add(JobKey("team", f"job-{number}"), "uid", Event("Normal", "Starting", "It starts."))
    assert caplog.messages == [f"Could not post the Event Starting for job-{MOST_WAITING}: too many wait already"]
