import copy

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.base import scaled_dot_product_attention
from mlx_lm.models.cache import QuantizedKVCache, load_prompt_cache, save_prompt_cache

from mlx_hadamard.cache.packed import UNPACKED, RotatedKVCache, packing_points
from support import oracle
from support.oracle import assert_close, distance, normal, wide

K, V = normal(2, 2, 400, 64), normal(2, 2, 400, 64, seed=1)


def filled(bits=(4, 4), cuts=(399,), k=K, v=V):
    cache = RotatedKVCache(*bits)
    for start, end in zip((0, *cuts), cuts, strict=False):
        cache.update_and_fetch(k[:, :, start:end], v[:, :, start:end])
    return cache


def read(cache):
    """All the cache's tokens, and the next one."""
    return cache.update_and_fetch(*(x[:, :, cache.offset : cache.offset + 1] for x in (K, V)))


@pytest.mark.parametrize("bits", [(2, 8), (3, 4)])
def test_each_side_has_the_error_of_its_bits_and_the_ends_have_none(bits):
    usual = {2: 0.39, 3: 0.2, 4: 0.096, 8: 0.006}  # of rounding normal values
    for found, wanted, n in zip(read(filled(bits)), (K, V), bits, strict=True):
        assert distance(found[:, :, 4:356], wanted[:, :, 4:356]) == pytest.approx(usual[n], rel=0.2)
        assert mx.array_equal(found[:, :, :4], wanted[:, :, :4])
        assert mx.array_equal(found[:, :, -13:], wanted[:, :, -13:])


def test_what_is_stored_does_not_depend_on_how_it_was_fed():
    pieces = filled(cuts=(1, 2, 47, 48, 49, 170, 171, 300, 399))
    for found, wanted in zip(read(pieces), read(filled()), strict=True):
        assert_close(found, wanted)


def test_runs_between_packing_points_read_what_decoding_reads():
    q = normal(2, 4, 130, 64)

    def attended(cuts):
        cache, spans = RotatedKVCache(3, 3), zip((0, *cuts), (*cuts, 130), strict=True)
        parts = [[x[:, :, a:b] for x in (q, K, V)] for a, b in spans]
        return mx.concatenate([cache.update_and_attend(*x, 0.1, "causal", 0) for x in parts], 1)

    assert_close(attended(packing_points(0, 130)), attended(range(1, 130)))
    assert distance(attended([100]), attended(range(1, 130))) > 0.01


def test_a_long_cache_takes_under_a_third_of_sixteen_bits():
    x = normal(1, 2, 8192, 64, dtype=mx.bfloat16)
    assert 4.5 / 16 < filled(cuts=(8192,), k=x, v=x).nbytes / (2 * x.nbytes) < 0.3


@pytest.mark.parametrize("fault", ["bias", "channel"])
def test_a_huge_key_bias_or_an_outlier_channel(fault):
    q, k, one = normal(2, 4, 1, 64), K, mx.arange(64) == 5
    if fault == "bias":
        k = k + 300 * normal(64)
    else:
        q, k = mx.where(one, q / 50, q), mx.where(one, k * 50, k)
    wanted, last = oracle.attention(q, k, V, 0.125), (k[:, :, 399:], V[:, :, 399:])
    assert distance(filled(k=k).update_and_attend(q, *last, 0.125, None, 0), wanted) < 0.17
    if mx.default_device() == mx.cpu:  # CUDA would compile for minutes
        plain = QuantizedKVCache(64, 4)
        theirs = scaled_dot_product_attention(q, *plain.update_and_fetch(k, V), plain, 0.125, None)
        assert distance(theirs.swapaxes(1, 2).flatten(-2), wanted) > 0.4


def test_key_channels_that_the_queries_magnify_are_kept_more_precisely():
    q = normal(2, 4, 400, 64, seed=2) * mx.where(mx.arange(64) % 16 == 0, 4, 0.1)
    informed, last = RotatedKVCache(3, 8), [x[:, :, 399:] for x in (q, K, V)]
    informed.update_and_attend(*(x[:, :, :399] for x in (q, K, V)), 0.125, "causal", 0)
    wanted = oracle.attention(last[0], K, V, 0.125)
    found, blind = (c.update_and_attend(*last, 0.125, None, 0) for c in (informed, filled((3, 8))))
    assert distance(found, wanted) < 0.6 * distance(blind, wanted)


def test_equal_tokens_stay_exact():
    same = mx.broadcast_to(K[:, :, :1], K.shape)
    keys, values = read(filled(cuts=(200,), k=same, v=mx.zeros_like(V)))
    assert_close(keys[:, :, :200], same[:, :, :200])
    assert not values[:, :, :200].any()


@pytest.mark.parametrize("kept", [0, 2, 4, 20, 36, 131, 132, 140, 356, 360, 398])
def test_trimming_keeps_the_rest_and_can_go_on(kept):
    cache = filled((8, 8))
    before = read(copy.deepcopy(cache))
    assert cache.trim(399 - kept) == 399 - kept and cache.offset == kept
    for found, wanted in zip(read(copy.deepcopy(cache)), before, strict=True):
        assert_close(found[:, :, :kept], wanted[:, :, :kept])
    cache.update_and_fetch(K[:, :, kept:399], V[:, :, kept:399])
    assert_close(read(cache)[0], K, 0.01)


@pytest.mark.parametrize("kept", [3, 5, 20, 35])
def test_trimmed_queries_do_not_count_in_the_balancing(kept):
    q, dropped = normal(2, 4, 60, 64), normal(2, 4, 40 - kept, 64) * (mx.arange(64) + 1)
    fresh, trimmed = RotatedKVCache(3, 3), RotatedKVCache(3, 3)
    fresh.update_and_attend(q, K[:, :, :60], V[:, :, :60], 0.1, "causal", 0)
    first = mx.concatenate([q[:, :, :kept], dropped], axis=2)
    trimmed.update_and_attend(first, K[:, :, :40], V[:, :, :40], 0.1, "causal", 0)
    trimmed.trim(40 - kept)
    trimmed.update_and_attend(*(x[:, :, kept:60] for x in (q, K, V)), 0.1, "causal", 0)
    assert_close(read(trimmed)[0], read(fresh)[0])


@pytest.mark.parametrize("bits", [(3, 8), (UNPACKED, 4)])
@pytest.mark.parametrize("cuts", [(), (10,), (399,)])
def test_saved_and_loaded_by_mlx_lm(tmp_path, cuts, bits):
    cache = filled(bits, cuts)
    save_prompt_cache(str(tmp_path / "cache.safetensors"), [cache])
    (loaded,) = load_prompt_cache(str(tmp_path / "cache.safetensors"))
    assert loaded.nbytes == cache.nbytes
    for found, wanted in zip(read(loaded), read(cache), strict=True):
        assert np.array_equal(wide(found), wide(wanted))
