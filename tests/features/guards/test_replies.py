import pytest
from packaging.version import Version
from PIL import Image

from features.guards.conversations import RELEASE, converse, needs_tools, returning
from regraft.features.guards import replies

TEXT = [{"type": "text", "text": "A red "}, {"type": "text", "text": "door."}]
IMAGE, AUDIO = {"type": "image", "image": "door.png"}, {"type": "audio", "audio": "knock.wav"}
RECORD = {"type": "text", "text": "hi", "id": 7, "author": "bo"}


class Lazy:
    """A reply that cannot be looked into."""

    def model_dump(self):
        raise RuntimeError("not loaded")

    def __str__(self):
        return "lazy"


@needs_tools
@pytest.mark.parametrize(
    ("reply", "seen"),
    [(TEXT, "A red door."), *((data, str(data)) for data in ({"type": "door"}, RECORD, TEXT[0], Lazy()))],
)
def test_text_blocks_become_their_text_and_data_stays_stock(tmp_path, reply, seen):
    assert f"<tool_response>\n{seen}\n</tool_response>" in converse(tmp_path, tools=[returning(reply)])[1]


@needs_tools
@pytest.mark.parametrize("block", [IMAGE, AUDIO], ids=["image", "audio"])
def test_a_block_that_cannot_be_carried_is_refused(tmp_path, block):
    with pytest.raises(
        ValueError, match=f"tool look replied with a block of type {block['type']}.*Return text"
    ):
        converse(tmp_path, tools=[returning([*TEXT, block])])


@needs_tools
def test_a_last_reply_that_the_model_never_sees_is_not_refused(tmp_path):
    too_long = [{"type": "text", "text": "x" * 5000}, IMAGE]
    assert len(converse(tmp_path, tools=[returning(too_long)])) == 1


@needs_tools
@pytest.mark.skipif(Version("0.29") > RELEASE, reason="environments came with TRL 0.29.0")
def test_an_environments_first_reply(tmp_path):
    def environment(observation):
        class Room:
            def reset(self, **_):
                return observation

            def look(self, at: str):
                """Look.

                Args:
                    at: What to look at.
                """
                return TEXT

        return Room

    first, second = converse(tmp_path, environment_factory=environment(TEXT))
    assert "Go.A red door.<|im_end|>" in first
    assert "<tool_response>\nA red door.\n" in second
    with pytest.raises(ValueError, match="environment's reset replied with a block of type image"):
        converse(tmp_path, environment_factory=environment([*TEXT, IMAGE]))


def test_a_model_that_reads_images_gets_them_but_no_audio():
    assert replies.carried([*TEXT, IMAGE], "It", obstacle=None) == [*TEXT, IMAGE]
    for unfit in (
        AUDIO,
        {"type": "image_url", "image_url": {}},
        {"type": "image", "data": "AA"},
        {"type": "pdf"},
    ):
        with pytest.raises(ValueError, match=f"block of type {unfit['type']},"):
            replies.refuse_incomplete(replies.carried([*TEXT, IMAGE, unfit], "It", obstacle=None))


def test_a_bare_image_is_a_block():
    image = Image.new("RGB", (1, 1))
    assert replies.carried(image, "It", obstacle=None) == [{"type": "image", "image": image}]
    with pytest.raises(ValueError, match="reads only text"):
        replies.refuse_incomplete(replies.carried(["See:", image], "It", "this model reads only text"))


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        ([{"type": "file", "file": {"file_data": "AA"}}], "file"),
        ({"type": "resource", "resource": {"blob": "AA"}}, "resource"),
        ([{**AUDIO, "sampling_rate": 16000}], "audio"),
        ({"content": [*TEXT, AUDIO], "isError": False}, "audio"),
        ({"step": 1, "seen": [Image.new("RGB", (1, 1))]}, "image"),
    ],
)
def test_attachments_and_media_inside_data_are_refused(reply, kind):
    assert not replies.is_plain(reply)
    with pytest.raises(ValueError, match=f"block of type {kind},"):
        replies.refuse_incomplete(replies.carried(reply, "It", obstacle=None))


@pytest.mark.parametrize(
    "data",
    [
        {"hits": [{"type": "video", "url": "a"}]},
        {"content": "text"},
        "text",
        3,
        None,
        [],
        [1, 2],
        [{"type": "file", "name": "a"}],
        {"type": []},
        RECORD,
        [RECORD, RECORD],
        [*TEXT, RECORD],
        {"type": "text", "text": "hi", "annotations": ["urgent"]},
        {"type": "video"},
        {"type": "image", "url": "a.png", "title": "A door"},
        [{"type": "audio", "id": 3, "seconds": 20}],
        {"type": "file", "path": "a.txt", "size": 3},
        {"content": {"type": "video", "video": "abc", "views": 9}},
    ],
)
def test_plain_data_is_not_taken_for_blocks(data):
    assert replies.is_plain(data) and replies.carried(data, "It", "no images") is data


def test_the_empty_fields_of_a_client_librarys_blocks_are_no_data():
    assert replies.carried([{**TEXT[0], "annotations": None, "meta": None}], "It", None) == "A red "
