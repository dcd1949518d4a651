from collections import Counter

import pytest

from agentsdk.data import draw_order


def epoch_rows(epoch, size, seed):
    return tuple(draw_order(epoch * size + place, size, seed)[1] for place in range(size))


def test_without_a_seed_the_file_order_wraps():
    assert [draw_order(d, 2, None) for d in range(5)] == [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0)]


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 257])
def test_each_epoch_has_every_row_once(size):
    for epoch in range(3):
        assert sorted(epoch_rows(epoch, size, 0)) == list(range(size))
        assert draw_order(epoch * size, size, 0)[0] == epoch


def test_each_seed_and_epoch_has_its_own_order():
    assert len({epoch_rows(epoch, 30, seed) for epoch in range(3) for seed in range(3)}) == 9


def test_all_orders_are_about_equally_likely():
    counts = Counter(epoch_rows(epoch, 3, 0) for epoch in range(600))
    assert len(counts) == 6 and all(70 < count < 130 for count in counts.values())


def test_the_order_never_changes_because_resumed_runs_depend_on_it():
    assert [epoch_rows(epoch, 5, 0) for epoch in (0, 1)] == [(0, 1, 4, 2, 3), (2, 3, 1, 4, 0)]
