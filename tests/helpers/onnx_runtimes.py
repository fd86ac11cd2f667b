"""Running an ONNX graph in OpenVINO, and checking it against TensorRT's parser without TensorRT."""

import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto

FLOAT = {TensorProto.FLOAT, TensorProto.DOUBLE}  # the parser converts float64 to float32
NUMBER = FLOAT | {TensorProto.INT32, TensorProto.INT64}
BOOL = {TensorProto.BOOL}

# The data types that TensorRT 11.5 supports, for the operators that vda's graphs use. They are
# from onnx-tensorrt's operator support matrix. Its importers also accept integers for Clip and
# NonZero, and booleans for NonZero.
TENSORRT_OPERATORS = {
    operator: types
    for operators, types in [
        ("And Not Or Xor", BOOL),
        (
            "AveragePool BatchNormalization Ceil Conv ConvTranspose Cos CumSum Einsum Erf Exp "
            "Floor Gemm GlobalAveragePool GridSample HardSigmoid HardSwish "
            "InstanceNormalization IsInf LayerNormalization Log MatMul MaxPool "
            "NonMaxSuppression Reciprocal Resize RoiAlign Round Sigmoid Sin Softmax Sqrt Tanh",
            FLOAT,
        ),
        (
            "Abs Add ArgMax Clip Div Equal Greater GreaterOrEqual IsNaN Less LessOrEqual Max Min "
            "Mod Mul Neg Pad Pow Range ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin "
            "ReduceProd ReduceSum Relu ScatterElements ScatterND Sign Sub TopK",
            NUMBER,
        ),
        (
            "Concat ConstantOfShape Expand Flatten Gather GatherElements GatherND Identity "
            "NonZero Reshape Shape Size Slice Split Squeeze Tile Transpose Unsqueeze Where",
            NUMBER | BOOL,
        ),
        ("Cast CastLike", NUMBER | BOOL | {TensorProto.UINT8}),
    ]
    for operator in operators.split()
}
# By operator, the index of an input that must be a constant.
CONSTANT_INPUT_INDICES = dict.fromkeys(
    [name for name in TENSORRT_OPERATORS if name.startswith("Reduce")]
    + ["CumSum", "Squeeze", "Unsqueeze"],
    1,
)
MAX_TOPK = 3839


def list_tensorrt_violations(model):
    """Return a description of each way in which `model` breaks the rules of TensorRT's parser."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant":
            value = onnx.helper.get_attribute_value(node.attribute[0])
            is_tensor = isinstance(value, TensorProto)
            constants[node.output[0]] = (
                value if is_tensor else onnx.numpy_helper.from_array(np.array(value))
            )
    types = {name: tensor.data_type for name, tensor in constants.items()}
    for value in [*graph.input, *graph.value_info, *graph.output]:
        types[value.name] = value.type.tensor_type.elem_type
    return sorted(
        {
            f"{node.op_type}: {violation}"
            for node in graph.node
            if node.op_type != "Constant"
            for violation in _list_node_violations(node, types, constants)
        }
    )


def _list_node_violations(node, types, constants):
    operator = node.op_type
    if node.domain or operator not in TENSORRT_OPERATORS:
        yield "unsupported operator"
        return
    input_type = types[node.input[1 if operator == "Where" else 0]]
    if input_type not in TENSORRT_OPERATORS[operator]:
        yield f"{TensorProto.DataType.Name(input_type)} input"
    if any(types.get(name) == TensorProto.UINT8 for name in node.output):
        yield "UINT8 output"
    index = CONSTANT_INPUT_INDICES.get(operator, len(node.input))
    if index < len(node.input) and node.input[index] and node.input[index] not in constants:
        yield "computed axes"
    attributes = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
    if operator == "Resize" and attributes.get("antialias"):
        yield "antialias"
    if operator == "ScatterND" and attributes.get("reduction", b"none") != b"none":
        yield "reduction"
    if operator == "MaxPool" and len([name for name in node.output if name]) > 1:
        yield "indices output"
    if operator == "LayerNormalization" and len([name for name in node.output if name]) > 1:
        yield "statistics output"
    if operator == "NonMaxSuppression" and len(node.input) < 5:
        yield "default score threshold, which is 0 in TensorRT"
    if operator == "TopK":
        if not attributes.get("sorted", 1):
            yield "unsorted"
        k = constants.get(node.input[1])
        if k and onnx.numpy_helper.to_array(k).item() > MAX_TOPK:
            yield f"k above {MAX_TOPK}"


def compile_with_openvino(path):
    """Return a function from an input array to the outputs of the graph at `path`, in float32."""
    sys.modules["openvino_telemetry"] = None  # otherwise the import sends a usage event
    openvino = pytest.importorskip("openvino")
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    compiled_model = openvino.Core().compile_model(path, "CPU", settings)
    return lambda array: compiled_model(array).to_tuple()
