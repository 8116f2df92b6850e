import importlib

import numpy as np
import pytest

from ..attend.formula import normals
from ..attend.hard_inputs import two_close_keys

onnx = pytest.importorskip("onnx")
Attention = importlib.import_module("intattn.integrations.onnx").Attention
Evaluator = importlib.import_module("onnx.reference").ReferenceEvaluator
Runner = importlib.import_module("onnx.backend.test.runner").Runner

INPUTS = ["Q", "K", "V", "attn_mask", "past_key", "past_value", "nonpad_kv_seqlen"]
OUTPUTS = ["Y", "present_key", "present_value", "qk_matmul_output"]


def conformance_cases():
    """Importing the module generates them. The expanded twins hold no Attention node."""
    importlib.import_module("onnx.backend.test.case.node.attention")
    cases = importlib.import_module("onnx.backend.test.case.node")._NodeTestCases
    return [case for case in cases if [node.op_type for node in case.model.graph.node] == ["Attention"]]


CASES = conformance_cases()


def test_the_cases_were_found():
    assert len(CASES) >= 93


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_conformance(case):
    evaluator = Evaluator(case.model, new_ops=[Attention])
    assert type(evaluator.rt_nodes_[0]) is Attention
    for inputs, expected in case.data_sets:
        got = evaluator.run(None, dict(zip(evaluator.input_names, inputs, strict=True)))
        Runner.assert_similar_outputs(expected, got, case.rtol, case.atol)


def run(feeds, *, ours=True, opset=25, **attributes):
    node = onnx.helper.make_node("Attention", [name * (name in feeds) for name in INPUTS], OUTPUTS, **attributes)
    ends = [[onnx.helper.make_empty_tensor_value_info(name) for name in names] for names in (feeds, OUTPUTS)]
    graph = onnx.helper.make_graph([node], "attention", *ends)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])
    return Evaluator(model, new_ops=[Attention] if ours else None).run(None, feeds)


def test_two_close_keys():
    assert run(dict(zip(INPUTS, two_close_keys(), strict=False)))[0].item() == pytest.approx(-0.197, abs=5e-4)


def layer():
    shapes = (2, 33, 6 * 64), (2, 33, 2 * 64), (2, 33, 2 * 48), (33, 133), (2, 2, 100, 64), (2, 2, 100, 48)
    return dict(zip(INPUTS, normals(0, *shapes), strict=False))


HEADS = {"q_num_heads": 6, "kv_num_heads": 2}


@pytest.mark.parametrize("opset", [23, 24, 25])
@pytest.mark.parametrize("mode", range(4))
def test_signed_values_at_a_real_size(mode, opset):
    attributes = HEADS | {"is_causal": 1, "qk_matmul_output_mode": mode, "softcap": 5.0 if mode else 0.0}
    expected = run(layer(), ours=False, opset=opset, **attributes)
    for got, wanted in zip(run(layer(), opset=opset, **attributes), expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4, strict=True)


@pytest.mark.parametrize("mask", [np.ones((33, 1), bool), np.zeros((33, 1), np.float32), np.arange(133) % 3])
def test_masks_that_only_onnx_allows(mask):
    feeds = layer() | {"attn_mask": mask}
    np.testing.assert_allclose(run(feeds, **HEADS)[0], run(feeds, ours=False, **HEADS)[0], atol=1e-4)


@pytest.mark.parametrize(
    ("change", "attributes", "message"),
    [
        ({}, {"kv_num_heads": 2}, "q_num_heads must be given"),
        ({}, HEADS | {"kv_num_heads": 5}, "kv_num_heads must be given and divide"),
        ({}, HEADS | {"qk_matmul_output_mode": 4}, "qk_matmul_output_mode"),
        ({}, HEADS | {"softcap": -1.0}, "softcap"),
        ({"Q": np.zeros((2, 6, 33, 64))}, HEADS, "all have rank 3 or all rank 4"),
        (dict.fromkeys("QKV", np.zeros((2, 3, 33, 64))), HEADS, "kv_num_heads is 2, but K has 3"),
        ({"past_value": None}, HEADS, "past_key and past_value must be given together"),
        ({"past_key": np.zeros((2, 2, 100, 63))}, HEADS, "past_key must be"),
        ({"nonpad_kv_seqlen": np.array([1, 1])}, HEADS, "nonpad_kv_seqlen cannot be given"),
    ],
)
def test_refusals(change, attributes, message):
    with pytest.raises(ValueError, match=message):
        run({name: x for name, x in (layer() | change).items() if x is not None}, **attributes)
