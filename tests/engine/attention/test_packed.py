"""Each GPU form of packed attention against the CPU's loop."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from packaging.version import Version
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from engine.attention import flash_kernels, layouts
from regraft import RegraftError
from regraft.core import notices
from regraft.engine import cuda
from regraft.engine.attention import flex, padded, selector, varlen
from regraft.engine.packing.gather import Gather
from regraft.engine.packing.prefix_tree import Row, pack

windows = pytest.mark.parametrize("window", [None, 7])
reusing = pytest.mark.parametrize("reuses", [False, True])
FLASH_WINDOW_EXCESS = int(Version(transformers.__version__) < Version("4.56"))  # older ones show a key more


@pytest.fixture(autouse=True)
def without_the_loop(use_kernels):
    use_kernels(looped_attention=None)


@pytest.fixture
def has_flash(use_kernels):
    use_kernels(varlen_attention=cuda._flash_attention)


def assert_equals_loop(layout, backend, window, dtype=torch.float32):
    inputs = layouts.states(layout, dtype)
    reference = layouts.backend("eager", softcap=backend.options.get("softcap"))
    exact = [x.detach().float().requires_grad_() for x in inputs]
    wanted = layouts.results(layouts.looped(layout), reference, exact, window)
    tolerance = 1e-5 if dtype == torch.float32 else 0.05
    found = layouts.results(layouts.selected(layout), backend, inputs, window)
    torch.testing.assert_close(found, wanted, atol=tolerance, rtol=tolerance)


def said():
    return "\n".join(notices.notes["gpu"])


@windows
@reusing
@pytest.mark.parametrize("queries_per_call", [512, 5])
@pytest.mark.parametrize(("name", "options"), [("sdpa", {}), ("eager", {"softcap": 1.5})])
def test_padded_segments(name, options, queries_per_call, window, reuses, monkeypatch):
    monkeypatch.setattr(padded, "QUERIES_PER_CALL", queries_per_call)
    monkeypatch.setattr(padded.OneMask, "suits", lambda layout: False)
    for seed in range(3):
        layout = layouts.tree(seed, reuses=reuses)
        assert bool(len(layout.reused)) == reuses
        assert_equals_loop(layout, layouts.backend(name, **options), window)
    assert "padded segments" in said()


@windows
@reusing
def test_a_small_batch_is_one_masked_call(window, reuses):
    assert_equals_loop(layouts.tree(reuses=reuses), layouts.backend("sdpa"), window)
    assert "one masked call" in said()
    assert not padded.OneMask.suits(layouts.tree(longest=100))


def test_the_form_is_chosen_once_for_a_pass(monkeypatch):
    layout, choose = layouts.tree(), mock.Mock(wraps=selector.choose)
    monkeypatch.setattr(selector, "choose", choose)
    form = layouts.selected(layout)
    for window in (None, 7) * 3:
        form(layouts.backend("sdpa"), *layouts.states(layout), window)
    assert choose.call_count == 2


@windows
@reusing
@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize("members", [1, 3])
def test_the_models_own_flash_backend(members, softcap, window, reuses, monkeypatch):
    flash_kernels.install_flash_attn(monkeypatch)
    layout = layouts.tree(groups=members + 1, members=members, reuses=reuses)
    width = window and window - FLASH_WINDOW_EXCESS
    backend = layouts.backend("flash_attention_2", softcap=softcap, sliding_window=width)
    assert_equals_loop(layout, backend, window)
    assert said() == "variable-length flash_attention_2 passed its self-check"
    flash_kernels.calls.clear()
    layouts.selected(layout)(backend, *layouts.states(layout), window)
    assert flash_kernels.calls == {"varlen": 1}


@windows
@reusing
def test_a_flash_backend_with_another_causal_corner_gets_whole_rows(window, reuses, monkeypatch):
    flash_kernels.install_flash_attn(monkeypatch, top_left=True)
    backend = layouts.backend("flash_attention_2", sliding_window=window and window - FLASH_WINDOW_EXCESS)
    assert_equals_loop(layouts.tree(reuses=reuses), backend, window)
    assert "runs on padded rows, because variable-length flash_attention_2 failed" in said()


@windows
@reusing
def test_torchs_flash_operator(window, reuses, has_flash):
    flash_kernels.calls.clear()
    with flash_kernels.torch_flash():
        assert_equals_loop(layouts.tree(reuses=reuses), layouts.backend("sdpa"), window, torch.bfloat16)
    assert said() == "torch's variable-length flash attention passed its self-check"
    assert flash_kernels.calls == {"torch": 2}  # the self-check and the call


@pytest.mark.parametrize(
    ("fault", "message"),
    [({"widen": 1}, "error in its output"), ({"scale_gradient": 0.8}, "queries' gradient")],
)
def test_a_wrong_operator_steps_aside(fault, message, has_flash, caplog):
    with flash_kernels.torch_flash(**fault):
        assert_equals_loop(layouts.tree(), layouts.backend("sdpa"), 7, torch.bfloat16)
    assert "runs on padded segments" in caplog.text and message in caplog.text


def test_a_missing_operator_steps_aside_or_is_an_error_when_strict(has_flash, monkeypatch):
    arguments = layouts.tree(), layouts.backend("sdpa"), None, torch.bfloat16
    assert_equals_loop(*arguments)
    assert "failed its self-check: NotImplementedError" in said()
    monkeypatch.setenv("REGRAFT_STRICT", "1")
    with pytest.raises(RegraftError, match="failed its self-check"):
        assert_equals_loop(*arguments)


@pytest.mark.parametrize("reentrant", [False, True])
def test_first_use_inside_a_checkpoint_disturbs_nothing(reentrant, has_flash):
    layout, backend = layouts.tree(), layouts.backend("sdpa")
    inputs, form, random_state = layouts.states(layout), layouts.selected(layout), torch.get_rng_state()

    def layer(*states):
        return form(backend, *states, None).square()

    with flash_kernels.torch_flash(), torch.autocast("cpu", torch.bfloat16):
        checkpoint(layer, *inputs, use_reentrant=reentrant).sum().backward()
        wanted = torch.autograd.grad(layer(*inputs).sum(), inputs)
    torch.testing.assert_close([x.grad for x in inputs], wanted)
    assert "passed" in said() and torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("window", [None, 7, 300])
@reusing
@pytest.mark.parametrize("seed", range(3))
def test_block_mask_shows_each_token_its_own_row(seed, window, reuses):
    layout = layouts.tree(seed, longest=400, reuses=reuses)
    queries, keys = len(layout.tokens), layout.key_count
    wanted = np.zeros((keys, keys), bool)
    for path in layout.paths:
        behind = np.arange(len(path))[:, None] - np.arange(len(path))
        wanted[np.ix_(path, path)] = (behind >= 0) & (behind < (window or len(path)))
    mask = flex.block_mask(layout, window, torch.device("cpu"))

    def covered(counts, indices):
        chosen = indices[0, 0].argsort(1) < counts[0, 0, :, None]
        return chosen.repeat_interleave(flex.BLOCK, 0).repeat_interleave(flex.BLOCK, 1)

    partial, full = (
        covered(mask.kv_num_blocks, mask.kv_indices),
        covered(mask.full_kv_num_blocks, mask.full_kv_indices),
    )
    by_rule = mask.mask_mod(0, 0, torch.arange(partial.shape[0])[:, None], torch.arange(partial.shape[1]))
    found = (full | partial & by_rule)[:queries]
    assert np.array_equal(found[:, :keys], wanted[:queries]) and not found[:, keys:].any()
    assert not (partial & full).any() and mask.sparsity() > 50
    assert full.any() or window is not None


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts, self.largest = Counter(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.counts[operation] += 1
        self.largest = max([self.largest, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
        return result


def on_meta(form, layout):
    """A layer's operations and saved elements. The meta device has no values, so a host sync raises."""
    attend, saved = form(layout, torch.device("meta")), []
    backend = layouts.backend("eager" if form is padded.PaddedSegments else "sdpa")
    inputs = layouts.states(layout, torch.bfloat16, "meta")
    keeping = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    no_autocast = mock.patch.object(torch, "is_autocast_enabled", lambda *_: False)  # meta has none
    with no_autocast, Operations() as operations, keeping:
        attend(backend, *inputs, None).sum().backward()
    return operations, sum({id(x): x.numel() for x in saved}.values())


forms = pytest.mark.parametrize("form", [padded.PaddedSegments, varlen.TorchFlash])


@forms
def test_operations_do_not_grow_with_the_rows_and_none_is_a_host_sync(form, has_flash):
    few, many = (on_meta(form, layouts.tree(groups=groups, members=groups))[0].counts for groups in (3, 24))
    assert few == many


@forms
def test_memory_grows_with_the_tokens(form, has_flash):
    short, long = (layouts.tree(longest=2_000, stretch=stretch) for stretch in (1, 10))
    (few, few_saved), (many, many_saved) = on_meta(form, short), on_meta(form, long)
    assert many_saved < 20 * few_saved and many.largest < 20 * few.largest  # the square would be 100


@pytest.mark.parametrize(
    "lengths", [[512] + [24] * 63, [8192, 2000, 700, *[90] * 40, *[3] * 500]], ids=["two", "many"]
)
def test_short_documents_are_not_padded_to_a_long_one(lengths):
    layout = pack([Row(np.full(length, index)) for index, length in enumerate(lengths)])
    heads, longest = layouts.HEADS, max(lengths)
    assert on_meta(padded.PaddedSegments, layout)[0].largest <= 2 * heads * min(longest, 512) * longest
    assert len(padded.of_like_size(np.array(lengths), np.array(lengths))) <= 5


def test_documents_in_several_padded_batches_get_their_own_results():
    layout = pack(
        [Row(np.full(length, index)) for index, length in enumerate([9, 300, 5, 12, 280, *[7] * 9])]
    )
    attend, backend, inputs = (
        padded.PaddedSegments(layout, torch.device("cpu")),
        layouts.backend("eager"),
        layouts.states(layout),
    )
    assert len(attend._buckets) == 2
    found, wanted = (
        layouts.results(form, backend, inputs, None) for form in (attend, layouts.looped(layout))
    )
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_bags", [True, False])
def test_a_key_shared_by_many_rows_gets_all_their_gradients(has_bags, dtype, use_kernels):
    use_kernels(has_embedding_bag=has_bags)
    key = torch.ones(1, 1, 3, 1, dtype=dtype, requires_grad=True)
    (rows,) = Gather.of(np.ones((4096, 1), np.int64), None, 3, key.device)(key)
    rows.sum().backward()
    assert key.grad.flatten().tolist() == [0, 4096, 0]


@pytest.mark.parametrize("heads_first", [False, True])
def test_a_layer_takes_one_kernel_each_way_for_keys_for_values_and_for_flash(heads_first, as_gpu):
    layout, backend = layouts.tree(), layouts.backend("sdpa")
    inputs = [x.contiguous() if heads_first else x for x in layouts.states(layout, torch.bfloat16)]
    attend = varlen.TorchFlash(layout, torch.device("cpu"))
    upstream = torch.ones_like(attend(backend, *inputs, None))
    with Operations() as operations:
        torch.autograd.grad(attend(backend, *inputs, None), inputs, upstream)
    assert sum(count for operation, count in operations.counts.items() if not operation.is_view) == 6
