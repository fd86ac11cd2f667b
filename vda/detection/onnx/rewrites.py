"""Equivalent replacements for subgraphs that OpenVINO miscomputes or TensorRT rejects."""

from typing import Any

from onnxscript import ir, rewriter
from onnxscript.rewriter import pattern


def apply_portability_rewrites(model: ir.Model) -> None:
    """Apply every rewrite of this module to `model`, in place."""
    rules = [
        _ScalarExpansion.rule(),
        _BooleanEquality.rule(),
        _PairReduction.rule("ReduceMax", "Max"),
        _PairReduction.rule("ReduceMin", "Min"),
    ]
    rewriter.RewriteRuleSet(rules).apply_to_model(model)


class _ScalarExpansion(pattern.RewriteRuleClassBase):
    """Removes an Expand to the shape (), which OpenVINO expands to the shape (1,)."""

    def pattern(self, op: Any, value: Any, shape: Any) -> Any:
        return op.Expand(value, shape)

    def check(self, context: Any, value: Any, shape: Any) -> Any:
        constant = ir.convenience.get_const_tensor(shape)
        return constant is not None and constant.size == 0

    def rewrite(self, op: Any, value: Any, shape: Any) -> Any:
        return op.Identity(value)


class _BooleanEquality(pattern.RewriteRuleClassBase):
    """Replaces Equal on booleans, which TensorRT lacks. Integer floor division contains one."""

    def pattern(self, op: Any, first: Any, second: Any) -> Any:
        return op.Equal(first, second)

    def check(self, context: Any, first: Any, second: Any) -> Any:
        # Values within the translation of one torch operator have no recorded type.
        is_comparison = first.producer() and first.producer().op_type in ("Less", "Greater")
        return bool(is_comparison) or ir.DataType.BOOL in (first.dtype, second.dtype)

    def rewrite(self, op: Any, first: Any, second: Any) -> Any:
        return op.Not(op.Xor(first, second))


class _PairReduction(pattern.RewriteRuleClassBase):
    """Replaces the `reduction` of a width and height by the `elementwise` operator.

    Where a shape depends on `constant / reduction`, OpenVINO 2026.5 computes its reciprocal.
    """

    def __init__(self, reduction: str, elementwise: str) -> None:
        super().__init__()
        self.reduction = reduction
        self.elementwise = elementwise

    def pattern(self, op: Any, pair: Any) -> Any:
        return getattr(op, self.reduction)(pair, keepdims=0)

    def check(self, context: Any, pair: Any) -> Any:
        return pair.shape is not None and list(pair.shape) == [2]

    def rewrite(self, op: Any, pair: Any) -> Any:
        sides = (op.Gather(pair, op.Constant(value_int=index)) for index in (0, 1))
        return getattr(op, self.elementwise)(*sides)
