"""Judges choose the better of two completions, as in TRL 0.15."""

from onefit.judges.base import BasePairwiseJudge
from onefit.judges.openai import OpenAIPairwiseJudge
from onefit.judges.pairrm import PairRMJudge

__all__ = ["BasePairwiseJudge", "OpenAIPairwiseJudge", "PairRMJudge"]
