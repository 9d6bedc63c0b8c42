"""DPO and MPO train the model to prefer each pair's chosen answer to its rejected one.

An answer's *reward* says how much likelier it has become since the start of the stage:

    reward = beta * (log p(answer) - log p_reference(answer))

The reference's log-probabilities come with the pack (see `train/reference.py`). The loss has up to three terms:

    term   formula                                                         a mean over the step's   in DPO   in MPO
    dpo    -log sigmoid(chosen - rejected)                                 pairs                    1        0.8
    bco    -log sigmoid(chosen - delta) - log sigmoid(delta - rejected)    pairs                             0.2
    sft    the cross-entropy of the chosen answer                          chosen tokens                     1

Here `delta` is the mean of all rewards in earlier steps. The step divides the loss sum by one denominator, which is its
number of pairs. So the last term is first divided by the mean length of the step's chosen answers.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from internvl_train.data.loader.pack import Pack
from internvl_train.data.tables import Table
from internvl_train.model.packed import PackedModel
from internvl_train.train.objectives import Objective, PackLoss, StepSamples, Sums


class TermWeights(NamedTuple):
    dpo: float
    bco: float = 0
    sft: float = 0


TERM_WEIGHTS = {"dpo": TermWeights(dpo=1), "mpo": TermWeights(dpo=0.8, bco=0.2, sft=1)}


class _PairTerms(NamedTuple):
    """These are the columns of a pack's `terms`. Each is [pairs]."""

    chosen_log_prob: Tensor
    rejected_log_prob: Tensor
    chosen_reward: Tensor
    rejected_reward: Tensor
    dpo: Tensor
    bco: Tensor
    chosen_tokens: Tensor


def log_probs_in(terms: Tensor) -> Tensor:  # [pairs, 2]
    """Return the chosen and the rejected answers' log-probabilities, out of a pack's `terms`."""
    columns = _PairTerms(*terms.T)
    return torch.stack([columns.chosen_log_prob, columns.rejected_log_prob], dim=1)


class PreferenceObjective(Objective):
    model: PackedModel

    def __init__(self, model: PackedModel, term_weights: TermWeights, beta: float) -> None:
        super().__init__()
        self.model = model
        self.weighting = "sample"
        self._term_weights = term_weights
        self._beta = beta
        self._mean_chosen_tokens = 1.0
        # These are over all earlier steps. The sum leaves out beta, which a branch may change.
        self._log_ratio_sum = 0.0
        self._answers = 0.0

    def start_step(self, samples: StepSamples) -> float:
        if not self._term_weights.sft:
            return super().start_step(samples)
        # A pair that fails to load changes the two denominators by different factors, and no late rescaling could
        # correct both. So they are counted in the packs themselves.
        counts = samples.count_loaded(_count_pairs)
        pairs = float(counts["pairs"])
        self._mean_chosen_tokens = float(counts["chosen_tokens"]) / pairs if pairs else 1.0
        return pairs or 1.0

    def loss(self, pack: Pack) -> PackLoss:
        # Each pair is two sequences. A blank pack has one, without targets.
        targets_by_answer = pack.targets_by_sequence[: 2 * pack.samples]
        token_log_probs = pack.for_all_targets(self._token_log_probs(pack))
        log_probs = _sums_by_answer(token_log_probs, targets_by_answer).view(-1, 2)  # [pairs, 2]
        chosen_log_prob, rejected_log_prob = log_probs.T
        chosen_reward, rejected_reward = self._beta * (log_probs - pack.reference_log_probs).T

        delta = self._beta * self._log_ratio_sum / (self._answers or 1)
        dpo = -F.logsigmoid(chosen_reward - rejected_reward)
        bco = -F.logsigmoid(chosen_reward - delta) - F.logsigmoid(delta - rejected_reward)
        sft = -chosen_log_prob / self._mean_chosen_tokens
        weights = self._term_weights
        pair_losses = weights.dpo * dpo + weights.bco * bco + weights.sft * sft

        chosen_tokens = _sums_by_answer(torch.ones_like(token_log_probs), targets_by_answer)[::2]
        terms = _PairTerms(chosen_log_prob, rejected_log_prob, chosen_reward, rejected_reward, dpo, bco, chosen_tokens)
        return PackLoss(pair_losses.sum(), torch.stack(terms, dim=1).detach())

    def smooth_loss(self, pack: Pack) -> Tensor:
        return -(pack.weights * self._token_log_probs(pack)).sum()

    def _token_log_probs(self, pack: Pack) -> Tensor:  # [supervised], fp32
        log_probs: Tensor = self.model.head(self.model(pack), pack.targets)
        return log_probs

    def sums_by_sample(self, entries: Table, terms: NDArray[np.float32]) -> Sums:
        sums = dict(zip(_PairTerms._fields, terms.T.astype(np.float64), strict=True))
        return sums | {"preferred": (sums["chosen_reward"] > sums["rejected_reward"]).astype(np.float64)}

    def figures(self, sums: Sums) -> Sums:
        pairs = sums["weight"]
        weights = self._term_weights
        dpo = sums["dpo"] / pairs
        bco = sums["bco"] / pairs
        sft = -sums["chosen_log_prob"] / sums["chosen_tokens"]
        figures = {
            "loss": weights.dpo * dpo + weights.bco * bco + weights.sft * sft,
            "reward_accuracy": sums["preferred"] / pairs,
            "reward_margin": (sums["chosen_reward"] - sums["rejected_reward"]) / pairs,
            "reward_chosen": sums["chosen_reward"] / pairs,
            "reward_rejected": sums["rejected_reward"] / pairs,
        }
        return figures | {"dpo_loss": dpo, "bco_loss": bco, "sft_loss": sft} if weights.sft else figures

    def finish_step(self, sums: Sums) -> None:
        self._log_ratio_sum += float(sums["chosen_reward"] + sums["rejected_reward"]) / self._beta
        self._answers += 2 * float(sums["weight"])

    @property
    def running_state(self) -> dict[str, float]:
        return {"log_ratio_sum": self._log_ratio_sum, "answers": self._answers}

    def restore(self, running_state: Mapping[str, float]) -> None:
        self._log_ratio_sum = running_state["log_ratio_sum"]
        self._answers = running_state["answers"]


def _count_pairs(pack: Pack) -> dict[str, int]:
    # The sequences are a chosen and a rejected answer in turn.
    return {"pairs": pack.samples, "chosen_tokens": sum(pack.targets_by_sequence[::2])}


def _sums_by_answer(values: Tensor, lengths: tuple[int, ...]) -> Tensor:
    """Sum runs of values. Unlike `index_add`, this adds in a fixed order on a GPU too."""
    if not lengths:
        return values  # It is empty, and keeps a blank pack's loss tied to the model.
    return torch.stack([answer.sum() for answer in values.split(list(lengths))])
