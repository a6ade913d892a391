"""What tools and environments say to the model: carried whole, or refused."""

from typing import Any

from regraft.features.bookkeeping import refusal

PATCH = "guards-replies"
Block = dict[str, Any]  # one part of a message, as a chat template reads it

_MEDIA = {
    *("image", "image_url", "input_image"),
    *("audio", "audio_url", "input_audio"),
    *("video", "video_url", "input_video"),
    *("file", "input_file", "document", "resource", "resource_link"),
}
# Plain records have these types too. A block has a payload, and no field that is foreign to blocks.
_PAYLOADS = _MEDIA | {"url", "uri", "path", "source", "data", "base64", "file_data", "file_id", "file_url"}
_DETAILS = {"type", "detail", "format", "filename", "mimeType", "mime_type", "media_type", "cache_control"}
_OPTIONAL = {"annotations", "citations", "logprobs", "meta", "_meta"}  # client libraries add these, empty
_TEXT = {"text", "input_text", "output_text"}
_BURIED = "it lies inside other data, and TRL carries only a list of blocks"
_DEPTH = 6  # to which data is searched; it may hold itself


class Incomplete(str):
    """The text of a reply whose other blocks cannot be carried. An error once the model would read it."""

    problem: str


def blocks_of(reply: object) -> list[Block] | None:
    """A reply's content blocks, or None if it is plain data."""
    is_list = isinstance(reply, list | tuple)
    parts = list(reply) if isinstance(reply, list | tuple) else [reply]
    blocks = [_as_block(part) for part in parts]
    texts = [block for block in blocks if block and _is_text(block)]
    is_text = texts and all(_fields(block) <= {"type", "text", "cache_control"} for block in texts)
    if not is_text and not any(_is_media(block, is_list) for block in blocks if block):
        return None
    return [block or {"type": "text", "text": str(part)} for block, part in zip(blocks, parts, strict=True)]


def is_plain(reply: object) -> bool:
    """Whether a tool's reply loses nothing in stock TRL. Outside a list, a text block is printed whole."""
    blocks = blocks_of(reply)
    if blocks and not isinstance(reply, list | tuple) and _is_text(blocks[0]):
        return True
    return blocks is None and _buried_media(reply) is None


def carried(reply: object, source: str, obstacle: str | None) -> object:
    """The reply as text, or as blocks if it has images. `obstacle` says why images cannot be carried."""
    blocks = blocks_of(reply)
    if blocks is None:
        kind = _buried_media(reply)
        return reply if kind is None else _incomplete(str(reply), source, kind, obstacle or _BURIED)
    text = "".join(block["text"] for block in blocks if _is_text(block))
    others = [block for block in blocks if not _is_text(block)]
    if not others:
        return text
    unfit = [block["type"] for block in others if block["type"] != "image" or "image" not in block]
    if not unfit and obstacle is None:
        return [{**block, "type": "text"} if _is_text(block) else block for block in blocks]
    cause = obstacle if not unfit else "TRL carries only text, and images as {'type': 'image', 'image': ...}"
    kinds = ", ".join(sorted({block["type"] for block in others} if obstacle else set(unfit)))
    return _incomplete(text, source, kinds, cause)


def refuse_incomplete(content: object) -> None:
    if isinstance(content, Incomplete):
        raise refusal(content.problem)


def _incomplete(text: str, source: str, kinds: str, cause: str | None) -> Incomplete:
    incomplete = Incomplete(text)
    incomplete.problem = (
        f"{source} replied with a block of type {kinds}, which would not reach the model: {cause}. "
        f"Return text that describes it instead, or set REGRAFT_DISABLE={PATCH} to go on without it."
    )
    return incomplete


def _buried_media(data: object, depth: int = _DEPTH) -> str | None:
    """The type of an image object anywhere in the data, or of media in the `content` of a message."""
    if _is_image(data):
        return "image"
    data = _dumped(data)
    if isinstance(data, dict):
        for block in blocks_of(data.get("content")) or ():
            if _is_media(block, is_in_list=True):
                return str(block["type"])
        data = list(data.values())
    if not isinstance(data, list | tuple) or depth == 0:
        return None
    return next(filter(None, (_buried_media(part, depth - 1) for part in data)), None)


def _as_block(part: object) -> Block | None:
    if _is_image(part):
        return {"type": "image", "image": part}
    part = _dumped(part)
    return part if isinstance(part, dict) and isinstance(part.get("type"), str) else None


def _dumped(value: object) -> object:
    """The MCP and OpenAI clients return pydantic models."""
    return value.model_dump() if hasattr(value, "model_dump") else value


def _is_image(value: object) -> bool:
    return any((kind.__module__, kind.__name__) == ("PIL.Image", "Image") for kind in type(value).__mro__)


def _fields(block: Block) -> set[str]:
    return {name for name, value in block.items() if name not in _OPTIONAL or value}


def _is_media(block: Block, is_in_list: bool) -> bool:
    """In a list, chat templates read `{"type": "audio", "audio": ...}` as a block whatever else it holds."""
    kind, fields = block["type"], _fields(block)
    if kind not in _MEDIA:
        return False
    return (is_in_list and kind in fields) or (bool(fields & _PAYLOADS) and fields <= _PAYLOADS | _DETAILS)


def _is_text(block: Block) -> bool:
    return block["type"] in _TEXT and isinstance(block.get("text"), str)
