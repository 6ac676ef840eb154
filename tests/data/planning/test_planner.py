from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lengthwise.data.planning import Budget, Planner, Shares
from lengthwise.errors import ConfigError


def spread(count, low=1.0, high=30.0, seed=0):
    return np.random.default_rng(seed).uniform(low, high, count)


def batches(plan):
    return [rows.tolist() for rows in plan]


def seen(plan):
    return sorted(row for rows in batches(plan) for row in rows)


def pairs(plan):
    return {pair for rows in batches(plan) for pair in combinations(sorted(rows), 2)}


def padding(plan, sizes):
    real = [sizes[rows] for rows in plan if len(rows)]
    return 1 - sum(each.sum() for each in real) / sum(each.max() * len(each) for each in real)


@st.composite
def problems(draw):
    count = draw(st.integers(1, 400))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    sizes = np.ceil(np.exp(rng.uniform(0, draw(st.floats(0, 4)), count)) * 10)
    tokens = rng.integers(0, 40, count)
    limits = {
        "size": draw(st.none() | st.floats(1, 30).map(lambda x: x * sizes.max())),
        "tokens": draw(st.none() | st.integers(40, 400)),
        "utterances": draw(st.none() | st.integers(1, 20)),
    }
    if not any(limits.values()):
        limits["utterances"] = 3
    options = {
        "tokens": tokens,
        "shuffle": draw(st.booleans()),
        "shapes": draw(st.none() | st.integers(1, 5)),
        "shortest_first": draw(st.booleans()),
        "longest_first": draw(st.booleans()),
        "archives": draw(st.none() | st.just(np.arange(count) // 50 - 1)),
    }
    options["by_tokens"] = options["shapes"] is None and draw(st.booleans())
    if draw(st.booleans()):  # as in packed shards
        sizes.sort()
    return sizes, Budget(**limits), options


def assert_within(plan, sizes, tokens, budget):
    for step, rank in np.ndindex(plan.steps, plan.world_size):
        rows = plan.rows(step, rank)
        if len(rows):
            width, token_width = plan.shape(step, rank) or (sizes[rows].max(), tokens[rows].max())
            assert width >= sizes[rows].max() and token_width >= tokens[rows].max()
            assert len(rows) * width <= (budget.size or np.inf) * (1 + 1e-9)
            assert len(rows) * token_width <= (budget.tokens or np.inf)
            assert len(rows) <= (budget.utterances or np.inf)


@given(problems(), st.integers(1, 9), st.integers(0, 3))
def test_every_utterance_is_taken_once_within_the_budget(problem, world_size, epoch):
    sizes, budget, options = problem
    planner = Planner(sizes, budget, **options)
    plan = planner.plan(epoch, world_size)
    assert seen(plan) == list(range(len(sizes)))
    assert plan.steps == planner.steps(world_size)
    assert_within(plan, sizes, options["tokens"], budget)
    counts = [len(rows) for rows in plan]
    assert 0 not in counts or max(counts) == 1, "a filler, though a batch could have been split"
    assert batches(plan) == batches(Planner(sizes, budget, **options).plan(epoch, world_size))


@given(problems(), st.lists(st.tuples(st.integers(1, 7), st.floats(0, 1)), min_size=2, max_size=4))
def test_the_rest_of_an_epoch_is_seen_once_on_any_number_of_ranks(problem, runs):
    sizes, budget, options = problem
    planner = Planner(sizes, budget, **options)
    plan, taken = planner.plan(1, runs[0][0]), []
    for world_size, share in runs[1:]:
        steps = round(share * plan.steps)
        taken += [row for rows in batches(plan)[: steps * plan.world_size] for row in rows]
        plan = planner.rest(plan, steps, world_size)
        assert_within(plan, sizes, options["tokens"], budget)
    assert sorted(taken + seen(plan)) == list(range(len(sizes)))


@given(problems(), st.floats(0.05, 20), st.integers(0, 5))
def test_weighted_epochs_keep_the_budget_and_their_length(problem, weight, epoch):
    sizes, budget, options = problem
    parts = [len(sizes) // 3, len(sizes) - len(sizes) // 3]
    planner = Planner(sizes, budget, **options, corpus_sizes=parts, weights=[weight, 1])
    plan = planner.plan(epoch, 3)
    assert plan.steps == planner.steps(3)
    assert_within(plan, sizes, options["tokens"], budget)
    if options["shuffle"]:
        assert all(len(set(rows)) == len(rows) for rows in batches(plan)), "copies share a batch"
    unchanged = planner.first_version().plan(epoch)
    assert seen(plan) == seen(unchanged)


def test_padding_is_low_while_batches_change():
    sizes = spread(100_000)
    planner = Planner(sizes, Budget(size=200))
    first, second = planner.plan(0), planner.plan(1)
    assert first.padding(sizes) == pytest.approx(padding(first, sizes))
    assert padding(first, sizes) <= 0.02
    before = pairs(first)
    assert len(before & pairs(second)) < 0.05 * len(before)


def test_1024_ranks_keep_the_guarantees():
    sizes = spread(100_000)
    plan = Planner(sizes, Budget(size=200)).plan(0, 1024)
    assert seen(plan) == list(range(len(sizes)))
    padded = np.array([len(rows) * sizes[rows].max() for rows in plan]).reshape(-1, 1024)
    assert padded.max() <= 200
    assert (padded.min(axis=1) > 0.7 * padded.max(axis=1)).all()


def test_ranks_get_utterances_of_like_length_at_a_fixed_batch_size():
    sizes = spread(5000)
    plan = Planner(sizes, Budget(utterances=8)).plan(0, 3)
    longest = np.array([sizes[rows].max() for rows in plan]).reshape(-1, 3)
    assert np.ptp(longest, axis=1).max() < 2


@pytest.mark.parametrize("count", [12, 40, 300])
def test_small_corpora_get_other_batches_each_epoch_and_seed(count):
    sizes, budget = spread(count), Budget(utterances=4)
    first = pairs(Planner(sizes, budget).plan(0))
    assert first != pairs(Planner(sizes, budget).plan(1))
    assert first != pairs(Planner(sizes, budget, seed=1).plan(0))


def test_equal_sizes_mix_freely_and_fill_the_budget_exactly():
    planner = Planner(np.ones(49 * 40), Budget(size=49))
    assert {len(rows) for rows in planner.plan(0)} == {49}
    assert len(pairs(planner.plan(0)) & pairs(planner.plan(1))) < 0.04 * len(pairs(planner.plan(0)))


def test_a_fixed_batch_size_leaves_one_smaller_batch():
    plan = Planner(spread(100), Budget(utterances=16)).plan(0)
    assert sorted(len(rows) for rows in plan) == [4, *[16] * 6]


def test_an_outlier_thins_out_two_batches_at_most():
    sizes = np.append(spread(20_000, 4, 5), 100)
    assert sum(len(rows) < 30 for rows in Planner(sizes, Budget(size=200)).plan(0)) <= 2


def test_what_is_over_the_budget_is_left_out_of_training_and_alone_in_evaluation():
    sizes, budget = [1, 11, 2, 10], Budget(size=10)
    training = Planner(sizes, budget)
    assert training.over_budget.tolist() == [1] and seen(training.plan(0)) == [0, 2, 3]
    assert batches(Planner(sizes, budget, shuffle=False).plan(0)) == [[1], [3], [2, 0]]
    with pytest.raises(ConfigError, match="Every utterance is over"):
        Planner([11], budget)


def test_quadratic_cost():
    sizes = spread(2000)
    plan = Planner(sizes, Budget(size=200, quadratic=15)).plan(0)
    costs = [len(rows) * (sizes[rows].max() + sizes[rows].max() ** 2 / 15) for rows in plan]
    assert 190 < max(costs) <= 200


def test_shortest_first_sorts_the_first_epoch_only():
    sizes = spread(1000)
    planner = Planner(sizes, Budget(size=100), shortest_first=True)
    first, second = ([sizes[rows].max() for rows in planner.plan(epoch)] for epoch in (0, 1))
    assert first == sorted(first) and second != sorted(second)


@pytest.mark.parametrize("archives", [None, np.arange(3000) // 500])
@pytest.mark.parametrize("world_size", [1, 3])
def test_longest_first(archives, world_size):
    sizes = spread(3000)
    planner = Planner(sizes, Budget(size=100), longest_first=True, archives=archives)
    for epoch in range(3):
        first_step = batches(planner.plan(epoch, world_size))[:world_size]
        assert any(sizes.argmax() in rows for rows in first_step)


def test_shapes_are_few_and_beat_evenly_spaced_widths():
    sizes = np.ceil(np.exp(spread(20_000, 7, 10)))
    planner = Planner(sizes, Budget(size=200_000), shapes=6)
    shapes = {
        (len(plan.rows(step)), plan.shape(step))
        for plan in map(planner.plan, range(3))
        for step in range(plan.steps)
    }
    assert len({width for _, (width, _) in shapes}) == 6 and len(shapes) <= 7
    step = sizes.max() / 6
    assert planner.plan(0).padding(sizes) < 1 - sizes.sum() / (np.ceil(sizes / step) * step).sum()


def test_weights_set_the_shares_and_every_utterance_comes_up():
    planner = Planner(spread(1000), Budget(size=100), corpus_sizes=[900, 100], weights=[1, 3])
    epochs = [Counter(seen(planner.plan(epoch))) for epoch in range(4)]
    for counts in epochs:
        assert sum(count for row, count in counts.items() if row < 900) == 250
        assert {count for row, count in counts.items() if row < 900} == {1}
        assert {counts[row] for row in range(900, 1000)} == {7, 8}
    assert set().union(*epochs) == set(range(1000))
    plan = planner.plan(0)
    draws = [d for s in range(plan.steps) for d in zip(plan.rows(s), plan.copies(s), strict=True)]
    assert len(set(draws)) == len(draws) == 1000


def test_sorted_shards_are_read_in_runs():
    sizes = np.sort(spread(20_000).reshape(10, -1)).ravel()
    planner = Planner(sizes, Budget(size=200), archives=np.arange(20_000) // 2000)
    plan = planner.plan(0, 2)
    reads = sum(1 + np.count_nonzero(np.diff(np.sort(rows)) != 1) for rows in plan)
    assert reads < 4.5 * 2 * plan.steps
    assert padding(plan, sizes) < 0.025
    assert len(pairs(plan) & pairs(planner.plan(1, 2))) < 0.35 * len(pairs(plan))


def test_unsorted_archives_are_read_a_few_at_a_time():
    sizes, archives = spread(40_000), np.arange(40_000) // 200
    planner = Planner(sizes, Budget(size=200), archives=archives)
    plan = planner.plan(0, 2)
    for rank in range(2):
        for start in range(0, plan.steps - 16, 16):
            rows = np.concatenate([plan.rows(start + step, rank) for step in range(16)])
            assert len(set(archives[rows])) <= 24
    assert padding(plan, sizes) < 0.08
    assert set(archives[plan.rows(0)]) != set(archives[planner.plan(1, 2).rows(0)])


def test_archived_and_plain_corpora_alternate_through_the_epoch():
    archives = np.append(np.arange(10_000) // 200, np.full(10_000, -1))
    planner = Planner(
        spread(20_000), Budget(size=200), archives=archives, corpus_sizes=[10_000] * 2
    )
    is_plain = np.array([rows[0] >= 10_000 for rows in planner.plan(0)])
    assert all(0.4 < part.mean() < 0.6 for part in np.array_split(is_plain, 10))


def test_the_plan_of_a_seed_stays_what_checkpoints_expect():
    plan = Planner(np.arange(1.0, 13), Budget(size=30), seed=7).plan(epoch=2, world_size=2)
    assert batches(plan) == [[6, 7], [3, 4], [2, 1], [0, 5], [9, 11], [8, 10]]


@pytest.mark.parametrize("sizes", [[], [1, 0], [1, np.nan], [np.inf], [[1]]])
def test_bad_sizes_are_refused(sizes):
    with pytest.raises(ConfigError, match="finite and above 0"):
        Planner(sizes, Budget(size=5))


@pytest.mark.parametrize("limits", [{}, {"size": 0}, {"utterances": 2, "quadratic": 3}])
def test_bad_budgets_are_refused(limits):
    with pytest.raises(ConfigError):
        Budget(**limits)


def speech(count, seed=0):
    """Durations, and token counts at a speaking rate that is log-normal."""
    sizes = spread(count, seed=seed)
    rates = 15 * np.random.default_rng(seed + 1).lognormal(0, 0.25, count)
    return sizes, np.ceil(sizes * rates).astype(int)


def test_two_axes_keep_both_paddings_low_while_batches_change():
    sizes, tokens = speech(100_000)
    planner = Planner(sizes, Budget(size=200), tokens=tokens, by_tokens=True)
    first = planner.plan(0)
    assert padding(first, sizes) <= 0.03 and padding(first, tokens) <= 0.08
    before = pairs(first)
    assert len(before & pairs(planner.plan(1))) < 0.05 * len(before)
    widths = [(sizes[rows].max(), tokens[rows].max()) for rows in planner.plan(0, 4)]
    by_step = np.array(widths).reshape(-1, 4, 2)
    assert np.median(by_step.min(axis=1) / by_step.max(axis=1), axis=0).min() > 0.9


@pytest.mark.parametrize(
    ("budget", "options", "most"),
    [
        (Budget(utterances=16), {}, 0.12),
        (Budget(size=200, tokens=1500), {}, 0.07),
        (Budget(size=200), {"corpus_sizes": [19_000, 1000], "weights": [1, 1]}, 0.15),
    ],
)
def test_two_axes_under_other_budgets_and_weights(budget, options, most):
    sizes, tokens = speech(20_000)
    plan = Planner(sizes, budget, tokens=tokens, by_tokens=True, **options).plan(0)
    assert padding(plan, sizes) < 0.05 and padding(plan, tokens) < most
    assert not budget.counts_only or {len(rows) for rows in plan} == {16}


@pytest.mark.parametrize("is_sorted", [False, True])
def test_two_axes_read_archives_no_less_in_order(is_sorted):
    (sizes, tokens), archives = speech(20_000), np.arange(20_000) // (2000 if is_sorted else 200)
    if is_sorted:
        order = np.lexsort((sizes, archives))
        sizes, tokens = sizes[order], tokens[order]
    plain, both = (
        Planner(sizes, Budget(size=200), tokens=tokens, by_tokens=on, archives=archives).plan(0)
        for on in (False, True)
    )

    def reads(plan):
        return sum(1 + np.count_nonzero(np.diff(np.sort(rows)) != 1) for rows in plan)

    def open_at_once(plan):
        stretches = np.array_split(np.concatenate(list(plan)), 100)
        return np.mean([len(set(archives[rows])) for rows in stretches])

    assert reads(both) < 1.05 * reads(plain) and open_at_once(both) < 1.1 * open_at_once(plain)
    assert padding(both, tokens) < 0.85 * padding(plain, tokens)


def costs(rows, shape, sizes, tokens):
    size, width = shape or (sizes[rows].max(), tokens[rows].max())
    return np.array([size, *(len(rows) * x for x in (size, size**2, size * width, width, 1))])


def costs_by_step(plan, sizes, tokens):
    """For each step, the most that one of its batches has of each kind of cost."""
    found = np.zeros((plan.steps, 6))
    for step, rank in np.ndindex(plan.steps, plan.world_size):
        if len(rows := plan.rows(step, rank)):
            found[step] = np.maximum(
                found[step], costs(rows, plan.shape(step, rank), sizes, tokens)
            )
    return found


@given(problems(), st.integers(1, 3))
def test_no_batch_of_any_epoch_is_worse_than_the_first_few(problem, world_size):
    sizes, budget, options = problem
    planner = Planner(sizes, budget, **options | {"longest_first": True, "shuffle": True})
    epochs = [
        costs_by_step(planner.plan(e, world_size), sizes, options["tokens"]) for e in range(4)
    ]
    for each in epochs:
        assert each[0, 0] == each[:, 0].max() and each[:2, 1].max() == each[:, 1].max()
        assert (each[:7].max(axis=0) == np.concatenate(epochs).max(axis=0)).all()


@given(problems(), st.none() | st.floats(0.05, 20), st.integers(1, 3))
def test_the_worst_batches_bound_every_epoch(problem, weight, world_size):
    sizes, budget, options = problem
    parts, tokens = [len(sizes) // 3, len(sizes) - len(sizes) // 3], options["tokens"]
    mixing = {"corpus_sizes": parts, "weights": weight and [weight, 1], "shuffle": True}
    planner = Planner(sizes, budget, **options | mixing)
    worst = [costs(*batch, sizes, tokens) for batch in planner.worst_batches(sizes, tokens)]
    for epoch in range(4):
        found = costs_by_step(planner.plan(epoch, world_size), sizes, tokens)
        assert (found <= np.max(worst, axis=0)).all()


@pytest.mark.parametrize("archives", [None, np.arange(10_100) // 500])
def test_copies_stay_apart_at_little_cost(archives):
    sizes = np.concatenate(
        [np.sort(part) for part in np.array_split(spread(10_100), range(500, 10_100, 500))]
    )
    options = {"corpus_sizes": [10_000, 100], "weights": [4, 1], "archives": archives}
    planner = Planner(sizes, Budget(size=200), **options)
    before, plan = planner.first_version().plan(0), planner.plan(0)
    assert any(len(set(rows)) < len(rows) for rows in batches(before))
    assert all(len(set(rows)) == len(rows) for rows in batches(plan))
    assert plan.steps < 1.15 * before.steps and padding(plan, sizes) < 0.06


@pytest.mark.parametrize("temperature", [0.5, 1, 3, np.inf])
@pytest.mark.parametrize("weights", [None, [1, 2]])
@pytest.mark.parametrize("by_seconds", [False, True])
@pytest.mark.parametrize("by_value", [False, True])
def test_a_temperature_evens_out_shares(temperature, weights, by_seconds, by_value):
    sizes = np.append(spread(4000, 10, 30), spread(1000, 1, 5))
    corpus, values = np.repeat([0, 1], [4000, 1000]), np.arange(5000) % 10 // 7
    values[-300:] = 2
    amounts, groups = sizes if by_seconds else np.ones(5000), values if by_value else corpus
    shares = Shares(
        weights=weights,
        temperature=temperature,
        values=values if by_value else None,
        amounts=sizes if by_seconds else None,
    )
    plan = Planner(sizes, Budget(size=200), corpus_sizes=[4000, 1000], weights=shares).plan(0)
    rows = np.concatenate(list(plan))

    scale = np.array(weights) / np.bincount(corpus, amounts) if weights else np.ones(2)
    expected = np.bincount(groups, amounts * scale[corpus]) ** (1 / temperature)
    expected *= amounts.sum() / expected.sum()
    assert np.bincount(groups[rows], amounts[rows]) == pytest.approx(expected, rel=0.02, abs=3)


@pytest.mark.parametrize("by_seconds", [False, True])
def test_many_small_values_keep_their_corpus_to_its_weight(by_seconds):
    sizes, values = spread(800, 1, 5), np.append(np.arange(400) % 10, np.arange(10, 410))
    amounts = sizes if by_seconds else None
    shares = Shares(weights=[9, 1], temperature=1.001, values=values, amounts=amounts)
    planner = Planner(sizes, Budget(size=50), corpus_sizes=[400, 400], weights=shares)
    epochs = [np.concatenate(list(planner.plan(epoch))) for epoch in range(6)]
    for rows in epochs:
        gets = np.bincount(rows // 400, sizes[rows] if by_seconds else None)
        assert gets / gets.sum() == pytest.approx([0.9, 0.1], abs=0.003)
    assert len(np.unique(np.concatenate(epochs))) == 800


@pytest.mark.parametrize("temperature", [1e-3, 0.5, 3, np.inf])
def test_many_small_values_fill_an_epoch_and_get_their_shares_in_turn(temperature):
    values = np.arange(700).clip(max=499)
    shares = Shares(temperature=temperature, values=values)
    planner = Planner(spread(700, 1, 5), Budget(size=50), weights=shares)
    epochs = [np.concatenate(list(planner.plan(epoch))) for epoch in range(6)]
    assert all(abs(len(rows) - 700) <= 1 for rows in epochs)
    expected = (np.bincount(values) / 201) ** (1 / temperature)
    found = np.bincount(values[np.concatenate(epochs)], minlength=500) / 6
    expected *= 700 / expected.sum()
    assert found[:-1] == pytest.approx(expected[:-1], rel=0.15, abs=0.2)
    assert found[-1] == pytest.approx(expected[-1], abs=1)
