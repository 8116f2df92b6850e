import importlib
import inspect

import numpy as np
import pytest

import intattn
from intattn.attend import PRECISIONS

torch = pytest.importorskip("torch")
module = importlib.import_module("intattn.integrations.torch")
ours, theirs = module.scaled_dot_product_attention, torch.nn.functional.scaled_dot_product_attention
pytestmark = pytest.mark.usefixtures("inference_on_one_thread")


def normals(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def usual(queries=5, keys=7, batch=2, **options):
    return normals((batch, 4, queries, 16), (batch, 4, keys, 16), (batch, 4, keys, 8), **options)


def assert_like_torch(*tensors, **options):
    torch.testing.assert_close(
        ours(*tensors, precision="wide", **options), theirs(*tensors, **options), atol=1e-4, rtol=0
    )


@pytest.fixture
def engine_calls(monkeypatch):
    seen, attend = [], module.attend
    monkeypatch.setattr(
        module, "attend", lambda *arrays, **more: seen.append((arrays, more)) or attend(*arrays, **more)
    )
    return seen


def test_the_signature_is_torchs_and_a_precision():
    declared = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    *parameters, last = inspect.signature(ours).parameters.values()
    expected = [(a.name, a.kwarg_only, a.default_value if a.has_default_value() else last.empty) for a in declared]
    assert [(p.name, p.kind == p.KEYWORD_ONLY, p.default) for p in parameters] == expected
    assert (last.name, last.default) == ("precision", "auto")


BATCHES = [
    ((), (), ()),
    ((3,), (3,), (3,)),
    ((2, 3), (2, 3), (2, 3)),
    ((2, 2, 3), (2, 2, 3), (2, 2, 3)),
    ((2, 3), (), ()),
    ((), (2, 3), (3,)),
    ((2, 1), (2, 3), (2, 3)),
    ((1, 3), (2, 1), (1, 3)),
    ((2, 3), (1, 3), (1, 3)),
    ((1, 1), (1, 1), (2, 3)),
    ((2, 3, 4), (2, 3, 1), (2, 3, 1)),
    ((2, 1, 3, 2), (1, 2, 1, 2), (3, 1)),
]


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("q", "k", "v"), BATCHES)
def test_any_rank_and_broadcast(q, k, v, is_causal):
    assert_like_torch(*normals((*q, 5, 16), (*k, 7, 16), (*v, 7, 8)), is_causal=is_causal, scale=0.4)


@pytest.mark.parametrize("batch", [(), (2,), (2, 3)])
@pytest.mark.parametrize(("k_heads", "v_heads"), [(2, 2), (1, 1), (2, 3), (12, 4), (1, 6), (3, 1)])
def test_grouped_heads(batch, k_heads, v_heads):
    *tensors, mask = normals((*batch, 12, 5, 16), (*batch, k_heads, 7, 16), (v_heads, 7, 8), (12, 1, 7))
    assert_like_torch(*tensors, mask, enable_gqa=True)


@pytest.mark.parametrize("kind", ["bool", "bias", "hiding bias"])
@pytest.mark.parametrize("shape", [(), (7,), (5, 7), (5, 1), (1, 1), (4, 1, 7), (2, 1, 5, 1), (3, 1, 1, 5, 7)])
def test_masks(shape, kind):
    *tensors, mask = normals((3, 2, 4, 5, 16), (3, 2, 4, 7, 16), (3, 2, 4, 7, 8), shape)
    mask = {"bool": mask > 0, "bias": mask, "hiding bias": mask.where(mask > 0, -torch.inf)}[kind]
    assert_like_torch(*tensors, mask)
    assert torch.equal(ours(*tensors, mask), ours(*tensors, mask.expand(3, 2, 4, 5, 7).contiguous()))


def test_a_mask_and_causality_both_apply():
    (mask,) = normals((5, 7))
    both = mask.where(torch.ones(5, 7).tril().bool(), -torch.inf)
    assert torch.equal(ours(*usual(), mask, is_causal=True), ours(*usual(), both))


@pytest.mark.parametrize(("queries", "keys"), [(5, 7), (7, 7)])
def test_causal_bias_objects(queries, keys):
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    for make in (causal_lower_right, causal_upper_left):
        assert_like_torch(*usual(queries, keys), make(queries, keys))
    with pytest.raises(ValueError, match="for 2 queries and 9 keys"):
        ours(*usual(), causal_lower_right(2, 9))
    with pytest.raises(ValueError, match="with is_causal"):
        ours(*usual(), causal_lower_right(5, 7), is_causal=True)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_it_has_the_bits_of_attention(dtype, precision):
    tensors = *usual(dtype=dtype), *normals((5, 7), dtype=dtype)
    got, expected = ours(*tensors, precision=precision), intattn.attention(*tensors, precision=precision)
    assert got.dtype == dtype and got.is_contiguous()
    np.testing.assert_array_equal(got.view(torch.uint8), expected.view(np.uint8))


@pytest.mark.parametrize(
    "shapes",
    [
        [(0, 2, 5, 4), (0, 2, 7, 4), (0, 2, 7, 3)],
        [(2, 0, 4), (2, 7, 4), (2, 7, 3)],
        [(2, 5, 4), (2, 0, 4), (2, 0, 3)],
        [(2, 5, 0), (2, 7, 0), (2, 7, 3)],
        [(5, 4), (7, 4), (7, 0)],
    ],
)
def test_empty_tensors(shapes):
    assert_like_torch(*normals(*shapes))


def test_views_are_read_where_they_lie(engine_calls):
    fused, shared = normals((2, 5, 3, 4, 16), (2, 1, 5, 16))
    q, k, v = fused.permute(2, 0, 3, 1, 4)
    expanded = shared.expand(2, 4, 5, 16)
    for tensors in ((q, k, v), (q, expanded, expanded), (q[:, None], k[:, None], v[:, None])):
        engine_calls.clear()
        assert_like_torch(*tensors)
        ((arrays, _),) = engine_calls
        assert [x.ctypes.data for x in arrays[:3]] == [x.data_ptr() for x in tensors]
        assert arrays[1].shape[1] == (1 if tensors[1] is expanded else 4)
    assert_like_torch(q.mT.contiguous().mT, k[..., :1].expand_as(k), torch.complex(v, v).conj().imag)
    assert fused.untyped_storage().resizable()


def test_it_takes_torchs_threads(engine_calls):
    for threads in (3, 1):
        torch.set_num_threads(threads)
        ours(*usual())
    assert [options["threads"] for _, options in engine_calls] == [3, 1]


def test_autocast():
    q, k, v = usual()
    with torch.autocast("cpu"):
        got, expected = ours(q, k.bfloat16(), v), theirs(q, k.bfloat16(), v)
        assert ours(*usual(dtype=torch.float64)).dtype == torch.float64
    assert got.dtype == expected.dtype and torch.equal(got, ours(*usual(dtype=torch.bfloat16)))


@pytest.fixture
def fresh_compiler():
    yield
    torch.compiler.reset()


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiled", [False, True])
def test_forward_runs_with_gradients_on_and_backward_raises(compiled):
    q, k, v = usual()
    function = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours
    with torch.enable_grad():
        y = function(q, k.clone().requires_grad_(), v)
        assert y.requires_grad and torch.equal(y, ours(q, k, v))
        with pytest.raises(RuntimeError, match="no backward pass"):
            y.sum().backward()


def layer(q, k, v, mask):
    return ours(q * 2, k, v, mask, is_causal=True, scale=0.3, enable_gqa=True).transpose(1, 2).flatten(2) + 1


def layer_inputs(batch, queries, keys):
    return normals((batch, 4, queries, 16), (batch, 2, keys, 16), (batch, 2, keys, 8), (queries, keys))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_serves_every_size(backend):
    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for sizes in ((3, 5, 7), (6, 11, 9)):
            assert torch.equal(compiled(*layer_inputs(*sizes)), layer(*layer_inputs(*sizes)))


@pytest.mark.usefixtures("fresh_compiler")
def test_a_causal_bias_and_autocast_compile():
    from torch.nn.attention.bias import causal_lower_right

    compiled, bias = torch.compile(ours, backend="eager", fullgraph=True), causal_lower_right(5, 7)
    with torch.autocast("cpu"):
        assert torch.equal(compiled(*usual(), bias), ours(*usual(), bias))


@pytest.mark.filterwarnings("ignore:.*(deprecated|performance drop)")
def test_export_tracing_and_vmap_see_the_call():
    class Layer(torch.nn.Module):
        def forward(self, q, k, v, mask):
            return layer(q, k, v, mask)

    first, other = tuple(layer_inputs(3, 5, 7)), layer_inputs(3, 9, 7)
    queries = torch.export.Dim("queries")
    exported = torch.export.export(Layer(), first, dynamic_shapes=({2: queries}, None, None, {0: queries}))
    assert torch.equal(exported.module()(*other), layer(*other))
    assert torch.equal(torch.jit.trace(layer, first)(*other), layer(*other))
    assert torch.equal(torch.vmap(ours)(*usual()), ours(*usual()))


def test_the_operator_declares_its_true_shapes_and_strides():
    arguments = (*normals((4, 5, 16), (3, 2, 2, 7, 16), (1, 7, 8), (5, 1)), 0, None, True, "auto")
    operator = torch.ops.intattn.scaled_dot_product_attention
    torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dropout_p": 0.1}, "no dropout"),
        ({"is_causal": 1}, "is_causal must be"),
        ({"precision": "int4"}, "precision must be"),
        ({"scale": float("nan")}, "scale must be finite"),
        ({"key": torch.ones(7, 16, device="meta")}, "key is on meta"),
        ({"key": np.ones((7, 16))}, "key must be a tensor"),
        ({"key": torch.ones(7, 16).to_sparse()}, "key must be dense"),
        ({"key": torch.ones(7, 16).double()}, "one dtype"),
        ({"query": torch.ones(5, 16).int()}, "query must be float32"),
        ({"query": torch.ones(16)}, "query must be"),
        ({"query": torch.ones(5, 16), "enable_gqa": True}, "heads, tokens, dim"),
        ({"query": torch.ones(5, 8)}, "same head size"),
        ({"query": torch.full((5, 16), torch.nan)}, "q holds NaN"),
        ({"value": torch.ones(6, 8)}, "value has 6"),
        ({"key": torch.ones(2, 7, 16)}, "need enable_gqa"),
        ({"key": torch.ones(3, 7, 16), "enable_gqa": True}, "not a multiple of the 3 of key"),
        ({"attn_mask": torch.ones(5, 6)}, "does not broadcast"),
        ({"attn_mask": torch.ones(3, 1, 1, 5, 7)}, "does not broadcast"),
        ({"attn_mask": torch.ones(5, 7).long()}, "booleans or floats"),
        ({"attn_mask": torch.full((5, 1), torch.inf)}, "attn_mask holds NaN or"),
    ],
)
def test_refusals(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ours(**dict(zip(("query", "key", "value"), usual(), strict=True)) | change)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_nested_tensors_and_tangents_are_refused():
    q, k, v = usual()
    with pytest.raises(TypeError, match="attention_varlen"):
        ours(torch.nested.nested_tensor(list(q), layout=torch.jagged), k, v)
    with pytest.raises(ValueError, match="has a tangent"):
        torch.func.jvp(lambda x: ours(x, k, v), (q,), (q,))
