"""Each of CUDA's rules fires on the simulated device, and stays quiet where CUDA does."""

import contextlib
import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional

pytestmark = pytest.mark.gpu(gpus=2, memory="64MiB")


def ones(*shape, device="cuda", **options):
    return torch.ones(shape or (4,), device=device, **options)


def index(*values):
    return torch.tensor(values, device="cuda")


MIXED = {
    "sum": lambda x, other: x + other,
    "matmul": lambda x, other: x @ other,
    "cat": lambda x, other: torch.cat([x, other]),
    "out": lambda x, other: torch.neg(x, out=other),
    "gather": lambda x, other: x.gather(0, other.long()),
    "index": lambda x, other: other[x.long()],
    "foreach": lambda x, other: torch._foreach_add([x], [other]),
}


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
@pytest.mark.parametrize("name", MIXED)
def test_mixed_devices_are_refused(name, other):
    MIXED[name](ones(), ones())
    with pytest.raises(RuntimeError, match="same device"):
        MIXED[name](ones(), ones(device=other))


def test_a_number_and_an_index_may_be_on_the_host_but_not_on_another_gpu():
    assert (ones() * torch.tensor(3.0))[torch.tensor([0])].tolist() == [3]
    with pytest.raises(RuntimeError, match="same device"):
        ones() * torch.tensor(3.0, device="cuda:1")


def test_gradients_cross_between_gpus():
    leaf = ones(requires_grad=True)
    (leaf.to("cuda:1") * 3).sum().backward()
    assert leaf.grad.device == torch.device("cuda:0") and leaf.grad.tolist() == [3] * 4


def test_the_current_device_places_new_tensors():
    with torch.cuda.device(1):
        assert ones().device.index == 1
    assert ones().device.index == 0
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        ones(device="cuda:2")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_empty_is_full_of_nan(dtype):
    assert torch.empty(5, dtype=dtype, device="cuda").isnan().all()
    assert ones(2, dtype=dtype).resize_(4).isnan().tolist() == [False, False, True, True]


OUT_OF_RANGE = {
    "index": lambda i: ones()[i],
    "index_put": lambda i: ones().index_put_((i,), ones(1)),
    "index_select": lambda i: ones().index_select(0, i),
    "index_copy": lambda i: ones().index_copy_(0, i, ones(1)),
    "index_add": lambda i: ones().index_add_(0, i, ones(1)),
    "index_fill": lambda i: ones().index_fill_(0, i, 0),
    "gather": lambda i: ones().gather(0, i),
    "scatter": lambda i: ones().scatter(0, i, 0.0),
    "take": lambda i: ones().take(i),
    "embedding": lambda i: functional.embedding(i, ones(4, 2)),
    "one_hot": lambda i: functional.one_hot(i, 4),
    "cross_entropy": lambda i: functional.cross_entropy(ones(1, 4), i),
    "multinomial": lambda i: torch.multinomial((4 - i).log().expand(2), 1),
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_an_index_out_of_range_is_fatal(name, simulator, capfd):
    OUT_OF_RANGE[name](index(2))
    earlier = ones(device="cuda:1")
    with contextlib.suppress(Exception):
        OUT_OF_RANGE[name](index(4))
    for use in (ones, earlier.sum, earlier.cpu, torch.cuda.synchronize):
        with pytest.raises(RuntimeError, match="device-side assert"):
            use()
    assert "device-side assert" in capfd.readouterr().err


@pytest.mark.parametrize(
    "mistake",
    [lambda: ones()[4], lambda: ones().gather(3, index(0)), lambda: ones().topk(5), lambda: ones() + ones(3)],
)
def test_an_error_that_the_host_sees_is_not_fatal(mistake):
    with pytest.raises((IndexError, RuntimeError)):
        mistake()
    assert ones().sum() == 4


SYNCS = {
    "item": lambda x: x.sum().item(),
    "tolist": lambda x: x.tolist(),
    "upload": lambda x: torch.ones(2).to(x.device),
    "mask": lambda x: x[x > 0],
    "list index": lambda x: x[[0, 1]],
    "a number at an index": lambda x: x.__setitem__(x.long(), 1.0),
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "repeat_interleave": lambda x: x.repeat_interleave(x.long()),
    "stream": lambda x: torch.cuda.current_stream().synchronize(),
}
NO_SYNCS = {
    "arithmetic": lambda x: (x * 2).softmax(0).argmax(),
    "pinned upload": lambda x: torch.ones(2).pin_memory().to(x.device, non_blocking=True),
    "pinned download": lambda x: x.to("cpu", non_blocking=True),
    "a number under a mask": lambda x: x.__setitem__(x > 0, 1.0),
    "repeat_interleave": lambda x: x.repeat_interleave(x.long(), output_size=4),
    "multinomial": lambda x: torch.multinomial(x, 1),
}


@contextlib.contextmanager
def sync_debug_mode(mode):
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", SYNCS)
def test_a_host_sync_is_counted_and_reported(name, simulator):
    with simulator.counting() as counts:
        SYNCS[name](ones())
    assert counts.syncs == 1
    with sync_debug_mode("error"), pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
        SYNCS[name](ones())
    with sync_debug_mode("warn"), pytest.warns(UserWarning, match="synchronizing CUDA operation"):
        SYNCS[name](ones())


@pytest.mark.parametrize("name", NO_SYNCS)
def test_other_work_is_no_host_sync(name, simulator):
    with simulator.counting() as counts, sync_debug_mode("error"):
        NO_SYNCS[name](ones())
    assert counts.syncs == 0 < counts.kernels


def test_the_sync_debug_mode_holds_for_all_threads():
    with sync_debug_mode("error"), ThreadPoolExecutor(1) as pool:
        assert "synchronizing" in str(pool.submit(ones().tolist).exception())


def test_kernels_and_bytes_are_counted(simulator):
    with simulator.counting() as counts:
        matrix = torch.ones(8, 8).cuda()
        (matrix.T @ matrix.view(8, 8))[0].to("cuda:1").cpu()
    assert counts.kernels_by_name == {"aten::copy_": 3, "aten::mm": 1}
    assert (counts.kernels, counts.launches) == (4, 4)
    assert counts.syncs_by_cause == {"upload": 1, "download": 1}
    assert (counts.bytes_uploaded, counts.bytes_between_gpus, counts.bytes_downloaded) == (256, 32, 32)
    assert counts.bytes_accessed == 256 + 3 * 256 + 2 * 32 + 32


def test_memory_statistics_follow_the_tensors():
    torch.cuda.reset_peak_memory_stats(1)
    before, (free, total) = torch.cuda.memory_allocated(1), torch.cuda.mem_get_info(1)
    elsewhere = torch.cuda.memory_allocated(0)
    kept = (ones(2**18, device="cuda:1") + 1).sum()
    assert total == torch.cuda.get_device_properties(1).total_memory == 2**26
    assert torch.cuda.memory_allocated(1) - before == free - torch.cuda.mem_get_info(1)[0] == 512
    assert (
        torch.cuda.max_memory_allocated(1) - before
        == torch.accelerator.max_memory_allocated(1) - before
        == 2**21
    )
    assert torch.cuda.memory_allocated(0) == elsewhere
    del kept
    assert torch.cuda.memory_allocated(1) == before


@pytest.mark.parametrize("more", [torch.empty_like, torch.exp, lambda x: torch.exp(x, out=x.new_empty(0))])
def test_a_gpu_runs_out_of_memory_at_its_size_and_goes_on(more):
    before, held = torch.cuda.memory_allocated(), ones(10 * 2**20)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        more(held)
    more(held[: 2**20])
    assert held.to("cuda:1")[-1] == 1
    del held
    assert torch.cuda.memory_allocated() == before


def test_each_gpu_draws_from_a_generator_of_its_own():
    def draws():
        return torch.rand(8, device="cuda").tolist(), functional.dropout(ones(32)).tolist()

    torch.manual_seed(0)
    host, other, own = torch.get_rng_state(), torch.cuda.get_rng_state(1), torch.cuda.get_rng_state(0)
    first = draws()
    assert first != draws() and set(first[1]) == {0, 2}
    assert torch.equal(host, torch.get_rng_state()) and torch.equal(other, torch.cuda.get_rng_state(1))
    torch.cuda.set_rng_state(own)
    assert draws() == first
    assert torch.rand(8, device="cuda", generator=torch.Generator("cuda").manual_seed(0)).tolist() == first[0]
    with pytest.raises(RuntimeError, match="'cuda' device type for generator"):
        torch.rand(8, device="cuda", generator=torch.Generator())


def test_tensors_are_copied_and_saved_with_their_device_and_their_sharing():
    whole, file = torch.arange(4.0, device="cuda:1"), io.BytesIO()
    torch.save([whole, whole[2:]], file)
    for first, second in (copy.deepcopy([whole, whole[2:]]), torch.load(io.BytesIO(file.getvalue()))):
        first.add_(1)
        assert second.device == whole.device and second.tolist() == [3, 4]
    assert whole.tolist() == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:PyTorch is not compiled with NCCL")
def test_data_parallel_splits_a_batch_between_the_gpus():
    layer, seen = torch.nn.Linear(2, 1, device="cuda"), set()
    layer.register_forward_pre_hook(lambda _, inputs: seen.add((inputs[0].device.index, len(inputs[0]))))
    torch.nn.DataParallel(layer)(ones(5, 2)).sum().backward()
    assert seen == {(0, 3), (1, 2)} and layer.weight.grad.tolist() == [[5, 5]]


def test_events_order_streams_and_measure_time():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    side = torch.cuda.Stream()
    start.record()
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side != torch.cuda.default_stream()
        end.record()
    torch.cuda.current_stream().wait_event(end)
    assert start.elapsed_time(end) > 0
    with pytest.raises(ValueError, match="enable_timing"):
        start.elapsed_time(side.record_event())
