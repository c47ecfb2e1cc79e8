import pytest

from finetune_operator.shell.rate_limit import RateLimit


def test_a_burst_goes_at_once_the_rest_is_spaced_and_a_long_pause_earns_one_burst():
    limit = RateLimit(per_second=20)
    for now in (0, 1000):
        waits = [limit.reserve(now) for _ in range(33)]
        assert waits == pytest.approx([0] * 30 + [0.05, 0.1, 0.15], abs=1e-9)
