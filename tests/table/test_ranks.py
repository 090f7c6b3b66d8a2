"""What tables do on several ranks beyond training: the cases are in `rank_cases.py`."""

import pytest

from tests.distributed.cases import assert_passes
from tests.table import rank_cases

CASES = [
    rank_cases.copies_stay_equal_with_several_lookups_and_updates_in_a_run,
    rank_cases.a_lookup_that_fails_leaves_the_copies_equal_and_usable,
    rank_cases.skewed_owners_are_reported_and_hashed_ids_are_not,
    rank_cases.one_ranks_suspect_time_counts_as_the_others,
    rank_cases.a_shard_that_cannot_heal_its_stored_clock_does_not_empty_the_others,
    rank_cases.weights_are_on_their_owners,
    rank_cases.describe_and_top_cover_all_shards_and_reads_count_once,
    rank_cases.top_k_sample_and_uncounted_lookups_cover_all_shards,
    rank_cases.tiers_and_bfloat16_give_the_numbers_of_one_flat_table,
    rank_cases.accumulated_runs_take_one_step_on_the_mean_of_all_ranks,
    rank_cases.a_save_between_accumulated_runs_resumes_exactly_with_other_shards,
]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_on_two_ranks(case):
    assert_passes(case, 2, CASES)
