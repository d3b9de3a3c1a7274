import pytest
from trainer import RANK, SIZE, average, fit


def test_every_rank_gets_the_average():
    assert average(RANK) == (SIZE - 1) / 2


def test_the_fit_takes_all_ranks_into_account():
    assert fit(target=RANK, steps=40) == pytest.approx((SIZE - 1) / 2)
