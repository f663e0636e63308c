import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainwright.tokens.example import IGNORE, Example
from trainwright.train.batches.batch import collate
from trainwright.train.batches.feed import prefetch


def examples_with(lengths):
    random = np.random.default_rng(0)
    return [
        Example.of(str(number), random.integers(1, 50, length), np.arange(length) >= length // 2)
        for number, length in enumerate(lengths)
    ]


@given(st.lists(st.integers(1, 64), min_size=1, max_size=40), st.booleans(), st.integers(1, 4))
def test_every_example_lies_whole_in_one_microbatch_that_fits(lengths, packed, rows):
    examples = examples_with(lengths)
    batch = collate(examples, packed=packed)

    parts = batch.split(rows * 64)

    assert sorted(name for part in parts for name in part.samples) == sorted(
        e.name for e in examples
    )
    assert sum(int((part.targets != IGNORE).sum()) for part in parts) == batch.loss_tokens
    assert batch.tokens == sum(lengths)
    for part in parts:
        assert sum(part.lengths) == part.bounds[-1] == part.input_ids.numel() <= rows * 64
        assert (part.targets.flatten()[part.trained] != IGNORE).all()
        for example, start in zip(part.examples, part.bounds, strict=False):
            held = part.input_ids.flatten()[start : start + len(example)]
            assert held.tolist() == example.inputs.tolist()


def test_packed_microbatches_are_even_and_hold_no_padding():
    lengths = np.random.default_rng(0).lognormal(4.5, 0.8, 100).clip(8, 512).astype(int)

    sizes = [p.input_ids.numel() for p in collate(examples_with(lengths), packed=True).split(4096)]

    assert sum(sizes) == lengths.sum() and len(sizes) == -(-lengths.sum() // 4096)
    assert max(sizes) < 1.02 * min(sizes)


def test_full_rows_split_by_their_count():
    parts = collate(examples_with([16] * 5)).split(2 * 16)

    assert [tuple(part.input_ids.shape) for part in parts] == [(2, 16), (2, 16), (1, 16)]
    assert parts[0].position_ids is None


def test_an_empty_share_is_still_a_batch():
    (part,) = collate([]).split(16)

    assert part.input_ids.numel() and (part.targets == IGNORE).all()
    assert (part.tokens, part.loss_tokens, part.samples) == (0, 0, [])


@pytest.mark.gpu
def test_a_microbatch_moves_to_the_gpu():
    batch = collate(examples_with([8, 4, 4]), packed=True)

    moved = batch.to(torch.device("cuda"))

    assert moved.input_ids.is_cuda and moved.bounds.is_cuda and moved.trained.is_cuda
    assert torch.equal(moved.position_ids.cpu(), batch.position_ids)


def test_prefetch_raises_in_the_place_of_the_failed_item():
    items = prefetch(1 / number for number in (1, 2, 0))

    assert [next(items), next(items)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(items)


def test_closing_a_prefetch_ends_its_thread():
    items = prefetch(iter(threading.current_thread, None), ahead=1)
    thread = next(items)

    items.close()

    thread.join(60)
    assert thread is not threading.current_thread() and not thread.is_alive()
