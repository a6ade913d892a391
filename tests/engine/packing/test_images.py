import numpy as np
import pytest
import torch
import transformers

import tiny
from regraft.engine.errors import Unsupported
from regraft.engine.packing import images

IMAGE = 9


def test_images_are_equal_only_if_every_pixel_is():
    pixels = torch.ones(6, 3, 64, 64)
    pixels[[1, 4], 0, 0, 1] = pixels[[2, 5], 0, 0, 2] = 0
    assert images.first_equals(images.split({"pixel_values": pixels})) == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_screenshots_that_are_nearly_alike_are_each_compared_at_most_once(dtype, monkeypatch):
    pixels = torch.ones(40, 3, 64, 64, dtype=dtype)
    pixels[range(40), 0, 1, [*range(20)] * 2] = 0
    compared, equal, random_state = [], images._equal, torch.get_rng_state()
    monkeypatch.setattr(images, "_equal", lambda *pair: compared.append(pair) or equal(*pair))
    assert images.first_equals(images.split({"pixel_values": pixels})) == [*range(20)] * 2
    assert len(compared) == 20
    assert torch.equal(torch.get_rng_state(), random_state)


def test_an_equal_checksum_is_not_enough(monkeypatch):
    monkeypatch.setattr(images, "_checksums", lambda found: [0] * len(found))
    pixels = torch.tensor([1.0, 2.0, 1.0])[:, None, None, None]
    assert images.first_equals(images.split({"pixel_values": pixels})) == [0, 1, 0]


def test_the_same_patches_in_another_grid_are_another_image():
    grids = torch.tensor([[1, 2, 4], [1, 4, 2], [1, 2, 4]])
    found = images.split({"pixel_values": torch.ones(24, 5), "image_grid_thw": grids})
    assert images.first_equals(found) == [0, 1, 0]


@pytest.fixture(scope="module")
def model():
    made = tiny.model()
    made.config = transformers.LlavaConfig(text_config=made.config, image_token_index=IMAGE)
    made.get_decoder = lambda: made.model
    return made


def keyed(model, rows, shades, mask=None, **more):
    ids = torch.tensor([[int(token) for token in row] for row in rows])
    pixels = torch.tensor(shades, dtype=torch.float32)[:, None, None, None].expand(-1, 3, 2, 2)
    return images.prefix_keys(
        model, ids, ids != 0 if mask is None else mask, {"pixel_values": pixels, **more}
    )


def test_adjacent_images_are_told_apart_by_their_sizes(model):
    found = keyed(model, ["299993", "000233", "029934"], [5, 6, 5])
    keys = np.where(found.table >= images.FIRST_IMAGE_KEY, found.table - images.FIRST_IMAGE_KEY + 10, 0)
    assert keys.tolist() == [[0, 10, 11, 12, 13, 0], [0] * 6, [0, 0, 10, 11, 0, 0]]
    assert (len(found.images), found.has_adjacent) == (2, True)


@pytest.mark.parametrize(
    ("rows", "shades", "more", "reason"),
    [
        (["29993"], [5, 6], {}, "cannot be told apart"),
        (["29993", "22293"], [5, 6, 7, 8], {"image_sizes": torch.ones(4, 2)}, "cannot be told apart"),
        (["29939"], [5, 5], {}, "differ in their number of tokens"),
        (["2993"], [5], {"image_sizes": torch.ones(2, 2)}, "one entry for each image"),
        (["2993"], [5], {"image_sizes": [[2, 2]]}, "not given as tensors"),
        (["2993"], [5], {"token_type_ids": torch.tensor([[0, 1, 1, 1]])}, "mark other tokens"),
        (["2993"], [5], {"mask": torch.tensor([[0, 0, 1, 1]])}, "an image is masked"),
    ],
)
def test_tokens_and_images_that_do_not_match_are_refused(model, rows, shades, more, reason):
    with pytest.raises(Unsupported, match=reason):
        keyed(model, rows, shades, **more)
