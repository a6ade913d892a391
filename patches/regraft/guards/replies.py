"""What tools and environments say to the model: carried whole, or refused."""

from typing import Any

_MEDIA = {
    *("image", "image_url", "input_image"),
    *("audio", "audio_url", "input_audio"),
    *("video", "video_url", "input_video"),
}
_TEXT = {"text", "input_text", "output_text"}


class Incomplete(str):
    """The text of a reply whose other blocks cannot be carried. An error once the model would read it."""

    problem: str


def blocks_of(reply: Any) -> list[dict[str, Any]] | None:
    """A reply's content blocks, or None if it is plain data."""
    parts = list(reply) if isinstance(reply, list | tuple) else [reply]
    blocks = [_as_block(part) for part in parts]
    has_content = any(block["type"] in _MEDIA or _is_text(block) for block in blocks if block)
    if not has_content:
        return None
    return [block or {"type": "text", "text": str(part)} for block, part in zip(blocks, parts, strict=True)]


def carried(reply: Any, source: str, obstacle: str | None) -> Any:
    """The reply as text, or as blocks if it has images. `obstacle` says why images cannot be carried."""
    blocks = blocks_of(reply)
    if blocks is None:
        return reply
    text = "".join(block["text"] for block in blocks if _is_text(block))
    others = [block for block in blocks if not _is_text(block)]
    if not others:
        return text
    unfit = [block["type"] for block in others if block["type"] != "image" or "image" not in block]
    if not unfit and obstacle is None:
        return [{**block, "type": "text"} if _is_text(block) else block for block in blocks]
    cause = obstacle if not unfit else "TRL carries only text, and images as {'type': 'image', 'image': ...}"
    kinds = ", ".join(sorted({block["type"] for block in others} if obstacle else set(unfit)))
    incomplete = Incomplete(text)
    incomplete.problem = (
        f"{source} replied with a block of type {kinds}, which would not reach the model: {cause}. "
        "Return text that describes it instead."
    )
    return incomplete


def refuse_incomplete(content: Any) -> None:
    if isinstance(content, Incomplete):
        raise ValueError(content.problem)


def _as_block(part: Any) -> dict[str, Any] | None:
    if any(kind.__module__ == "PIL.Image" for kind in type(part).__mro__):
        return {"type": "image", "image": part}
    if hasattr(part, "model_dump"):  # as the MCP and OpenAI clients return them
        part = part.model_dump()
    return part if isinstance(part, dict) and isinstance(part.get("type"), str) else None


def _is_text(block: dict[str, Any]) -> bool:
    return block["type"] in _TEXT and isinstance(block.get("text"), str)
