from support.machine import needs_torch
from support.ranks import run_on_ranks
from support.sharded import sharded_steps_equal_whole_ones


@needs_torch(2, 5)
def test_sharded_parameters_step_and_clip_like_whole_ones():
    run_on_ranks(sharded_steps_equal_whole_ones, 2)
