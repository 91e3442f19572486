"""Random crops and flips of the pictures that are trained on."""

from dataclasses import replace

import numpy as np
import pytest
import small_data
from PIL import Image

import holdall as ha
from holdall.data.batches import Batches
from holdall.jobs import training_loop

pytestmark = pytest.mark.usefixtures("quick_collections")

PLAIN = {"do_normalize": False, "do_rescale": False}


def ramp(path, size=(240, 120), **settings):
    """A picture whose red and green tell each pixel's place, from 0 to 255."""
    across, down = np.meshgrid(*(np.linspace(0, 255, side) for side in size))
    small_data.write_picture(path)
    Image.fromarray(np.dstack([across, down, 0 * down]).round().astype(np.uint8)).save(path, **settings)


@pytest.mark.parametrize(("steps", "seen"), [({"size": 32}, (1, 1)), ({"size": 32, "crop_pct": 0.8}, (0.4, 0.8))])
@pytest.mark.parametrize("is_turned", [False, True])
def test_a_crop_is_half_to_all_of_the_usual_view_anywhere_in_the_upright_picture(pictures, steps, seen, is_turned):
    exif = Image.Exif()
    exif[0x0112] = 5 if is_turned else 1  # Swaps the axes.
    for name in ("red", "blue"):
        ramp(f"photos/{name}/a.png", (120, 240) if is_turned else (240, 120), exif=exif)
    examples = pictures("photos", small_data.image_model("m", **steps, **PLAIN))
    crops = np.concatenate([examples.augmented([0], str(seed))["pixel_values"] for seed in range(100)]) / 255
    across, down = crops[:, int(is_turned), 0], crops[:, int(not is_turned), :, 0]
    widths, heights = ((each[:, -1] - each[:, 0]) * 32 / 31 for each in (across, down))
    np.testing.assert_allclose(abs(widths) / seen[0], heights / seen[1], atol=0.03)
    areas = abs(widths) * heights / np.prod(seen)
    assert 0.47 < areas.min() < 0.55 and 0.95 < areas.max() < 1.04 and 35 < (widths < 0).sum() < 65
    assert across.min() < 0.03 and across.max() > 0.97


def test_a_picture_changes_with_the_epoch_and_the_seed_and_not_with_its_batch(pictures):
    for name in ("red/a", "red/b", "blue/a", "blue/b"):
        ramp(f"photos/{name}.png")
    batches = Batches(pictures("photos").split(0.25)[0], 3, augment_seed=0)
    first = batches.read(0)["pixel_values"]
    assert len({each.tobytes() for each in first}) == 3
    np.testing.assert_array_equal(replace(batches, size=1).read(2)["pixel_values"][0], first[2])
    np.testing.assert_array_equal(batches.share(1, 2).read(0)["pixel_values"][0], first[1])
    for other in (batches.read(1), replace(batches, augment_seed=1).read(0)):
        assert not np.array_equal(other["pixel_values"], first)


def test_only_training_is_augmented_and_it_resumes_as_it_began(monkeypatch):
    model = small_data.image_model("m")
    for name in ("red/a", "red/b", "blue/a"):
        ramp(f"photos/{name}.png")

    def tuned(steps=4, **settings):
        return ha.finetune(model, "photos", steps=steps, batch_size=2, lr=0.1, eval="photos", **settings)

    whole, plain = tuned(), tuned(no_augment=True)
    assert whole.losses[0] != plain.losses[0] and whole.evaluations[0] == plain.evaluations[0]
    assert tuned(1, checkpoint="c").losses + tuned(checkpoint="c", budget="min").losses == whole.losses
    with monkeypatch.context() as patch:  # A checkpoint of the first release has no such setting.
        patch.setattr(training_loop, "_ADJUSTABLE", [each for each in training_loop._ADJUSTABLE if each != "augment"])
        first = tuned(1, checkpoint="old", augment=False).losses
    assert first + tuned(2, checkpoint="old").losses + tuned(checkpoint="old").losses == plain.losses
