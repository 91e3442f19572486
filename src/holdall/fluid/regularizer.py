"""Weight decay, which is added to a parameter's gradient."""

from __future__ import annotations

from dataclasses import dataclass

from holdall.fluid.variable import Setting, Variable

__all__ = ["L1Decay", "L1DecayRegularizer", "L2Decay", "L2DecayRegularizer"]


@dataclass(frozen=True)
class WeightDecayRegularizer(Setting):
    regularization_coeff: float = 0.0

    @property
    def _regularization_coeff(self) -> float:
        """The coefficient, under Fluid's name for it."""
        return self.regularization_coeff

    def _decay(self, param: Variable) -> Variable:
        raise NotImplementedError


class L2Decay(WeightDecayRegularizer):
    """Adds the parameter times the coefficient to its gradient."""

    def _decay(self, param: Variable) -> Variable:
        return param * self.regularization_coeff


class L1Decay(WeightDecayRegularizer):
    """Adds the parameter's sign times the coefficient to its gradient."""

    def _decay(self, param: Variable) -> Variable:
        return param._result("sign", {"X": param}) * self.regularization_coeff


L1DecayRegularizer, L2DecayRegularizer = L1Decay, L2Decay
