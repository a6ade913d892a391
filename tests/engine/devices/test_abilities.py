import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from regraft.engine import devices
from regraft.engine.head import tiled_head

CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.mark.parametrize(("precision", "rounds"), [("tf32", True), ("ieee", False), ("none", False)])
def test_tf32_is_seen_when_it_is_set_as_transformers_sets_it(precision, rounds):
    with torch.backends.flags(fp32_precision=precision):
        assert devices.rounds_float32(GPU) is rounds
        assert not devices.rounds_float32(CPU)


@pytest.mark.parametrize(
    "is_ampere_or_newer",
    [
        pytest.param(False, marks=pytest.mark.gpu(capability="7.5"), id="T4"),
        pytest.param(True, marks=pytest.mark.gpu, id="H100"),
    ],
)
def test_flash_attention_and_tritons_matmuls_need_ampere(is_ampere_or_newer):
    pytest.importorskip("triton")
    assert devices.has_triton(GPU)
    assert devices.has_triton_products(GPU) is devices.has_flash(GPU) is is_ampere_or_newer


def test_cudnn_stays_on_where_the_user_has_left_no_other_kernel():
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), devices.without_cudnn_attention():
        assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(("tokens", "rows"), [(10, 128), (900, 128), (2064, 384), (4096, 768), (10**6, 768)])
def test_a_tile_grows_with_the_batch_up_to_the_size_of_trls(tokens, rows):
    assert tiled_head.tile_rows(151936, GPU, tokens) == rows
    assert min(rows, tokens) * 151936 <= max(1024, min(tokens, 4096)) * 32768
