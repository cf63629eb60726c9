"""Images in prompts: their sizes, their places, and the embeddings that workers keep."""

import pytest

from tercet.core.protocol.errors import InvalidRequestError
from tests.core import scripted
from tests.core.scripted import IMAGE_TOKEN, make_info
from tests.core.simulation import Simulation, request

MARK = [IMAGE_TOKEN]
CELLS_OF_TWO = scripted.ANY_SIZE | {"image_shape": (1, 2, 2)}


def pixels(count, shade=0):
    return bytes([shade] * 4 * count)


@pytest.mark.parametrize(
    ("kind", "prompt", "images", "sizes", "cause"),
    [
        ({}, [1], [pixels(1)], [], "takes no images"),
        ({}, [1], [], [(1, 1)], "0 images and 1 image_sizes"),
        (scripted.IMAGE_CHAT, MARK * 10, [pixels(2)], [(1, 2)], "1 pixels high and 2 wide, but this model takes 1 by"),
        (scripted.IMAGE_CHAT, MARK * 4 + [1] + MARK, [pixels(1)], [], "only in runs of 5"),
        (scripted.WHOLE_IMAGES, MARK * 5, [pixels(1)], [], "cannot end with the image token"),
        (CELLS_OF_TWO, MARK, [pixels(6)], [(2, 3)], "multiples of 2 and 2"),
        (CELLS_OF_TWO, MARK * 10, [pixels(40)], [(4, 10)], "makes 10 tokens, and the limit is 9"),
        (CELLS_OF_TWO, MARK * 2, [pixels(4)], [(2, 4)], r"16 bytes, not \(1, 2, 4\)"),
        (CELLS_OF_TWO, MARK * 3, [pixels(8)], [(2, 4)], "stands 3 times in the prompt, but its 1 images take 2"),
        (CELLS_OF_TWO, [*MARK, 1, *MARK], [pixels(8)], [(2, 4)], "only in runs of 2"),
    ],
)
def test_bad_images_are_refused(kind, prompt, images, sizes, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        Simulation(make_info(**kind)).add(request(0, prompt, images=images, sizes=sizes))


def test_a_client_that_gives_no_sizes_sends_images_of_one_cell():
    heard = Simulation(make_info(**CELLS_OF_TWO)).run(request(0, MARK, images=[pixels(4)], max_tokens=1))
    assert len(heard[0].tokens[0]) == 1


def test_the_same_bytes_in_another_shape_are_another_image():
    simulation = Simulation(make_info(**scripted.ANY_SIZE))
    for key, size in enumerate([(2, 3), (3, 2), (2, 3)]):
        simulation.run(request(key, MARK * 6 + [1] * 3, images=[pixels(6)], sizes=[size], max_tokens=1))
    assert (simulation.cached, simulation.worker.encoder_runs) == ({0: 0, 1: 0, 2: 8}, 2)


def test_embeddings_are_bounded_in_tokens_and_the_least_recently_used_go(monkeypatch):
    monkeypatch.setattr("tercet.core.protocol.capacity.IMAGE_CACHE_TOKENS", 0)
    info = make_info(**scripted.ANY_SIZE, max_num_batched_tokens=3)  # so there is room for 12 tokens
    simulation, encoded = Simulation(info, enable_prefix_caching=False), []
    for key, width in enumerate([2, 3, 7, 2, 1, 7, 2, 3]):
        before = simulation.worker.encoder_runs
        simulation.run(request(key, MARK * width, images=[pixels(width)], sizes=[(1, width)], max_tokens=1))
        encoded += [width] * (simulation.worker.encoder_runs - before)
    assert encoded == [2, 3, 7, 1, 3]


def test_an_image_whose_tokens_see_each_other_is_computed_whole_beside_decoding():
    simulation = Simulation(make_info(**scripted.WHOLE_IMAGES, max_num_batched_tokens=4))
    simulation.run(
        request(0, [1], max_tokens=4, ignore_eos=True, temperature=0),
        request(1, [2, *MARK * 5, 3], images=[pixels(1)], max_tokens=1),
    )
    assert [step.counts for step in simulation.steps] == [[1, 1], [1, 5], [1, 1], [1]]
