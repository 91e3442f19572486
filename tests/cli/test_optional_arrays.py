"""Arrays that hold positions, or lack a mask, as Transformers allows."""

import numpy as np
import pytest
from small_families import saved, tensors, tokens

import holdall as ha

IDS, COUNTED = tokens(4, 6), np.tile(np.arange(6), (4, 1))


def test_positions_that_the_model_counts_itself_are_taken_and_others_refused():
    module, mask = saved("llama", "llama"), np.arange(4)[:, None] <= COUNTED
    plain = {"input_ids": IDS, "position_ids": COUNTED}
    assert ha.finetune("llama", plain, steps=1).losses == pytest.approx(
        [module(**tensors(plain | {"labels": IDS})).loss.item()]
    )
    padded = {"input_ids": IDS, "attention_mask": mask}
    assert ha.evaluate("llama", padded | {"position_ids": mask.cumsum(1) - 1}) == ha.evaluate("llama", padded)
    with pytest.raises(ha.InputError, match=r"in example 0 of .*; give each text a row of its own"):
        ha.finetune("llama", {"input_ids": IDS, "position_ids": COUNTED % 3})


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_new_head_trains_without_a_mask_as_with_one_of_ones(family):
    saved("model", family)
    bare = {"input_ids": IDS, "labels": np.arange(4) % 2}
    without, masked = (
        ha.finetune("model", x, classes=2, steps=2) for x in (bare, bare | {"attention_mask": IDS * 0 + 1})
    )
    assert without.losses == masked.losses
    assert ha.evaluate(without.model, bare)["scored_labels"] == 4
