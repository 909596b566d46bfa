from numpyro_lowmem._runtime.timing import Pace


def settle(step_seconds, overhead):
    pace = Pace(overhead=overhead)
    for _ in range(20):
        pace.update_limits(pace.steps, overhead + pace.steps * step_seconds)
    return pace.steps


def test_calls_settle_at_half_a_second_and_at_least_one_step():
    assert 490 <= settle(0.001, 0) <= 500
    assert settle(20, 0) == 1


def test_a_costly_start_of_each_call_stays_a_small_share_of_it():
    assert 0.6 / (settle(0.003, 0.6) * 0.003) < 0.04
