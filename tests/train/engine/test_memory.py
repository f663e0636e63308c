from hypothesis import given
from hypothesis import strategies as st

from trainwright.train.microbatch import grow_rows


@given(
    fixed=st.integers(0, 500),
    row=st.integers(1, 500),
    room=st.integers(1000, 50_000),
    most=st.integers(1, 300),
)
def test_rows_grow_to_what_fits_without_ever_trying_more(fixed, row, room, most):
    def spare_after(rows):
        spare = room - (fixed + rows * row if rows else 0)
        assert spare >= 0, "this would have run out of memory"
        return spare

    rows = grow_rows(spare_after, most)

    assert rows == min(most, (room - fixed) // row) or room < 2 * (fixed + row)


def test_a_peak_that_grows_faster_than_foreseen_falls_back():
    spare = {0: 100, 1: 90, 2: 80, 4: -5}
    assert grow_rows(spare.__getitem__, most=64) == 2


def test_one_row_is_taken_even_within_the_margin():
    assert grow_rows(lambda rows: 10 - 20 * rows, most=64) == 1
