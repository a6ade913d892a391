"""A later turn of an episode: its rows go on from the KV cache's, and only their new tokens are computed."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.engine.attention.dispatch import Backend, carrier_mask
from regraft.engine.attention.packed import PackedAttention, PrefixCache
from regraft.engine.device import upload, upload_all
from regraft.engine.generation.decode import DecodeLoop
from regraft.engine.generation.kv_cache import KVCache, States
from regraft.engine.generation.prefill import Prompts, Runner
from regraft.engine.generation.step import DecodeStep
from regraft.engine.packing import images
from regraft.engine.packing.prefix_tree import CachedPrefix, Layout, Row, Segment, common_length, pack
from regraft.engine.scoring.forward import plain_options

_DEPTHS = 2**32  # a cached token's slot is its row's name times this, plus its depth in the row


class Transcripts(NamedTuple):
    """The tokens that the rows of the last turn have in the cache."""

    by_name: dict[int, np.ndarray]
    keys: images.PrefixKeys  # by which their images are numbered

    @classmethod
    def of(cls, cache: KVCache, names: np.ndarray, prompts: Prompts, result: Tensor) -> "Transcripts":
        sampled = result[:, prompts.ids.shape[1] :].cpu().numpy()
        lengths = (cache.prompt_lengths + cache.lengths)[cache.places_of(names)]
        rows = zip(names.tolist(), prompts.texts(), sampled, lengths, strict=True)
        return cls(
            {name: np.concatenate([text, new])[:length] for name, text, new, length in rows}, prompts.keys
        )

    def renumbered(self, keys: images.PrefixKeys) -> dict[int, np.ndarray]:
        """With the prefix keys that their images have in another batch, and negative ones if it has none."""
        if not self.keys.images:
            return self.by_name
        firsts = images.first_equals([*keys.images, *self.keys.images])[len(keys.images) :]
        starts = np.array(
            [keys.starts[n] if n < len(keys.images) else -images.FIRST_IMAGE_KEY for n in firsts]
        )
        changes = np.append(starts - self.keys.starts[:-1], 0)  # the last is for text
        return {name: text + changes[self.keys.image_of(text)] for name, text in self.by_name.items()}


@dataclass
class Turn:
    """How a call's rows go on from the cache's."""

    names: np.ndarray  # [rows]: in the cache
    kept: np.ndarray  # [rows]: how many of a row's tokens the cache has
    texts: list[np.ndarray]
    layout: Layout | None  # of the other tokens, unless recurrent layers need them as rows

    @property
    def added(self) -> np.ndarray:
        return np.array([len(text) for text in self.texts]) - self.kept

    @property
    def shows_images(self) -> bool:
        """Whether the tokens to compute have any."""
        rest = (text[kept:] for text, kept in zip(self.texts, self.kept, strict=True))
        tokens = self.layout.tokens if self.layout else np.concatenate(list(rest))
        return bool((tokens >= images.FIRST_IMAGE_KEY).any())


def match(step: DecodeStep, transcripts: Transcripts, prompts: Prompts) -> Turn | None:
    """None unless each row begins with the exact tokens of a cached row of its own."""
    cache, texts, held = step.cache, prompts.texts(), transcripts.renumbered(prompts.keys)
    prompt_lengths = dict(zip(cache.names.tolist(), cache.prompt_lengths.tolist(), strict=True))
    by_prompt = defaultdict(list)
    for name, text in held.items():
        by_prompt[text[: prompt_lengths[name]].tobytes()].append(name)
    can_rewind, pairs = not (step.recurrent or cache.has_wrapped), []
    for row, text in enumerate(texts):
        for length in {n for n in prompt_lengths.values() if n < len(text)}:
            for name in by_prompt.get(text[:length].tobytes(), ()):
                common = common_length(text[:-1], held[name])  # the last token's logits are wanted
                if can_rewind or common == len(held[name]):
                    pairs.append((common, row, name))
    names, kept, taken = np.full(len(texts), -1), np.zeros(len(texts), np.int64), set()
    for common, row, name in sorted(pairs, reverse=True):
        if names[row] < 0 and name not in taken:
            names[row], kept[row] = name, common
            taken.add(name)
    if not kept.all():
        return None
    if step.recurrent:
        return Turn(names, kept, texts, None)
    # A shared token is read from the last row that has it. The shortest has pushed the least out of a window.
    cached = [
        CachedPrefix(Row(texts[row][: kept[row]]), names[row] * _DEPTHS + np.arange(kept[row]))
        for row in np.argsort(-kept)
    ]
    layout = pack([Row(text, 0, np.array([len(text) - 1])) for text in texts], cached)
    is_computed = all(
        (path[n:] < len(layout.tokens)).all() for path, n in zip(layout.paths, kept, strict=True)
    )
    return Turn(names, kept, texts, layout) if is_computed else None


def rewind(cache: KVCache, turn: Turn) -> None:
    """Forget the tokens that the new rows do not have."""
    places = cache.places_of(turn.names)
    cache.lengths[places] = turn.kept - cache.prompt_lengths[places]


def extend(runner: Runner, loop: DecodeLoop, turn: Turn, prompts: Prompts) -> Tensor:
    """Compute the new tokens into the cache. Returns the next token's logits, [rows, 1, vocabulary]."""
    if turn.layout is None:
        loop.counts["computed tokens"] += int(turn.added.sum())
        return _as_rows(runner, loop.step, turn, prompts)
    step, device, layers = loop.step, prompts.ids.device, list[States]()
    layout, reuse = _reading(step.cache, turn.layout, device)
    new = [path[kept:] for path, kept in zip(layout.paths, turn.kept, strict=True)]
    loop.counts["computed tokens"] += len(layout.tokens)
    with runner.packed(layout, prompts, layers, reuse) as inputs:
        if runner.plan.media and runner.plan.media.has_mrope:  # an image moves the positions after it
            lasts, depths = upload_all(device, layout.outputs, layout.positions[layout.outputs])
            if not step.set_shifts(turn.names, (inputs["position_ids"][-1, 0, lasts] - depths)[:, None]):
                loop.graphs.drop_graph()
        elif step.shifts is not None:
            owners = np.zeros(layout.key_count, np.int64)
            owners[np.concatenate(layout.paths)] = turn.names.repeat([len(path) for path in layout.paths])
            index = upload(owners[: len(layout.tokens)], device)
            inputs["position_ids"] = inputs["position_ids"] + step.shifts.index_select(-2, index).mT
        logits = runner.logits(inputs, layout.outputs)
    step.cache.append(step.cache.places_of(turn.names), new, layers)
    return logits.transpose(0, 1)


class _Reuse(PrefixCache):
    """Gathers one layer at a time, so that the history is never held twice."""

    read: Callable[[int], tuple[Tensor, Tensor]]

    def layer(self, number: int) -> tuple[Tensor, Tensor]:
        return self.read(number)


def _reading(cache: KVCache, layout: Layout, device: torch.device) -> tuple[Layout, PrefixCache]:
    """The layout with its reused tokens numbered as the returned cache has them."""
    names, depths = np.divmod(layout.reused, _DEPTHS)
    rows = cache.places_of(names)
    order = np.argsort(depths >= cache.prompt_lengths[rows], kind="stable")
    reuse = _Reuse([], torch.empty(0, device=device))
    reuse.read = cache.reader(rows[order], depths[order])
    return replace(layout, reused=order.argsort()), reuse


def _as_rows(runner: Runner, step: DecodeStep, turn: Turn, prompts: Prompts) -> Tensor:
    """For recurrent layers, whose states would take in any padding."""
    cache, recurrent, done, logits = step.cache, step.recurrent, turn.kept.copy(), dict[int, Tensor]()
    assert recurrent is not None
    for rows, count in _without_padding(turn.added):
        names, layers = turn.names[rows], list[States]()
        depths = done[rows, None] + np.arange(count)
        tokens = np.stack([turn.texts[row][own] for row, own in zip(rows, depths, strict=True)])
        ids, positions = upload_all(prompts.ids.device, tokens, depths)
        inputs = plain_options(runner.model) | recurrent.inputs(positions) | {"input_ids": ids}
        inputs |= {name: torch.zeros_like(ids) for name in prompts.token_types}
        if cache.layers:
            attend = runner.keeping(_attention(runner, cache, names, tokens, depths, ids.device), layers)
            shifts = step.shifts_of(names)
            inputs["position_ids"] = positions if shifts is None else positions + shifts
            inputs["attention_mask"] = carrier_mask(runner.model, attend, count, ids.device)
        recurrent.load(names)
        logits |= zip(rows.tolist(), runner.logits(inputs, np.array([count - 1])), strict=True)
        recurrent.park(np.arange(len(rows)), names)
        new = list(np.arange(tokens.size).reshape(tokens.shape))
        cache.append(cache.places_of(names), new, [[_end_to_end(x) for x in states] for states in layers])
        done[rows] += count
    recurrent.unpark(np.where(cache.is_live, cache.names, turn.names[0])[: cache.rows])
    return torch.stack([logits[row] for row in range(len(done))])


def _without_padding(counts: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
    """The rows and the length of each of a few passes that give each row its count of tokens."""
    distinct = np.unique(counts)
    steps = zip(distinct, np.diff(distinct, prepend=0).tolist(), strict=True)
    stairs = [(counts >= level, step) for level, step in steps]
    bits = [(counts & 2**n > 0, 2**n) for n in reversed(range(int(distinct[-1]).bit_length()))]
    for takes_part, count in min(stairs, [one for one in bits if one[0].any()], key=len):
        yield np.flatnonzero(takes_part), count


def _attention(
    runner: Runner,
    cache: KVCache,
    names: np.ndarray,
    tokens: np.ndarray,
    depths: np.ndarray,
    device: torch.device,
) -> Callable[..., Tensor]:
    """A handler for [rows, count] `tokens`, which packs them end to end behind their rows' cached ones."""
    count, before, segments = tokens.shape[1], depths[:, 0], []
    for number, (length, end) in enumerate(zip(before.tolist(), before.cumsum().tolist(), strict=True)):
        own = number * count, (number + 1) * count
        segments.append(history := Segment(end - length, end, None, True, *own))
        segments.append(Segment(*own, history, False, *own))
    slots = np.concatenate([name * _DEPTHS + np.arange(n) for name, n in zip(names, before, strict=True)])
    rows = [Row(np.pad(own, (length, 0))) for own, length in zip(tokens, before, strict=True)]
    layout, reuse = _reading(
        cache, Layout(tokens.ravel(), depths.ravel(), segments, segments[1::2], rows, slots), device
    )
    packed = PackedAttention(layout, runner.plan.window_of, reuse)

    def attend(backend: Backend, *qkv: Tensor) -> Tensor:
        return packed(backend, *map(_end_to_end, qkv))[0].unflatten(0, tokens.shape)

    return attend


def _end_to_end(states: Tensor) -> Tensor:
    """[rows, heads, tokens, size] as [1, heads, all tokens, size]."""
    return states.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None]
